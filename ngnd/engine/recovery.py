"""Taking over the runs that the last scheduler left."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from ngnd.core import policy
from ngnd.core.run import CANCELLED, MISSED, Outcome, Run
from ngnd.core.timing import Instant
from ngnd.engine.ports import Adopter
from ngnd.engine.runner import Runner
from ngnd.engine.state import Attempt, EngineContext, Phase, ScheduledTask

if TYPE_CHECKING:
    from ngnd.core.messages import Message


class AdoptingRunner(Runner):
    """A claimed run counts as running until its supervisor, or its spool, says otherwise."""

    def __init__(
        self, context: EngineContext, settled: Callable[[ScheduledTask, Run], None]
    ) -> None:
        super().__init__(context, settled)
        self._early: list[tuple[int, Message]] | None = []  # requests made before `begin`

    def asked(self, run_id: int, request: Message) -> None:
        # No lock is granted until every run has said which it holds.
        if self._early is None or request.get("held"):
            super().asked(run_id, request)
        else:
            self._early.append((run_id, request))

    def ended(self, run_id: int, outcome: Outcome, *, lingers: bool = False) -> None:
        if (attempt := self._handled.get(run_id)) is None:
            return
        if attempt.phase is Phase.OVER:  # known before the restart; only its records were wanted
            self._retell(self._handled.pop(run_id), outcome)
        else:
            self._pass_cursor(attempt)
            super().ended(run_id, outcome, lingers=lingers)

    def prepare_failed(self, run_id: int) -> None:
        attempt = self._handled.get(run_id)
        if attempt is None or not attempt.adopted:
            super().prepare_failed(run_id)
        elif attempt.phase is Phase.OVER:
            self._save_last(self._handled.pop(run_id))
        else:
            self._never_started(attempt)

    def recover(self, scheduled: ScheduledTask, run: Run, adopter: Adopter) -> None:
        attempt = Attempt(scheduled, scheduled.task, run, Phase.OVER, written=True, adopted=True)
        wanted = scheduled.defined and (scheduled.task.enabled or attempt.is_manual)
        attempt.last_try = not wanted and run.trigger != "live"
        if run.address:
            self._handled[run.id] = attempt
            attempt.handle = adopter.adopt(run, self)
        if run.over:
            if not run.address:
                self._retell(attempt, Outcome(status=run.status))
            return
        attempt.phase = Phase.RUNNING if run.address else Phase.WAITING
        attempt.won = bool(run.address) or run.attempt > 1
        if run.address:
            self.admission.count_in(attempt)
        run.holds = tuple(name for name in run.holds if not self._locks.busy([name]))
        scheduled.fires += (attempt,)
        self.open.add(attempt)
        if run.status == "running" or run.attempt > 1:
            self._locks.take(run.holds, run)
        else:
            run.holds = ()

    def _retell(self, attempt: Attempt, outcome: Outcome) -> None:
        """Say again how it ended, since the last scheduler may have died before it did."""
        context, run = self._context, attempt.run
        run.result = run.result or outcome.result  # the ledger keeps no large ones
        self._save_last(attempt)
        outcome = replace(outcome, status=run.status, reason=run.reason, detail=run.detail)
        if run.started_at and not run.retried and (to := context.coordinator_of(attempt.task)):
            to.release(attempt.task, run, outcome)
        context.publish(
            lambda listener: listener.ended(
                attempt.task, run, outcome, attempt.scheduled.task_state
            )
        )

    def resumed(self, run_id: int, started_at: Instant) -> None:
        attempt = self._handled.get(run_id)
        if attempt and attempt.run.status == "pending":
            run = attempt.run
            run.status, run.started_at, run.detail = "running", started_at, None
            if not run.holds and not self._locks.busy(attempt.task.exclusive):
                run.holds = attempt.task.exclusive
                self._locks.take(run.holds, run)
            self._pass_cursor(attempt)
            self._announce(attempt)

    def _pass_cursor(self, attempt: Attempt) -> None:
        """A claim is written before its tick, so the cursor on disk may still be behind it."""
        task_state, run = attempt.scheduled.task_state, attempt.run
        if attempt.adopted and run.trigger == "schedule" and run.scheduled_for > task_state.cursor:
            task_state.cursor = run.scheduled_for
            self._context.save_task_state(attempt.scheduled)

    def _never_started(self, attempt: Attempt) -> None:
        run = attempt.run
        run.status, run.started_at = "pending", None
        if run.trigger == "schedule" and run.scheduled_for > attempt.scheduled.task_state.cursor:
            attempt.written = attempt.won = False  # its tick was not reached: it is still to come
            self._let_go(attempt)
            self._close(attempt)
            return
        self._let_go(attempt)
        attempt.phase = Phase.WAITING
        self.admission.leave(attempt, keep_locks=run.attempt > 1)
        if self._early is None:
            self._rejoin(attempt)

    def begin(self) -> None:
        """Adoption is over: whatever was waiting goes back to its gate."""
        early, self._early = self._early or [], None
        for run_id, request in early:
            self.asked(run_id, request)
        for attempt in sorted(self.open, key=lambda attempt: attempt.run.id):
            self._pass_cursor(attempt)
            if attempt.adopted and attempt.phase is Phase.WAITING:
                self._rejoin(attempt)

    def _rejoin(self, attempt: Attempt) -> None:
        attempt.adopted, task, run = False, attempt.task, attempt.run
        in_time = task.catch_up != "none" or policy.within_grace(
            task, run.due_at, self._context.now()
        )
        if attempt.last_try:
            self.skip(attempt, CANCELLED, "its definition is gone or disabled")
        elif run.attempt > 1:
            self._await_retry(attempt)
        elif in_time or run.detail:  # one with a detail was waiting at a gate, as it may
            self._enter_when_due(attempt)
        else:
            self.skip(attempt, MISSED, "the scheduler stopped before it could start")
