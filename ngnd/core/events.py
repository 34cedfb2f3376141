"""The events that the engine publishes, as the methods of a listener."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ngnd.core.faults import Fault
from ngnd.core.run import Outcome, Run, TaskState
from ngnd.core.task import Task

if TYPE_CHECKING:
    from ngnd.core.messages import Message


class EventListener:
    """The base class of everything that follows the engine. Override the events that you need.

    Each method is called on the engine's thread, and must return at once.
    """

    def defined(self, task: Task) -> None:
        """A task is new or has changed, or the engine has started with it."""

    def undefined(self, key: str) -> None:
        """A task has been removed."""

    def started(self, task: Task, run: Run) -> None:
        """A run has started."""

    def logged(self, task: Task, run: Run, records: Sequence[Message]) -> None:
        """A run has written to its log."""

    def ended(self, task: Task, run: Run, outcome: Outcome, task_state: TaskState) -> None:
        """A run has ended or been skipped. Unless `run.retried`, that is its fire's outcome too.

        After a crash this may be called a second time for one run id.
        """

    def overran(self, task: Task, run: Run) -> None:
        """A run was still going when its task's next fire came. Called once per run."""

    def fault_raised(self, task: Task, fault: Fault) -> None:
        """A fault has taken effect. A failure is not told here, but by `ended`.

        It is called again when the fault grows, as `behind` does with each dropped fire, and at
        each start until the fault is acknowledged. `fault.since` stays the same.
        """

    def fault_cleared(self, task: Task, fault: Fault) -> None:
        """A fault that had taken effect is over, whether or not it was acknowledged."""

    def acknowledged(self, task: Task, faults: Sequence[Fault]) -> None:
        """Somebody has acknowledged these faults, which may include `failing`."""
