"""Taking over the runs that the last scheduler left."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from ngnd.core import policy
from ngnd.core.run import CALLED_OFF, MISSED, Outcome, Run
from ngnd.core.timing import Instant
from ngnd.engine.ports import Adopter
from ngnd.engine.runner import Runner
from ngnd.engine.state import Attempt, Phase, Slot, World

if TYPE_CHECKING:
    from ngnd.core.messages import Message


class AdoptingRunner(Runner):
    """A claimed run counts as running until its supervisor, or its spool, says otherwise."""

    def __init__(self, world: World, settled: Callable[[Slot, Run], None]) -> None:
        super().__init__(world, settled)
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

    def broke(self, run_id: int) -> None:
        attempt = self._handled.get(run_id)
        if attempt is None or not attempt.adopted:
            super().broke(run_id)
        elif attempt.phase is Phase.OVER:
            self._save_last(self._handled.pop(run_id))
        else:
            self._never_started(attempt)

    def recover(self, slot: Slot, run: Run, adopter: Adopter) -> None:
        attempt = Attempt(slot, slot.task, run, Phase.OVER, written=True, adopted=True)
        wanted = slot.defined and (slot.task.enabled or attempt.by_hand)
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
            self.gates.count_in(attempt)
        run.holds = tuple(name for name in run.holds if not self._locks.busy([name]))
        slot.fires += (attempt,)
        self.open.add(attempt)
        if run.status == "running" or run.attempt > 1:
            self._locks.take(run.holds, run)
        else:
            run.holds = ()

    def _retell(self, attempt: Attempt, outcome: Outcome) -> None:
        """Say again how it ended, since the last scheduler may have died before it did."""
        world, run = self._world, attempt.run
        run.result = run.result or outcome.result  # the ledger keeps no large ones
        self._save_last(attempt)
        outcome = replace(outcome, status=run.status, reason=run.reason, detail=run.detail)
        if run.started_at and not run.retried and (to := world.arbiter_of(attempt.task)):
            to.release(attempt.task, run, outcome)
        world.tell("ended", attempt.task, run, outcome, attempt.slot.standing)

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
        standing, run = attempt.slot.standing, attempt.run
        if attempt.adopted and run.trigger == "schedule" and run.scheduled_for > standing.cursor:
            standing.cursor = run.scheduled_for
            self._world.stand(attempt.slot)

    def _never_started(self, attempt: Attempt) -> None:
        run = attempt.run
        run.status, run.started_at = "pending", None
        if run.trigger == "schedule" and run.scheduled_for > attempt.slot.standing.cursor:
            attempt.written = attempt.won = False  # its tick was not reached: it is still to come
            self._let_go(attempt)
            self._close(attempt)
            return
        self._let_go(attempt)
        attempt.phase = Phase.WAITING
        self.gates.leave(attempt, keep_locks=run.attempt > 1)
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
            task, run.due_at, self._world.now()
        )
        if attempt.last_try:
            self.skip(attempt, CALLED_OFF, "its definition is gone or disabled")
        elif run.attempt > 1:
            self._await_retry(attempt)
        elif in_time or run.detail:  # one with a detail was waiting at a gate, as it may
            self._enter_when_due(attempt)
        else:
            self.skip(attempt, MISSED, "the scheduler stopped before it could start")
