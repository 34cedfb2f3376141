"""What the engine holds for each task and each attempt, and what its parts share."""

from __future__ import annotations

import enum
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ngnd.core.events import EventListener
from ngnd.core.launch import RunHandle
from ngnd.core.run import (
    ALL_TASKS,
    MANUAL_CAUSES,
    Outcome,
    Pause,
    Run,
    RunCause,
    RunRequest,
    TaskState,
)
from ngnd.core.task import Task
from ngnd.core.timers import Timer, TimerQueue
from ngnd.core.timing import Instant, Millis
from ngnd.engine.ports import ClaimCoordinator, Executor, Store

log = logging.getLogger("ngnd")


class Phase(enum.Enum):
    AHEAD = enum.auto()  # its tick has not come
    QUEUED = enum.auto()  # behind an earlier fire of its task
    WAITING = enum.auto()  # for a lock, for room, or for its time
    BIDDING = enum.auto()
    ADMITTED = enum.auto()  # through the gates; starts as soon as it is claimed
    RUNNING = enum.auto()
    OVER = enum.auto()


@dataclass(slots=True, eq=False)
class ScheduledTask:
    """A task's place in the engine. It outlives the definition, so a comeback finds its runs."""

    task: Task
    task_state: TaskState
    defined: bool = False
    version: str | None = None
    jitter: Millis = 0
    next_fire: Instant | None = None
    ahead: Attempt | None = None  # made ready for the next fire
    fires: tuple[Attempt, ...] = ()  # past their tick and not over, oldest first
    last_by_hand: Instant = 0  # its latest fire outside the calendar
    skipping: bool = False  # its last fire was skipped, so making the next ready may be in vain

    @property
    def next_due(self) -> Instant | None:
        return None if self.next_fire is None else self.next_fire + self.jitter


@dataclass(slots=True, eq=False)
class Attempt:
    scheduled: ScheduledTask
    task: Task
    run: Run
    phase: Phase = Phase.AHEAD
    handle: RunHandle | None = None
    claimed: bool = False
    written: bool = False  # it has a row
    adopted: bool = False
    needs: tuple[str, ...] = ()  # the keys that only the arbiter can say have succeeded
    lingering: Outcome | None = None  # it has ended so, but its work goes on
    won: bool = False  # from the arbiter
    overran: bool = False
    last_try: bool = False
    called_off: str | None = None  # why it was killed, in case it turns out not to have started
    breaks: int = 0
    timer: Timer | None = None
    patience: Timer | None = None  # gives up on a lock or a bid

    @property
    def is_manual(self) -> bool:
        return self.run.trigger in MANUAL_CAUSES

    @property
    def fire_id(self) -> int:
        return self.run.retry_of or self.run.id

    def cancel_timers(self) -> None:
        for timer in (self.timer, self.patience):
            if timer:
                timer.cancel()
        self.timer = self.patience = None


@dataclass(slots=True, kw_only=True)
class EngineContext:
    now: Callable[[], Instant]
    executor: Executor
    store: Store
    host: str
    listeners: Sequence[EventListener] = ()
    coordinator: ClaimCoordinator | None = None
    max_running: int | None = None
    boot: str = ""
    # What the last scheduler left.
    last_id: int = 0
    task_states: dict[str, TaskState] = field(default_factory=dict)
    pauses: dict[str, Pause] = field(default_factory=dict)
    timers: TimerQueue = field(default_factory=TimerQueue)

    def new_id(self) -> int:
        self.last_id += 1
        return self.last_id

    def new_run(
        self, scheduled: ScheduledTask, fire: Instant, due: Instant, trigger: RunCause
    ) -> Run:
        key, request = scheduled.task.key, RunRequest(trigger)
        return Run(self.new_id(), key, fire, request, due_at=due, version=scheduled.version)

    def pause_of(self, key: str) -> Pause | None:
        return self.pauses.get(key) or self.pauses.get(ALL_TASKS)

    def coordinator_of(self, task: Task, trigger: RunCause = "schedule") -> ClaimCoordinator | None:
        shared = not task.each_host and trigger not in ("reboot", "live")
        return self.coordinator if shared else None

    def save_task_state(self, scheduled: ScheduledTask) -> None:
        self.store.save_task_state(scheduled.task.key, scheduled.task_state, scheduled.next_due)

    def publish(self, deliver: Callable[[EventListener], None]) -> None:
        """Deliver an event to each listener. One that raises affects neither the others nor us."""
        for listener in self.listeners:
            try:
                deliver(listener)
            except Exception:
                log.exception("the listener %s failed", type(listener).__name__)
