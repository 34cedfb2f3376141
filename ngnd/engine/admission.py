"""The gates between a fire's tick and its start: pause, overlap, breaker, locks, room, fleet."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from ngnd.core import policy
from ngnd.core.fleet import ClaimRequest, ClaimResult
from ngnd.core.run import BACKLOG, CANCELLED, CIRCUIT_OPEN, PAUSED, STILL_RUNNING, lock_held
from ngnd.core.timing import Instant
from ngnd.engine.locks import Locks
from ngnd.engine.state import Attempt, EngineContext, Phase

REBID = 250  # ms between bids for a fire that is busy on another host


class Fates(Protocol):
    """What the gates can decide for an attempt."""

    def admit(self, attempt: Attempt) -> None: ...

    def hold(self, attempt: Attempt, phase: Phase, why: str) -> None: ...

    def skip(self, attempt: Attempt, reason: str, detail: str | None = None) -> None: ...

    def kill(self, attempt: Attempt, detail: str) -> None: ...

    def concede(self, attempt: Attempt) -> None: ...


class Admission:
    def __init__(self, context: EngineContext, locks: Locks, fates: Fates) -> None:
        self._context = context
        self._locks = locks
        self._fates = fates
        self._inside: set[Attempt] = set()  # those that count against max_running
        self._outside: dict[Attempt, None] = {}  # those waiting for room, in order
        self._bids: list[Attempt] = []
        self._filling = False

    def enter(self, attempt: Attempt) -> None:
        """Take a fire whose time has come through the gates."""
        scheduled = attempt.scheduled
        if self._context.pauses and self._paused(attempt):
            return
        if earlier := scheduled.fires[: scheduled.fires.index(attempt)]:
            queued = [other for other in earlier if other.phase is Phase.QUEUED]
            choice = policy.on_overlap(
                attempt.task.overlap, len(earlier) - len(queued), len(queued)
            )
            if "catch_up" in (attempt.run.trigger, earlier[-1].run.trigger) and (
                attempt.task.catch_up == "all"
            ):
                choice = "wait"
            if choice == "skip":
                self._fates.skip(attempt, STILL_RUNNING, f"run {earlier[0].run.id}")
                return
            if sum(other.phase is not Phase.RUNNING for other in earlier) >= policy.MAX_WAITING:
                self._fates.skip(attempt, BACKLOG)
                return
            if choice != "run":
                self._fates.hold(attempt, Phase.QUEUED, f"waiting for run {earlier[-1].run.id}")
                for other in reversed(earlier) if choice == "replace" else ():
                    self._fates.kill(other, f"replaced by run {attempt.run.id}")
                return
        self._pass_breaker(attempt)

    def its_turn(self, attempt: Attempt) -> None:
        """The fires that it was queued behind are over."""
        attempt.phase = Phase.WAITING
        if not self._paused(attempt):
            self._pass_breaker(attempt)

    def _paused(self, attempt: Attempt) -> bool:
        pause = None if attempt.is_manual else self._context.pause_of(attempt.task.key)
        if pause:
            self._fates.skip(attempt, PAUSED, pause.reason or None)
        return pause is not None

    def _pass_breaker(self, attempt: Attempt) -> None:
        task_state, breaker = attempt.scheduled.task_state, attempt.task.retry.breaker
        if attempt.is_manual or not policy.breaker_is_open(
            breaker, task_state.failures, task_state.held_back
        ):
            self.pass_locks(attempt)
            return
        task_state.held_back += 1
        self._fates.skip(attempt, CIRCUIT_OPEN, f"{task_state.failures} fires in a row failed")

    def pass_locks(self, attempt: Attempt) -> None:
        """The gates from `exclusive` on. A retry joins here, still holding its fire's locks."""
        scheduled, run, limit = attempt.scheduled, attempt.run, self._context.max_running
        if scheduled.defined and attempt.handle is None:  # it may have waited through an edit
            overlap, attempt.task, run.version = (
                attempt.task.overlap,
                scheduled.task,
                scheduled.version,
            )
            if overlap != scheduled.task.overlap and run.attempt == 1:
                self.enter(attempt)
                return
        task = attempt.task
        if run.holds and run.holds != task.exclusive:
            self.leave(attempt)
        wanted = () if run.holds else task.exclusive
        if wanted and (name := self._locks.busy(wanted)) is not None:
            holder = self._locks.holder(name)
            detail = f"by {holder.task}, run {holder.id}"
            if not task.lock_wait:
                self._fates.skip(attempt, lock_held(name), detail)
                return
            self._fates.hold(attempt, Phase.WAITING, f"{lock_held(name)} {detail}")
            self._locks.wait(name, attempt, lambda: self.pass_locks(attempt))
            self._be_patient(attempt, task.lock_wait, lock_held(name), detail)
            return
        # Locks are taken only with room to run: a waiting fire must not block a running job.
        if limit is not None and len(self._inside) >= limit:
            self._outside[attempt] = None
            self._fates.hold(attempt, Phase.WAITING, f"waiting: max_running is {limit}")
            return
        self._inside.add(attempt)
        if wanted:
            run.holds = wanted
            self._locks.take(wanted, run)
        if not self._context.coordinator_of(task, run.trigger):
            self._fates.admit(attempt)
            return
        # One that has won asks again: its hold may have run out, or its task have changed.
        if attempt.is_manual and not attempt.written:  # whoever asked for it looks for its row
            self._fates.hold(attempt, Phase.BIDDING, "waiting for the coordinator")
        attempt.phase = Phase.BIDDING
        self._bids.append(attempt)
        if len(self._bids) == 1:
            self._context.timers.add(self._context.now(), self._send_bids, relative=True)

    def _be_patient(self, attempt: Attempt, wait: int, reason: str, detail: str | None) -> None:
        def give_up() -> None:
            attempt.last_try = True
            if attempt.phase is not Phase.BIDDING:  # else its verdict, which may be a win, decides
                self._fates.skip(attempt, reason, detail)

        if attempt.patience is None:
            until = self._context.now() + wait
            attempt.patience = self._context.timers.add(until, give_up, relative=True)

    def pass_at(self, attempt: Attempt, due: Instant) -> None:
        attempt.timer = self._context.timers.add(
            due, lambda: self.pass_locks(attempt), relative=True
        )

    def _send_bids(self) -> None:
        bidders, self._bids = self._bids, []
        bids = [
            ClaimRequest(b.task, b.run.scheduled_for, b.fire_id, b.run.trigger, b.needs, b.won)
            for b in bidders
        ]

        def decided(verdicts: Sequence[ClaimResult]) -> None:
            for bidder, verdict in zip(bidders, verdicts, strict=True):
                self._obey(bidder, verdict)

        assert self._context.coordinator
        self._context.coordinator.claim(bids, decided)

    def _obey(self, attempt: Attempt, verdict: ClaimResult) -> None:
        if attempt.phase is Phase.OVER:  # a retry that the next fire overtook
            return
        attempt.phase = Phase.WAITING
        attempt.won |= verdict.kind == "won"
        task, reason = attempt.task, verdict.reason or STILL_RUNNING
        if verdict.kind == "taken":
            self._fates.concede(attempt)
        elif attempt.called_off:
            self._fates.skip(attempt, CANCELLED, attempt.called_off)
        elif verdict.kind == "won":
            attempt.last_try = False
            self._fates.admit(attempt)
        elif verdict.kind == "skip" or attempt.last_try:
            self._fates.skip(attempt, reason, verdict.detail)
        else:
            self._fates.hold(attempt, Phase.WAITING, reason)
            self.leave(attempt)
            if reason != STILL_RUNNING:
                self._be_patient(attempt, task.lock_wait, reason, verdict.detail)
            self.pass_at(attempt, self._context.now() + REBID)

    def count_in(self, attempt: Attempt) -> None:
        self._inside.add(attempt)

    def leave(self, attempt: Attempt, *, keep_locks: bool = False) -> None:
        """Give up the attempt's place in every line, and let in whoever is next."""
        self._inside.discard(attempt)
        self._outside.pop(attempt, None)
        self._locks.stop_waiting(attempt)
        if attempt.run.holds and not keep_locks:
            held, attempt.run.holds = attempt.run.holds, ()
            self._locks.release(held)
        self.fill()

    def fill(self) -> None:
        if self._filling:  # a fire that is skipped here leaves too
            return
        self._filling = True
        try:
            limit = self._context.max_running
            while self._outside and (limit is None or len(self._inside) < limit):
                attempt = next(iter(self._outside))
                del self._outside[attempt]
                self.pass_locks(attempt)
        finally:
            self._filling = False
