"""What has been alerted on, so that each thing is reported once, even across restarts.

The keys and values written here are a stored format. Add to the end of a list; never reorder it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple

from ngnd.notify.outbox import AlertOutbox

Component = Literal["history", "coordinator"]  # also the key of the note on its outage
ProblemId = tuple[str, str]  # a problem's file, and its task's key or ""

_TASK_PREFIX = "task "
_PROBLEMS_KEY = "problems"


class TaskAlertState(NamedTuple):
    """What has been reported about one task, and when its `stale` limit counts from."""

    # By the outbox's clock: the last success, or when the limit was set. None without a limit.
    stale_from: int | None = None
    failure_reported: Literal["", "here", "elsewhere"] = ""  # `elsewhere` is another host
    stale_reported: bool = False
    last_overrun_id: int = 0  # the latest run in a series of overruns; 0 outside a series
    successes_known_until: int = 0  # by the wall clock

    @property
    def needs_recovery_alert(self) -> bool:
        return self.failure_reported == "here" or self.stale_reported


class AlertNotes:
    """Reads and writes the outbox's notes as typed values."""

    def __init__(self, outbox: AlertOutbox) -> None:
        self._outbox = outbox

    def task_state(self, key: str) -> TaskAlertState:
        stored = self._outbox.get_note(_TASK_PREFIX + key)
        if stored is None:
            return TaskAlertState()
        return TaskAlertState(
            stale_from=stored[0],
            failure_reported=stored[1],
            stale_reported=stored[2],
            last_overrun_id=stored[3],
            successes_known_until=stored[4],
        )

    def set_task_state(self, key: str, state: TaskAlertState) -> None:
        stored = [
            state.stale_from,
            state.failure_reported,
            state.stale_reported,
            state.last_overrun_id,
            state.successes_known_until,
        ]
        self._outbox.set_note(_TASK_PREFIX + key, None if state == TaskAlertState() else stored)

    def reported_problems(self) -> set[ProblemId]:
        return {(stored[0], stored[1]) for stored in self._outbox.get_note(_PROBLEMS_KEY) or ()}

    def set_reported_problems(self, problems: Iterable[ProblemId]) -> None:
        stored = [[file, key] for file, key in sorted(problems)]
        self._outbox.set_note(_PROBLEMS_KEY, stored or None)

    def outage_reported(self, component: Component) -> bool:
        return bool(self._outbox.get_note(component))

    def set_outage_reported(self, component: Component, reported: bool) -> None:
        self._outbox.set_note(component, True if reported else None)
