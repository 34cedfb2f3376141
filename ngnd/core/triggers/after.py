"""`after: [a, b]`: fires when other tasks have succeeded."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from ngnd.core.definitions import values as v
from ngnd.core.definitions.keys import KEY
from ngnd.core.triggers.base import Trigger, TriggerField, UpstreamReaction

if TYPE_CHECKING:
    from ngnd.core.run import Run, TaskState

_LABEL_PREFIX = "after "


class AfterTrigger(Trigger):
    """Fires once every upstream task has succeeded since this task last fired."""

    __slots__ = ("keys",)
    field = TriggerField(
        "after",
        v.one_or_many(KEY).then(v.not_empty),
        "Tasks that must all succeed first, in place of a schedule",
    )

    def __init__(self, keys: tuple[str, ...]) -> None:
        self.keys = keys

    @classmethod
    def from_field(cls, value: tuple[str, ...], fields: Mapping[str, Any]) -> Trigger:
        return cls(value)

    @property
    def label(self) -> str:
        return _LABEL_PREFIX + ", ".join(self.keys)

    @classmethod
    def from_label(cls, label: str, timezone: str) -> Trigger | None:
        """A key that itself has ", " in it comes back as two, which gives the same words."""
        if not label.startswith(_LABEL_PREFIX):
            return None
        return cls(tuple(label.removeprefix(_LABEL_PREFIX).split(", ")))

    @property
    def upstream(self) -> tuple[str, ...]:
        return self.keys

    @property
    def needs_fleet_state(self) -> bool:
        return len(self.keys) > 1

    def on_upstream_end(self, state: TaskState, run: Run) -> UpstreamReaction | None:
        # A skipped retry leaves the failure of the attempt before it as the fire's outcome.
        failed = run.status == "failure" or (run.status == "skipped" and run.attempt > 1)
        if not failed and run.status != "success":
            return None
        others = tuple(key for key in state.succeeded_upstream if key != run.task)
        if failed:
            state.succeeded_upstream = others
            return UpstreamReaction(skip_reason=f'"{run.task}" failed')
        state.succeeded_upstream = (*others, run.task)
        return UpstreamReaction()

    def take_upstream_fire(self, state: TaskState, shared: Collection[str]) -> bool:
        if any(key not in state.succeeded_upstream for key in self.keys if key not in shared):
            return False
        # Shared tasks may have succeeded on other hosts. One success here is reason enough to
        # ask the coordinator, which knows about the rest.
        if shared and not any(key in state.succeeded_upstream for key in shared):
            return False
        state.succeeded_upstream = ()
        return True

    def _identity(self) -> object:
        return self.keys
