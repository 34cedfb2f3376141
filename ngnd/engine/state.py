"""What the engine holds in memory for each task and each run, and what its parts share."""

from __future__ import annotations

import enum
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ngnd.core.events import EventListener
from ngnd.core.hosts import Host
from ngnd.core.launch import RunHandle
from ngnd.core.params import default_values
from ngnd.core.run import (
    ALL_TASKS,
    HOST_CAUSES,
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
from ngnd.engine.ports import ClaimCoordinator, Executor, RequirementProbe, SharedState, Store

log = logging.getLogger("ngnd")


class RunState(enum.IntEnum):  # an IntEnum is quicker to hash than an Enum
    """Where a run is in its life. `lifecycle.TRANSITIONS` has the legal changes."""

    PLANNED = enum.auto()  # its tick has not come; it may already be prepared and claimed
    RECOVERED = enum.auto()  # read from the ledger, and not yet back in admission
    WAITING = enum.auto()  # for its time, what it requires, a lock, or a slot under max_running
    QUEUED = enum.auto()  # behind an earlier fire of its task
    COORDINATING = enum.auto()  # the coordinator is deciding which host runs it
    ADMITTED = enum.auto()  # it starts as soon as it is prepared and claimed
    RUNNING = enum.auto()
    FINISHED = enum.auto()  # it has its outcome, but still holds its locks and its slot
    CLOSED = enum.auto()


@dataclass(slots=True, eq=False)
class ScheduledTask:
    """A task with its next fire and its open runs.

    It outlives the definition, so a task that is removed and added again still sees those runs.
    """

    task: Task
    task_state: TaskState
    defined: bool = False
    version: str | None = None
    jitter: Millis = 0
    next_fire: Instant | None = None
    prepared: Attempt | None = None  # for the next fire, ahead of its tick
    fires: tuple[Attempt, ...] = ()  # the current attempt of each open fire, oldest first
    last_unscheduled_fire: Instant = 0  # the latest fire that did not come from a tick
    last_fire_skipped: bool = False

    @property
    def next_due(self) -> Instant | None:
        return None if self.next_fire is None else self.next_fire + self.jitter


@dataclass(slots=True, eq=False)
class Attempt:
    """A run, with all that the engine knows about it and does not store."""

    scheduled: ScheduledTask
    task: Task  # the version that it runs
    run: Run
    state: RunState = RunState.PLANNED  # only `Lifecycle` changes this
    handle: RunHandle | None = None  # set while an executor has it
    # Each of these facts can be true or false in several states.
    claimed: bool = False  # its claim is safely in the ledger
    has_row: bool = False  # it has been saved to the history
    won: bool = False  # the coordinator has given its fire to this host
    awaits_coordinator: bool = False  # it is claimed again when an outage ends
    may_retry: bool = True
    overran: bool = False  # listeners have been told that it outlasted the next fire
    shared_upstream: tuple[str, ...] = ()  # tasks whose success the coordinator must confirm
    kill_detail: str | None = None  # why it was killed, in case it turns out not to have started
    lingering_outcome: Outcome | None = None  # its outcome, if its work could not be stopped
    latest_fire: Instant | None = None  # if its row stands for several missed fires, the last
    requirements_met: tuple[str, ...] = ()  # its `requires`, as last seen to be met
    requirements_met_at: Instant = 0
    unmet_detail: str | None = None  # why it fails, if the coordinator gives it to this host
    prepare_failures: int = 0
    timer: Timer | None = None  # takes it to its next step
    deadline: Timer | None = None  # skips it, if it has waited too long

    @property
    def is_manual(self) -> bool:
        return self.run.request.cause in MANUAL_CAUSES

    @property
    def gives_way(self) -> bool:
        return self.run.request.gives_way

    @property
    def is_over(self) -> bool:
        return self.state in (RunState.FINISHED, RunState.CLOSED)

    @property
    def deadline_passed(self) -> bool:
        return self.deadline is not None and self.deadline.action is None

    @property
    def fire_id(self) -> int:
        return self.run.fire_id

    def cancel_timers(self) -> None:
        for timer in (self.timer, self.deadline):
            if timer:
                timer.cancel()
        self.timer = self.deadline = None


@dataclass(slots=True, kw_only=True)
class EngineContext:
    """The engine's clock, ports and settings, and the state that all its parts share."""

    now: Callable[[], Instant]
    executor: Executor
    store: Store
    host: str
    listeners: Sequence[EventListener] = ()
    coordinator: ClaimCoordinator | None = None
    shared: SharedState | None = None  # set if the coordinator is a database
    labels: tuple[str, ...] = ()
    live_hosts: Sequence[Host] | None = ()  # of the fleet; None until the coordinator has answered
    one_off_coordinator: ClaimCoordinator | None = None  # it is asked for one fire at a time
    probe: RequirementProbe | None = None  # needed for `requires`, and with `has_systemd`
    has_systemd: bool = False
    max_running: int | None = None
    boot: str = ""
    timers: TimerQueue = field(default_factory=TimerQueue)
    internal_error: str | None = None  # the latest exception that a listener or a timer raised
    held_until: Instant = 0  # since the clock was set back, some tasks do not fire before this
    # These start as the last scheduler left them.
    last_id: int = 0
    task_states: dict[str, TaskState] = field(default_factory=dict)
    pauses: dict[str, Pause] = field(default_factory=dict)
    unknown_until: Instant = 0  # the ledger was lost, so a fire up to this time may have run

    def new_id(self) -> int:
        self.last_id += 1
        return self.last_id

    def new_run(
        self, scheduled: ScheduledTask, fire: Instant, due: Instant, request: RunRequest
    ) -> Run:
        task = scheduled.task
        run = Run(self.new_id(), task.key, fire, request, due_at=due, version=scheduled.version)
        if task.params:
            run.params = {**default_values(task.params), **(request.params or {})}
        return run

    def call_later(self, delay: Millis, action: Callable[[], None]) -> Timer:
        """Run an action after a delay, whose length a step of the clock does not change."""
        return self.timers.add(self.now() + delay, action, relative=True)

    def pause_of(self, key: str) -> Pause | None:
        return self.pauses.get(key) or self.pauses.get(ALL_TASKS)

    def coordinator_of(self, task: Task, cause: RunCause = "schedule") -> ClaimCoordinator | None:
        """The coordinator, if there is one and it decides which host runs such a fire."""
        if self.one_off_coordinator and task.timing.one_off_times and cause not in MANUAL_CAUSES:
            return self.one_off_coordinator
        shared = not task.each_host and cause not in HOST_CAUSES
        return self.coordinator if shared else None

    def shared_state_of(self, task: Task, cause: RunCause = "schedule") -> SharedState | None:
        return self.shared if self.coordinator_of(task, cause) is self.coordinator else None

    def may_run_here(self, task: Task) -> bool:
        return not task.hosts or Host(self.host, self.labels).matches(task.hosts)

    def is_for_other_hosts(self, task: Task) -> bool:
        """Whether the task has no fires on this host, and so can miss none.

        A shared task ticks even where it may not run, so that some host notices if none does.
        """
        return task.each_host and not self.may_run_here(task)

    def lacks_host(self, task: Task) -> bool:
        """Whether it is known that no live host may run the task."""
        if self.may_run_here(task) or self.live_hosts is None:
            return False
        return not any(host.matches(task.hosts) for host in self.live_hosts)

    def save_task_state(self, scheduled: ScheduledTask) -> None:
        self.store.save_task_state(scheduled.task.key, scheduled.task_state, scheduled.next_due)

    def publish(self, deliver: Callable[[EventListener], None]) -> None:
        """Deliver an event to each listener. An exception in one is logged, and goes no further."""
        for listener in self.listeners:
            try:
                deliver(listener)
            except Exception as error:
                log.exception("the listener %s failed", type(listener).__name__)
                self.internal_error = f"{type(error).__name__} in {type(listener).__name__}"
