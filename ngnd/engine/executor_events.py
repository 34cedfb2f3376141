"""What the engine does when the executor reports on a run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ngnd.core.run import CANCELLED, UNCLAIMED, Outcome
from ngnd.engine.job_requests import JobRequestHandler
from ngnd.engine.lifecycle import Lifecycle
from ngnd.engine.runner import Runner
from ngnd.engine.state import EngineContext, RunState

if TYPE_CHECKING:
    from ngnd.core.messages import Message

MAX_PREPARE_FAILURES = 3


class ExecutorEvents:
    """Implements `RunEvents`: it records each report, and has the `Runner` take the next step."""

    def __init__(self, context: EngineContext, lifecycle: Lifecycle, runner: Runner) -> None:
        self._context = context
        self._lifecycle = lifecycle
        self._runner = runner
        self._job_requests = JobRequestHandler(context, runner.locks, lifecycle.dead_jobs)

    def ready(self, run_id: int) -> None:
        if (attempt := self._lifecycle.at_executor.get(run_id)) is None:
            return
        handle = attempt.handle

        def on_claimed(error: str | None) -> None:
            if attempt.handle is not handle or attempt.is_over:
                return
            attempt.claimed = error is None
            if error and attempt.state is RunState.PLANNED:
                self._runner.withdraw(attempt.scheduled)
            elif error:
                self._runner.skip(attempt, UNCLAIMED, error)
            elif attempt.state is RunState.ADMITTED:
                self._runner.start(attempt)

        self._lifecycle.record_placement(attempt)
        attempt.run.detail = None  # it is no longer delayed
        self._context.store.claim(attempt.run, on_claimed, needed_by=attempt.run.due_at)

    def delayed(self, run_id: int, detail: str) -> None:
        attempt = self._lifecycle.at_executor.get(run_id)
        if attempt and attempt.state is RunState.ADMITTED and attempt.run.detail != detail:
            attempt.run.detail = detail
            self._lifecycle.save(attempt)

    def prepare_failed(self, run_id: int) -> None:
        if (attempt := self._lifecycle.at_executor.get(run_id)) is None:
            return
        if attempt.state is RunState.PLANNED:
            self._runner.withdraw(attempt.scheduled)
            return
        attempt.prepare_failures += 1
        if attempt.prepare_failures > MAX_PREPARE_FAILURES:
            detail = "its supervisor keeps dying before the start"
            self.ended(run_id, Outcome(status="failure", reason="spawn", detail=detail))
            return
        self._lifecycle.undo_start(attempt, RunState.WAITING)
        if attempt.kill_detail:
            self._runner.skip(attempt, CANCELLED, attempt.kill_detail)
        else:
            self._lifecycle.unprepare(attempt)
            self._runner.admit(attempt)

    def recorded(self, run_id: int, records: Sequence[Message]) -> None:
        if attempt := self._lifecycle.at_executor.get(run_id):
            self._job_requests.store_records(attempt, records)

    def asked(self, run_id: int, request: Message) -> None:
        if attempt := self._lifecycle.at_executor.get(run_id):
            self._job_requests.serve(attempt, request)

    def ended(self, run_id: int, outcome: Outcome, *, lingers: bool = False) -> None:
        lifecycle = self._lifecycle
        if (attempt := lifecycle.at_executor.get(run_id)) is None:
            return
        self._job_requests.release_locks(run_id)
        lifecycle.dead_jobs.run_ended(attempt.scheduled, run_id)
        outcome = self._job_requests.storable_outcome(run_id, outcome)
        lifecycle.finish(attempt, outcome)
        if lingers:
            attempt.lingering_outcome = outcome
            lifecycle.end_fire(attempt, attempt.run, outcome)
            return
        del lifecycle.at_executor[run_id]
        self._runner.retry_or_close(attempt, outcome)

    def gone(self, run_id: int) -> None:
        if attempt := self._lifecycle.at_executor.pop(run_id, None):
            if outcome := attempt.lingering_outcome:
                self._lifecycle.report_to_coordinator(attempt, attempt.run, outcome)
            self._runner.close(attempt)
