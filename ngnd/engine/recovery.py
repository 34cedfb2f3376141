"""Taking over the runs that the last scheduler left."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ngnd.core import policy
from ngnd.core.run import CANCELLED, MISSED, UNCLAIMED, Outcome, Run
from ngnd.core.timing import Instant
from ngnd.engine.lifecycle import Lifecycle
from ngnd.engine.outages import AWAITING_COORDINATOR, outage_deadline
from ngnd.engine.ports import Adopter
from ngnd.engine.runner import Runner
from ngnd.engine.state import Attempt, EngineContext, RunState, ScheduledTask

if TYPE_CHECKING:
    from ngnd.core.messages import Message


class Recovery:
    """Brings the ledger's runs back into the engine.

    It implements `AdoptionEvents` for the runs that it adopts, and passes on whatever is no
    different for an adopted run. Call `recover` for each run, and then `complete`.
    """

    def __init__(self, context: EngineContext, lifecycle: Lifecycle, runner: Runner) -> None:
        self._context = context
        self._lifecycle = lifecycle
        self._runner = runner
        self._completed = False
        self._deferred_requests: list[tuple[int, Message]] = []

    def recover(self, scheduled: ScheduledTask, run: Run, adopter: Adopter) -> None:
        attempt = self._lifecycle.recover(scheduled, run)
        if run.address:
            self._lifecycle.adopt(attempt, adopter.adopt(run, self))
        if attempt.is_over:
            if not run.address:
                self._announce_end_again(attempt, Outcome(status=run.status))
            return
        still_wanted = scheduled.defined and (scheduled.task.enabled or attempt.is_manual)
        attempt.may_retry = (still_wanted or run.trigger == "live") and not run.request_lost
        if run.address:
            self._runner.slots.take(attempt)
        locks = self._runner.locks
        if run.status == "running" or run.attempt > 1:
            free = tuple(name for name in run.held_locks if not locks.is_held(name))
            locks.take_exclusive(free, run)
        else:
            run.held_locks = ()

    def complete(self) -> None:
        """Adoption is over: serve the deferred requests, and resubmit the waiting runs."""
        self._completed = True
        for run_id, request in self._deferred_requests:
            self._runner.events.asked(run_id, request)
        self._deferred_requests.clear()
        attempts = self._lifecycle.oldest_first()
        for scheduled in {attempt.task.key: attempt.scheduled for attempt in attempts}.values():
            _put_adopted_fires_first(scheduled)
        for attempt in attempts:
            self._advance_cursor(attempt)
            if attempt.state is RunState.RECOVERED:
                self._resubmit(attempt)

    def _advance_cursor(self, attempt: Attempt) -> None:
        if _is_ahead_of_cursor(attempt):
            attempt.scheduled.task_state.cursor = attempt.run.scheduled_for
            self._context.save_task_state(attempt.scheduled)

    def _resubmit(self, attempt: Attempt) -> None:
        task, run, runner = attempt.task, attempt.run, self._runner
        self._lifecycle.move(attempt, RunState.WAITING)
        in_grace = policy.within_grace(task, run.due_at, self._context.now())
        was_held = bool(run.detail)  # admission had made it wait
        may_start_late = was_held or task.catch_up != "none" or run.request.backfill_of is not None
        if not attempt.may_retry:
            runner.skip(attempt, CANCELLED, "its definition is gone or disabled")
        elif run.attempt > 1:
            runner.schedule_retry(attempt)
        elif run.detail == AWAITING_COORDINATOR and not in_grace and outage_deadline(attempt):
            runner.skip(attempt, UNCLAIMED, "the coordinator could not be reached within its grace")
        elif in_grace or may_start_late:
            runner.submit_after_jitter(attempt)
        else:
            runner.skip(attempt, MISSED, "the scheduler stopped before it could start")

    def _announce_end_again(self, attempt: Attempt, outcome: Outcome) -> None:
        """The last scheduler knew the outcome, but may have died before it told anyone."""
        run = attempt.run
        run.result = run.result or outcome.result  # the ledger leaves out large results
        self._lifecycle.save_outcome(attempt)
        outcome = replace(outcome, status=run.status, reason=run.reason, detail=run.detail)
        coordinator = self._context.coordinator_of(attempt.task, run.trigger)
        if coordinator and run.started_at and not run.retried:
            coordinator.release(attempt.task, run, outcome)
        self._lifecycle.announce_end(attempt, run, outcome)

    # AdoptionEvents

    def resumed(self, run_id: int, started_at: Instant) -> None:
        attempt = self._lifecycle.at_executor.get(run_id)
        if attempt is None or attempt.run.status != "pending":
            return
        locks, exclusive = self._runner.locks, attempt.task.exclusive
        if not attempt.run.held_locks and locks.first_held(exclusive) is None:
            locks.take_exclusive(exclusive, attempt.run)
        self._advance_cursor(attempt)
        self._lifecycle.confirm_start(attempt, started_at)

    def delayed(self, run_id: int, detail: str) -> None:
        """An adopted run has been prepared already."""

    def prepare_failed(self, run_id: int) -> None:
        lifecycle = self._lifecycle
        if (attempt := lifecycle.at_executor.get(run_id)) is None:
            return
        if attempt.is_over:
            del lifecycle.at_executor[run_id]
            lifecycle.save_outcome(attempt)
            return
        lifecycle.undo_start(attempt, RunState.RECOVERED)
        if _is_ahead_of_cursor(attempt):  # its tick was never reached, and will be planned again
            attempt.has_row = attempt.won = False
            lifecycle.unprepare(attempt)
            self._runner.close(attempt)
            return
        lifecycle.unprepare(attempt)
        self._runner.release_resources(attempt, keep_locks=attempt.run.attempt > 1)
        if self._completed and attempt.state is RunState.RECOVERED:
            self._resubmit(attempt)

    def ended(self, run_id: int, outcome: Outcome, *, lingers: bool = False) -> None:
        if (attempt := self._lifecycle.at_executor.get(run_id)) is None:
            return
        if attempt.is_over:  # it was adopted only for the records that its supervisor still had
            del self._lifecycle.at_executor[run_id]
            self._announce_end_again(attempt, outcome)
        else:
            self._advance_cursor(attempt)
            self._runner.events.ended(run_id, outcome, lingers=lingers)

    def asked(self, run_id: int, request: Message) -> None:
        # No lock may be granted until every adopted job has said which locks it holds.
        if self._completed or request.get("held"):
            self._runner.events.asked(run_id, request)
        else:
            self._deferred_requests.append((run_id, request))

    def ready(self, run_id: int) -> None:
        self._runner.events.ready(run_id)

    def recorded(self, run_id: int, records: Sequence[Message]) -> None:
        self._runner.events.recorded(run_id, records)

    def gone(self, run_id: int) -> None:
        self._runner.events.gone(run_id)


def _put_adopted_fires_first(scheduled: ScheduledTask) -> None:
    """A fire is checked for overlap only with those ahead of it.

    An older fire can be waiting while a newer one runs, if a crash lost the record of its skip.
    """
    fires = sorted(scheduled.fires, key=lambda fire: fire.state is RunState.RECOVERED)
    scheduled.fires = tuple(fires)


def _is_ahead_of_cursor(attempt: Attempt) -> bool:
    """A claim is written before its tick, so the stored cursor may still be behind the fire."""
    run = attempt.run
    return run.trigger == "schedule" and run.scheduled_for > attempt.scheduled.task_state.cursor
