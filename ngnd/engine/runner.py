"""Takes each run from its tick, through admission and the executor, to its end or its retry."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import assert_never

from ngnd.core import drops, policy, words
from ngnd.core.fleet import ClaimResult
from ngnd.core.hosts import no_host_detail
from ngnd.core.launch import Launch, RunEvents
from ngnd.core.params import bind_params
from ngnd.core.problem import InvalidError
from ngnd.core.run import (
    BAD_PARAMS,
    CANCELLED,
    CIRCUIT_OPEN,
    CLOCK_CAUSES,
    NO_HOST,
    STILL_RUNNING,
    Outcome,
    Run,
    lock_held,
)
from ngnd.core.timing import Instant
from ngnd.engine.admission import (
    Admission,
    AdmissionDecision,
    Enqueue,
    Skip,
    WaitForLock,
    WaitForRequirements,
    WaitForSlot,
)
from ngnd.engine.claims import ClaimBatcher
from ngnd.engine.lifecycle import Lifecycle
from ngnd.engine.locks import Locks
from ngnd.engine.outages import OutageWaits
from ngnd.engine.requirements import Requirements, RequirementWait
from ngnd.engine.retries import next_tick_after, retry_time
from ngnd.engine.slots import RunSlots
from ngnd.engine.state import Attempt, EngineContext, RunState, ScheduledTask

CLAIM_RETRY_MS = 250  # between claims of a fire that is busy on another host


class Runner:
    """Chooses each run's next step, and has `Lifecycle` carry it out.

    It acts on the decisions of `Admission` and of the coordinator.
    """

    events: RunEvents  # for the runs that it prepares; its owner sets this

    def __init__(
        self,
        context: EngineContext,
        lifecycle: Lifecycle,
        on_fire_closed: Callable[[ScheduledTask, Run], None],
    ) -> None:
        self._context = context
        self._lifecycle = lifecycle
        self._on_fire_closed = on_fire_closed
        self.locks = Locks(context)
        self.slots = RunSlots(context, self._acquire_resources)
        self._requirements = Requirements(context)
        self._admission = Admission(context, self.locks, self.slots, self._requirements)
        self._claims = ClaimBatcher(context, self._apply_claim_result)
        self.outages = OutageWaits(context, lifecycle, self.skip, self._acquire_resources)
        self._unannounced: list[Attempt] | None = None  # a list only during `fire_together`

    # Preparation

    def prepare(self, attempt: Attempt) -> None:
        task, run = attempt.task, attempt.run
        next_at = next_tick_after(attempt)
        retry_until = policy.retry_until(task.retry, run.attempt, next_at)
        is_shared = self._context.shared_state_of(task, run.trigger) is not None
        launch = Launch(task, run, next_at, retry_until, is_shared)
        self._lifecycle.prepare(attempt, launch, self.events)
        if getattr(attempt.handle, "instant", False):
            self.events.ready(run.id)

    def withdraw(self, scheduled: ScheduledTask) -> None:
        """Drop the run that was prepared for the task's next tick, if there is one."""
        if attempt := scheduled.prepared:
            scheduled.prepared = None
            self._lifecycle.unprepare(attempt)
            self._lifecycle.close(attempt)

    # Admission

    def fire_together(self, attempts: Sequence[Attempt]) -> None:
        """Start all of a tick's jobs first, and only then store and announce the starts."""
        started: list[Attempt] = []
        self._unannounced = started
        try:
            for attempt in attempts:
                self.fire(attempt)
        finally:
            self._unannounced = None
        for attempt in started:
            self._lifecycle.announce_start(attempt)

    def fire(self, attempt: Attempt) -> None:
        if attempt.scheduled.fires and self._context.shared:
            self.outages.apply_catch_up(attempt)
        self._lifecycle.open(attempt)
        if not self._context.may_run_here(attempt.task):
            self._leave_to_other_hosts(attempt)
            return
        run = attempt.run
        coordinator = self._context.coordinator_of(attempt.task)
        is_tick = run.trigger == "schedule"
        if coordinator and is_tick and (delay := coordinator.delay(run.task, run.scheduled_for)):
            attempt.timer = self._context.call_later(delay, lambda: self._submit(attempt))
        else:
            self.submit_after_jitter(attempt)

    def _leave_to_other_hosts(self, attempt: Attempt) -> None:
        """The hosts that may run it have the same tick. A follower's fire is offered to them."""
        task, run = attempt.task, attempt.run
        if attempt.won or attempt.is_manual:  # it has waited through an edit of `hosts`
            self.skip(attempt, CANCELLED, "this host may no longer run it")
        elif self._context.lacks_host(task):
            self.skip(attempt, NO_HOST, no_host_detail(task.hosts))
        else:
            if run.trigger == "after" and (shared := self._context.shared_state_of(task)):
                shared.offer(run)
            self._close_as_taken(attempt, is_reported=False)

    def _close_as_taken(self, attempt: Attempt, *, is_reported: bool = True) -> None:
        """Another host accounts for the fire, so only a row that exists already is completed."""
        if not attempt.has_row:
            attempt.run.ended_at = self._context.now()
            self.close(attempt)
        elif is_reported:
            self.skip(attempt, CANCELLED, drops.TAKEN_BY_OTHER_HOST)
        else:  # a skipped row in the coordinator would keep the others from taking up an offer
            detail = drops.LEFT_TO_OTHER_HOSTS
            outcome = Outcome(status="skipped", skip_reason=CANCELLED, detail=detail)
            self._lifecycle.finish(attempt, outcome)
            self.close(attempt)

    def submit_after_jitter(self, attempt: Attempt) -> None:
        """A fire that is late, or has no tick, waits for its jitter as a pending row.

        A restart keeps such a row. A tick includes the jitter, so its fire has none left.
        """
        run = attempt.run
        if attempt.scheduled.jitter and not attempt.is_manual:
            remaining = min(run.due_at - self._context.now(), attempt.scheduled.jitter)
            if remaining > 0:
                self._lifecycle.hold(attempt, RunState.WAITING, "waiting out its jitter")
                attempt.timer = self._context.call_later(remaining, lambda: self._submit(attempt))
                return
        self._submit(attempt)

    def _submit(self, attempt: Attempt) -> None:
        if decision := self._admission.check_policies(attempt):
            self._apply(attempt, decision)
        else:
            self._acquire_resources(attempt)

    def _dequeue(self, attempt: Attempt) -> None:
        self._lifecycle.move(attempt, RunState.WAITING)
        if decision := self._admission.check_dequeued(attempt):
            self._apply(attempt, decision)
        else:
            self._acquire_resources(attempt)

    def _acquire_resources(self, attempt: Attempt) -> None:
        """Get the run its locks, a slot and, in a fleet, its claim. A retry begins here."""
        scheduled, run = attempt.scheduled, attempt.run
        if scheduled.defined and attempt.handle is None:  # it may have waited through an edit
            overlap_changed = attempt.task.overlap != scheduled.task.overlap
            attempt.task, run.version = scheduled.task, scheduled.version
            if (attempt.task.params or run.params) and not self._bind_params(attempt):
                return
            if overlap_changed and run.attempt == 1:
                self._submit(attempt)
                return
        task = attempt.task
        if not self._context.may_run_here(task):
            self._leave_to_other_hosts(attempt)
            return
        if run.held_locks and run.held_locks != task.exclusive:
            self.release_resources(attempt)
            if attempt.is_over:  # replaced by a run that this has let in
                return
        if decision := self._admission.check_resources(attempt):
            self._apply(attempt, decision)
            return
        # Locks are taken only together with a slot: a waiting fire must not block a running job.
        self.slots.take(attempt)
        if task.exclusive and not run.held_locks:
            self.locks.take_exclusive(task.exclusive, run)
        if self._requirements.are_stale(attempt):
            self._wait_for_requirements(attempt)
        else:
            self._admit_or_coordinate(attempt)

    def _admit_or_coordinate(self, attempt: Attempt) -> None:
        if self._context.coordinator_of(attempt.task, attempt.run.trigger):
            self._ask_coordinator(attempt)
        else:
            self.admit(attempt)

    def _wait_for_requirements(self, attempt: Attempt) -> None:
        """A run that has its locks and slot keeps them only if the first answer is good."""

        def on_met() -> None:
            if self.slots.is_held_by(attempt):
                self._admit_or_coordinate(attempt)
            else:
                self._acquire_resources(attempt)

        def on_unmet(detail: str) -> None:
            is_retry = attempt.run.attempt > 1
            if not is_retry:
                attempt.cancel_timers()  # it no longer waits for a lock
            self._lifecycle.hold(attempt, RunState.WAITING, detail)
            self.release_resources(attempt, keep_locks=is_retry)

        def on_timeout(detail: str) -> None:
            attempt.unmet_detail = detail  # in a fleet, another host may have run the fire
            self._admit_or_coordinate(attempt)

        attempt.unmet_detail = None
        self._lifecycle.hold(attempt, RunState.WAITING, "checking what it requires")
        self._requirements.wait(attempt, RequirementWait(on_met, on_unmet, on_timeout))

    def _bind_params(self, attempt: Attempt) -> bool:
        """Check its values again, as they may be inherited or predate an edit. Skips it if bad."""
        try:
            values = bind_params(attempt.task.params, attempt.run.request.params or {})
        except InvalidError as error:
            self.skip(attempt, BAD_PARAMS, str(error))
            return False
        attempt.run.params = values or None
        return True

    def _apply(self, attempt: Attempt, decision: AdmissionDecision) -> None:
        hold = self._lifecycle.hold
        match decision:
            case Skip(reason, detail):
                if reason == CIRCUIT_OPEN:
                    attempt.scheduled.task_state.breaker_skips += 1
                self.skip(attempt, reason, detail)
            case Enqueue(behind, replaces):
                hold(attempt, RunState.QUEUED, f"waiting for run {behind.run.id}")
                for earlier in reversed(replaces):
                    self.kill(earlier, f"{drops.REPLACED_BY_RUN} {attempt.run.id}")
            case WaitForRequirements():
                self._wait_for_requirements(attempt)
            case WaitForLock(name, detail):
                hold(attempt, RunState.WAITING, f"{lock_held(name)} {detail}")
                self.locks.wait(name, attempt, lambda: self._acquire_resources(attempt))
                self._limit_lock_wait(attempt, lock_held(name), detail)
            case WaitForSlot():
                limit = self._context.max_running
                hold(attempt, RunState.WAITING, f"waiting: max_running is {limit}")
                self.slots.wait(attempt)
            case _:
                assert_never(decision)

    def _limit_lock_wait(self, attempt: Attempt, reason: str, detail: str | None) -> None:
        def give_up() -> None:
            # The coordinator may be about to grant it, so its answer decides.
            if attempt.state is not RunState.COORDINATING:
                self.skip(attempt, reason, detail)

        if attempt.deadline is None and not attempt.run.request.backfill_of:
            attempt.deadline = self._context.call_later(attempt.task.lock_wait, give_up)

    def _acquire_resources_at(self, attempt: Attempt, at: Instant) -> None:
        timers = self._context.timers
        attempt.timer = timers.add(at, lambda: self._acquire_resources(attempt), relative=True)

    def _ask_coordinator(self, attempt: Attempt) -> None:
        """A retry asks again, since its lease may have run out or its task have changed."""
        if attempt.is_manual and not attempt.has_row:  # its caller is about to look for the row
            self._lifecycle.hold(attempt, RunState.COORDINATING, "waiting for the coordinator")
        else:
            self._lifecycle.move(attempt, RunState.COORDINATING)
        self._claims.add(attempt)

    def _apply_claim_result(self, attempt: Attempt, result: ClaimResult) -> None:
        if attempt.is_over:  # a retry that the next fire has overtaken
            return
        attempt.won |= result.kind == "won"
        reason = result.reason or STILL_RUNNING
        if result.kind == "taken":
            self._close_as_taken(attempt)
        elif attempt.kill_detail:
            self.skip(attempt, CANCELLED, attempt.kill_detail)
        elif result.kind == "won":
            self.admit(attempt)
        elif result.kind == "unreachable" and not attempt.deadline_passed:
            self.outages.wait_or_skip(attempt, result.detail)
            self.release_resources(attempt, keep_locks=attempt.run.attempt > 1)
        elif result.kind == "skip" or attempt.deadline_passed:
            self.skip(attempt, reason, result.detail)
        else:
            self._lifecycle.hold(attempt, RunState.WAITING, reason)
            if reason != STILL_RUNNING:
                self._limit_lock_wait(attempt, reason, result.detail)
            self._acquire_resources_at(attempt, self._context.now() + CLAIM_RETRY_MS)
            self.release_resources(attempt)

    # The start

    def admit(self, attempt: Attempt) -> None:
        """The run has passed every check. It starts once it is prepared and claimed."""
        self._lifecycle.admit(attempt)
        if detail := attempt.unmet_detail:
            outcome = Outcome(status="failure", reason="spawn", detail=detail, retry=False)
            self._lifecycle.finish(attempt, outcome)
            self.retry_or_close(attempt, outcome)
            return
        if attempt.claimed:
            self.start(attempt)
            return
        if attempt.handle is None:
            self.prepare(attempt)
        if attempt.state is RunState.ADMITTED:  # with no ledger to wait for, it has started
            self._lifecycle.save(attempt)

    def start(self, attempt: Attempt) -> None:
        now, run = self._context.now(), attempt.run
        is_early = 0 < run.scheduled_for - now <= policy.CLOCK_CORRECTION_MS
        if is_early and run.attempt == 1 and run.trigger in CLOCK_CAUSES:
            self._lifecycle.hold(attempt, RunState.WAITING, "waiting: the clock was set back")
            timers = self._context.timers
            attempt.timer = timers.add(run.scheduled_for, lambda: self._submit(attempt))
            self.release_resources(attempt)
            return
        self._lifecycle.start(attempt, now)
        if self._unannounced is None:
            self._lifecycle.announce_start(attempt)
        else:
            self._unannounced.append(attempt)

    # The end

    def kill(self, attempt: Attempt, detail: str) -> None:
        """End a run's job, or skip the run if it has not started."""
        attempt.may_retry, attempt.kill_detail = False, detail
        if attempt.state is RunState.RUNNING:
            assert attempt.handle
            attempt.handle.kill(detail)
            attempt.run.detail = words.STOPPING + detail  # it may take all of `kill_after`
            self._lifecycle.save(attempt)
        # A claim that is under way may be won, and must then be released: its answer skips the run.
        elif not attempt.is_over and attempt.state is not RunState.COORDINATING:
            self.skip(attempt, CANCELLED, detail)

    def skip(self, attempt: Attempt, reason: str, detail: str | None = None) -> None:
        self._lifecycle.skip(attempt, reason, detail)
        self.close(attempt)

    def close(self, attempt: Attempt) -> None:
        """Close a fire's last run, and let whatever was waiting for it go on."""
        scheduled = attempt.scheduled
        self._lifecycle.close(attempt)
        self.release_resources(attempt)
        if scheduled.fires and scheduled.fires[0].state is RunState.QUEUED:
            # Through a timer, or a long queue of skips would recurse as deep as it is long.
            queued = scheduled.fires[0]
            queued.cancel_timers()
            queued.timer = self._context.call_later(0, lambda: self._dequeue(queued))
        self._on_fire_closed(scheduled, attempt.run)

    def release_resources(self, attempt: Attempt, *, keep_locks: bool = False) -> None:
        """Give up the run's slot, locks and places in queues. Other runs may start at once."""
        self.slots.release(attempt)
        self.locks.stop_waiting(attempt)
        if not keep_locks:
            self.locks.release_exclusive(attempt.run)
        self.slots.wake_waiters()

    def retry_or_close(self, attempt: Attempt, outcome: Outcome) -> None:
        lifecycle = self._lifecycle
        if due := retry_time(self._context, attempt, outcome):
            retry = lifecycle.open_retry(attempt, outcome, due)
            self.locks.take(retry.run.held_locks, retry.run)
            self.schedule_retry(retry)
            self.release_resources(attempt, keep_locks=True)
        else:
            lifecycle.end_fire(attempt, attempt.run, outcome)
            self.close(attempt)

    def schedule_retry(self, retry: Attempt) -> None:
        if (next_tick := next_tick_after(retry)) is not None:
            # Just before that tick, so that its fire does not overlap this one.
            retry.deadline = self._context.timers.add(
                next_tick - 1, lambda: self.skip(retry, CANCELLED, "the next fire came first")
            )
            if next_tick <= self._context.now():
                return
        self._acquire_resources_at(retry, retry.run.due_at)
