"""The checks between a fire's tick and its start. They return decisions, and change nothing."""

from __future__ import annotations

from dataclasses import dataclass

from ngnd.core import policy
from ngnd.core.run import (
    BACKLOG,
    CIRCUIT_OPEN,
    CLOCK_CAUSES,
    EXCEPTED,
    MISSED,
    NOT_STARTED,
    PAUSED,
    STILL_RUNNING,
    lock_held,
)
from ngnd.engine.locks import Locks
from ngnd.engine.requirements import Requirements
from ngnd.engine.slots import RunSlots
from ngnd.engine.state import Attempt, EngineContext, RunState


@dataclass(frozen=True, slots=True)
class Skip:
    """The run gets a skipped row."""

    reason: str
    detail: str | None = None


@dataclass(frozen=True, slots=True)
class Enqueue:
    """The run waits until its task's earlier fires are over. Those in `replaces` are killed."""

    behind: Attempt
    replaces: tuple[Attempt, ...] = ()


@dataclass(frozen=True, slots=True)
class WaitForRequirements:
    """The run waits until the host has what it `requires`, for `wait` at most."""


@dataclass(frozen=True, slots=True)
class WaitForLock:
    """The run waits for one of its `exclusive` locks, for `lock_wait` at most."""

    name: str
    detail: str


@dataclass(frozen=True, slots=True)
class WaitForSlot:
    """The run waits until fewer than `max_running` others are running."""


AdmissionDecision = Skip | Enqueue | WaitForRequirements | WaitForLock | WaitForSlot


class Admission:
    """Decides whether a run may go on. Each check returns None if it has no objection."""

    def __init__(
        self, context: EngineContext, locks: Locks, slots: RunSlots, requirements: Requirements
    ) -> None:
        self._requirements = requirements
        self._context = context
        self._locks = locks
        self._slots = slots

    def check_policies(self, attempt: Attempt) -> AdmissionDecision | None:
        """The checks for a fire whose time has come. A retry does not repeat them."""
        if skip := self._check_pause(attempt) or self._check_not_repeated(attempt):
            return skip
        return _check_blackout(attempt) or _check_overlap(attempt) or _check_breaker(attempt)

    def check_dequeued(self, attempt: Attempt) -> AdmissionDecision | None:
        """The same, for a fire that has waited for the earlier ones to end."""
        return self._check_pause(attempt) or _check_breaker(attempt)

    def check_resources(self, attempt: Attempt) -> AdmissionDecision | None:
        """Whether it has what it requires, its locks and a slot. A retry may hold its locks."""
        if self._requirements.are_unchecked(attempt):
            return WaitForRequirements()
        task = attempt.task
        needs_locks = task.exclusive and not attempt.run.held_locks
        if needs_locks and (name := self._locks.first_held(task.exclusive)) is not None:
            holder = self._locks.holder(name)
            detail = f"by {holder.task}, run {holder.id}"
            may_wait = task.lock_wait or attempt.run.request.backfill_of
            return WaitForLock(name, detail) if may_wait else Skip(lock_held(name), detail)
        return None if self._slots.has_free else WaitForSlot()

    def _check_not_repeated(self, attempt: Attempt) -> Skip | None:
        run, context = attempt.run, self._context
        if run.scheduled_for > context.unknown_until or run.trigger not in CLOCK_CAUSES:
            return None
        if context.coordinator_of(attempt.task):  # which remembers the fires that have run
            return None
        return Skip(MISSED, "the ledger was lost or restored, so it may have run already")

    def _check_pause(self, attempt: Attempt) -> Skip | None:
        pause = self._context.pause_of(attempt.task.key)
        if pause is None or attempt.is_manual:
            return None
        return Skip(PAUSED, pause.reason or None)


def _check_blackout(attempt: Attempt) -> Skip | None:
    """A fixed time in a blackout is no fire at all, so this finds only the other kinds."""
    blackout, run = attempt.task.blackout, attempt.run
    if blackout is None or attempt.is_manual:
        return None
    # A follower that redoes the past is left out on the same days as it was then.
    if not blackout.covering(run.for_time if attempt.gives_way else run.scheduled_for):
        return None
    return Skip(EXCEPTED, "its time is outside `active`, or in `except`")


def _check_overlap(attempt: Attempt) -> Skip | Enqueue | None:
    fires = attempt.scheduled.fires
    earlier = fires[: fires.index(attempt)]
    if not earlier:
        return None
    overlap = attempt.task.overlap
    if attempt.run.request.backfill_of:  # only one of its fires is ever open, and none may be lost
        return None if overlap == "allow" else Enqueue(behind=earlier[-1])
    last = earlier[-1]
    if not (attempt.is_manual or attempt.gives_way):  # a side run only delays a task's own fire
        earlier = tuple(other for other in earlier if not other.gives_way)
        if not earlier:
            return None if overlap == "allow" else Enqueue(behind=last)
    queued = sum(other.state is RunState.QUEUED for other in earlier)
    choice = policy.on_overlap(overlap, len(earlier) - queued, queued)
    if choice == "replace" and attempt.gives_way:
        choice = "wait"
    catching_up = "catch_up" in (attempt.run.trigger, earlier[-1].run.trigger)
    if catching_up and attempt.task.catch_up == "all":
        choice = "wait"
    if choice == "skip":
        return _skip_behind(earlier[0])
    if sum(other.state is not RunState.RUNNING for other in earlier) >= policy.MAX_WAITING_FIRES:
        return Skip(BACKLOG)
    if choice == "run":
        return None
    return Enqueue(behind=last, replaces=earlier if choice == "replace" else ())


def _skip_behind(earlier: Attempt) -> Skip:
    run = earlier.run
    has_begun = earlier.state in (RunState.RUNNING, RunState.FINISHED) or run.attempt > 1
    if has_begun or not run.detail:  # without a reason to wait, it is just starting
        return Skip(STILL_RUNNING, f"run {run.id}")
    return Skip(NOT_STARTED, f"run {run.id}, {run.detail}")


def _check_breaker(attempt: Attempt) -> Skip | None:
    task_state, breaker = attempt.scheduled.task_state, attempt.task.retry.breaker
    is_open = policy.breaker_is_open(breaker, task_state.failures, task_state.breaker_skips)
    if not is_open or attempt.is_manual or attempt.run.request.is_side_run:
        return None
    return Skip(CIRCUIT_OPEN, f"{task_state.failures} fires in a row failed")
