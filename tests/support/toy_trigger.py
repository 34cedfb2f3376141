"""A kind of trigger that ngnd does not have, to show that one module is all that a kind needs."""

from ngnd.core.definitions import values as v
from ngnd.core.triggers.base import Trigger, TriggerField


class UntilSuccessTrigger(Trigger):
    """`until_success: 5s` fires that long after each run's end, until one has succeeded."""

    field = TriggerField("until_success", v.duration(), "A wait between tries")

    def __init__(self, wait_ms):
        self.wait_ms = wait_ms

    @classmethod
    def from_field(cls, value, fields):
        return cls(value)

    @property
    def label(self):
        return f"until_success {self.wait_ms}"

    @classmethod
    def from_label(cls, label, timezone):
        name, _, wait_ms = label.partition(" ")
        return cls(int(wait_ms)) if name == "until_success" else None

    def describe(self):
        return f"every {self.wait_ms} ms until it succeeds"

    def next_fire(self, state, *, running):
        if running or state.last_success_at:
            return None
        return state.cursor + self.wait_ms

    def on_run_end(self, state, run):
        state.cursor = run.ended_at
        return True
