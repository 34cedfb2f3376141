"""What a `Scheduler` is built from, and what it tells its owner."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from ngnd.core.audit import AuditEvent
from ngnd.core.problem import Problem
from ngnd.core.run import TaskState
from ngnd.core.settings import Retention
from ngnd.core.task import Task
from ngnd.core.timing import Millis
from ngnd.engine.ports import Adopter, Executor
from ngnd.scheduler.state_dir import StateDir


class AdoptingExecutor(Executor, Adopter, Protocol):
    """An executor that can also take over the runs of an earlier scheduler."""

    async def wait_for_adoption(self, timeout_s: float, /) -> None:
        """Wait until each adopted run has reported, but no longer than this."""


@dataclass(frozen=True, slots=True, kw_only=True)
class StorageConfig:
    """Where a scheduler keeps what must outlive it."""

    state_dir: StateDir  # already locked
    history_path: str
    executor_name: str  # recorded in the history
    reader_gid: int | None = None  # a group that may read the history


@dataclass(frozen=True, slots=True, kw_only=True)
class SchedulerConfig:
    """All that differs between the daemon's scheduler and one that is embedded in a program."""

    executor: AdoptingExecutor
    storage: StorageConfig | None  # None: nothing is written to disk
    adoption_timeout_s: float  # how long a start waits for an earlier scheduler's runs to report
    retention: Retention = field(default_factory=Retention)
    max_running: int | None = None
    labels: tuple[str, ...] = ()  # of this host
    # The tasks that fire by themselves. The others run only when they are triggered.
    is_scheduled: Callable[[Task], bool] = lambda task: True
    tick_step_ms: Millis | None = None  # start fires only at multiples of this
    busy_wait: bool = True  # spin for the last microseconds before a tick, for punctuality


class SchedulerObserver:
    """Told of what happens outside runs, on the scheduler's loop. Each method must return at once.

    For runs and definitions, see `Scheduler.add_listener`.
    """

    def problems_reported(self, current: Sequence[Problem], previous: Sequence[Problem]) -> None:
        """Tasks have been loaded or changed. The two lists may be equal."""

    def events_recorded(self, events: Sequence[AuditEvent]) -> None:
        """Definitions have changed, or requests have been carried out. There may be very many."""

    def pauses_changed(self) -> None:
        """A pause was set or lifted, here or on another host."""

    def health_changed(self, part: Literal["history", "coordinator"], error: str | None) -> None:
        """A part has failed, or with None it works again."""

    def ledger_rebuilt(self, notice: str | None) -> None:
        """The ledger was lost. That counts as a health error until this is called with None."""

    def remote_run_ended(self, key: str, task_state: TaskState) -> None:
        """Another host of the fleet has ended one of a task's fires."""

    def remote_run_lost(self, key: str, reason: str, failures: int) -> None:
        """A run was lost with another host, and this one has counted the failure."""

    def became_idle(self) -> None:
        """The last open run is over."""
