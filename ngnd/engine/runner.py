"""An attempt's life: prepared, claimed, started, ended, and perhaps tried again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ngnd.core import policy
from ngnd.core.launch import Launch
from ngnd.core.run import CALLED_OFF, MISSED, PAUSED, UNCLAIMED, Outcome, Run
from ngnd.core.timing import Calendar, Instant
from ngnd.engine.gates import Gates
from ngnd.engine.locks import JobLocks, Locks
from ngnd.engine.state import Attempt, Phase, Slot, World

if TYPE_CHECKING:
    from ngnd.core.messages import Message

MAX_BREAKS = 3


class Runner:
    def __init__(self, world: World, settled: Callable[[Slot, Run], None]) -> None:
        self._world = world
        self._settled = settled  # told of each fire's end
        self._locks = Locks(world)
        self._job_locks = JobLocks(world, self._locks)
        self.gates = Gates(world, self._locks, self)
        self._handled: dict[int, Attempt] = {}  # by run id: those that an executor has
        self.open: set[Attempt] = set()  # those past their tick
        self._just_started: list[Attempt] | None = None

    # Before the tick

    def prepare(self, attempt: Attempt) -> None:
        task, run = attempt.task, attempt.run
        next_at = self._next_due(attempt)
        retry_until = policy.retry_until(task.retry, run.attempt, next_at)
        launch = Launch(task, run, next_at, retry_until, attempt.env)
        self._handled[run.id] = attempt
        attempt.handle = self._world.executor.prepare(launch, self)
        if getattr(attempt.handle, "instant", False):
            self.ready(run.id)

    def _next_due(self, attempt: Attempt) -> Instant | None:
        slot, timing, run = attempt.slot, attempt.slot.task.timing, attempt.run
        if run.trigger == "once" or not isinstance(timing, Calendar) or not slot.standing.timing:
            return None
        if run.trigger == "catch_up" or attempt.by_hand:
            return timing.first_after(max(run.due_at, slot.standing.cursor)) + slot.jitter
        return self._world.almanac.first_after(timing, run.scheduled_for) + slot.jitter

    def ready(self, run_id: int) -> None:
        if (attempt := self._handled.get(run_id)) is None:
            return
        handle = attempt.handle

        def claimed(error: str | None) -> None:
            if attempt.handle is not handle:
                return
            attempt.claimed = error is None
            if attempt.phase is Phase.AHEAD:
                if error:
                    self.withdraw(attempt.slot)
            elif error:
                self.skip(attempt, UNCLAIMED, error)
            elif attempt.phase is Phase.ADMITTED:
                self._start(attempt)

        self._world.books.claim(attempt.run, claimed)

    def withdraw(self, slot: Slot) -> None:
        if attempt := slot.ahead:
            slot.ahead = None
            self._let_go(attempt)

    def _let_go(self, attempt: Attempt) -> None:
        """Undo an attempt's preparation."""
        if (handle := attempt.handle) is None:
            return
        prepared = attempt.run
        del self._handled[prepared.id]
        attempt.handle, attempt.claimed = None, False
        attempt.run = replace(prepared, address=None, unit=None, executor=None)
        # Its supervisor stays until the claim is gone: after a crash, it can say it never started.
        if attempt.written or attempt.won:
            self._world.books.save(attempt.run)
            self._world.books.claim(attempt.run, lambda _: handle.discard())
        else:
            attempt.run.id = self._world.new_id()  # the old one names a scope that may linger
            self._world.books.withdraw(prepared, handle.discard)

    # From the tick on

    def fire(self, attempt: Attempt) -> None:
        attempt.phase = Phase.WAITING
        attempt.slot.fires += (attempt,)
        self.open.add(attempt)
        world, run = self._world, attempt.run
        arbiter = world.arbiter_of(attempt.task, run.trigger) if run.trigger == "schedule" else None
        if arbiter and (delay := arbiter.delay(run.task, run.scheduled_for)):
            attempt.timer = world.agenda.add(
                world.now() + delay, lambda: self.gates.enter(attempt), relative=True
            )
        else:
            self._enter_when_due(attempt)

    def _enter_when_due(self, attempt: Attempt) -> None:
        """A fire with no tick waits out its jitter in a row, so that a restart keeps it."""
        run, now = attempt.run, self._world.now()
        left = min(run.due_at - now, attempt.slot.jitter)
        if left > 0 and run.trigger in ("after", "reboot"):
            self.hold(attempt, Phase.WAITING, "waiting out its jitter")
            attempt.timer = self._world.agenda.add(
                now + left, lambda: self.gates.enter(attempt), relative=True
            )
        else:
            self.gates.enter(attempt)

    def fire_together(self, attempts: Sequence[Attempt]) -> None:
        """Start all of a tick's jobs first, and only then write anything down."""
        started = self._just_started = list[Attempt]()
        try:
            for attempt in attempts:
                self.fire(attempt)
        finally:
            self._just_started = None
        for attempt in started:
            self._announce(attempt)

    def admit(self, attempt: Attempt) -> None:
        attempt.phase, attempt.run.detail = Phase.ADMITTED, None
        attempt.cancel_timers()
        if attempt.claimed:
            self._start(attempt)
            return
        if attempt.handle is None:
            self.prepare(attempt)
        if attempt.phase is Phase.ADMITTED:
            self._write(attempt)

    def hold(self, attempt: Attempt, phase: Phase, why: str) -> None:
        self._let_go(attempt)
        attempt.phase = phase
        if attempt.run.detail != why or not attempt.written:
            attempt.run.detail = why
            self._write(attempt)

    def _write(self, attempt: Attempt) -> None:
        attempt.written = True
        self._world.books.save(attempt.run)

    def _start(self, attempt: Attempt) -> None:
        now, run = self._world.now(), attempt.run
        if 0 < run.scheduled_for - now <= policy.WRONG_CLOCK and (
            run.attempt == 1 and run.trigger in ("schedule", "catch_up")
        ):
            self.hold(attempt, Phase.WAITING, "waiting: the clock was set back")
            self.gates.leave(attempt)
            agenda = self._world.agenda
            attempt.timer = agenda.add(run.scheduled_for, lambda: self.gates.enter(attempt))
            return
        assert attempt.handle
        attempt.handle.start(now)
        attempt.cancel_timers()
        attempt.phase, run.status, run.started_at = Phase.RUNNING, "running", now
        if self._just_started is None:
            self._announce(attempt)
        else:
            self._just_started.append(attempt)

    def _announce(self, attempt: Attempt) -> None:
        attempt.slot.skipping = False
        self._write(attempt)
        self._world.tell("started", attempt.task, attempt.run)

    def kill(self, attempt: Attempt, detail: str) -> None:
        attempt.last_try, attempt.called_off = True, detail
        if attempt.phase is Phase.RUNNING:
            assert attempt.handle
            attempt.handle.kill(detail)
        elif attempt.phase not in (Phase.OVER, Phase.BIDDING):  # a bid's verdict may be a win
            self.skip(attempt, CALLED_OFF, detail)

    def skip(self, attempt: Attempt, reason: str, detail: str | None = None) -> None:
        self._let_go(attempt)
        slot, run = attempt.slot, attempt.run
        slot.skipping = True
        if reason == PAUSED and not attempt.written:
            self.miss(slot, run, detail)
            self._close(attempt)
            return
        outcome = Outcome(status="skipped", skip_reason=reason, detail=detail)
        self._finish(attempt, outcome)
        if run.attempt > 1:  # a retry that never came: the fire has failed
            outcome = Outcome(status="failure", reason="unknown", detail=f"not retried: {reason}")
            run = replace(run, status="failure", reason=outcome.reason, detail=outcome.detail)
        self._settle(attempt, run, outcome)
        self._close(attempt)

    def concede(self, attempt: Attempt) -> None:
        if attempt.written or attempt.by_hand:
            self.skip(attempt, CALLED_OFF, "another scheduler took this fire")
            return
        attempt.run.ended_at = self._world.now()
        self._close(attempt)

    def miss(self, slot: Slot, run: Run, detail: str | None, reason: str = MISSED) -> None:
        """Account for `run.fires` fires that never reached a start."""
        world, standing = self._world, slot.standing
        if pause := world.pause_of(run.task):
            reason, detail = PAUSED, pause.reason or None
            if standing.paused_row:
                run.id, run.scheduled_for, earlier = standing.paused_row
                run.fires += earlier
            standing.paused_row = (run.id, run.scheduled_for, run.fires)
        outcome = Outcome(status="skipped", skip_reason=reason, detail=detail)
        attempt = Attempt(slot, slot.task, run)
        self._finish(attempt, outcome)
        self._settle(attempt, run, outcome)

    # The end

    def ended(self, run_id: int, outcome: Outcome, *, lingers: bool = False) -> None:
        if (attempt := self._handled.get(run_id)) is None:
            return
        run, slot = attempt.run, attempt.slot
        self._job_locks.forget(run_id)
        if not lingers:
            del self._handled[run_id]
        self._finish(attempt, outcome)
        wanted = (
            outcome.status == "failure"
            and outcome.retry
            and outcome.reason not in ("killed", "lost")
            and not (attempt.last_try or lingers)
            and (attempt.by_hand or not self._world.pause_of(run.task))
        )
        due = wanted and policy.next_retry(
            slot.task.retry, run.attempt, self._world.now(), self._next_due(attempt)
        )
        if due:
            run.retried = True
            self._world.tell("ended", attempt.task, run, outcome, slot.standing)
            self._retry(attempt, due)
            return
        attempt.lingering = outcome if lingers else None
        self._settle(attempt, run, outcome)
        if not lingers:
            self._close(attempt)

    def gone(self, run_id: int) -> None:
        if attempt := self._handled.pop(run_id, None):
            if attempt.lingering:
                self._release(attempt, attempt.run, attempt.lingering)
            self._close(attempt)

    def _finish(self, attempt: Attempt, outcome: Outcome) -> None:
        run = attempt.run
        attempt.phase, attempt.written = Phase.OVER, True
        run.status, run.reason, run.detail = outcome.status, outcome.reason, outcome.detail
        run.skip_reason, run.result = outcome.skip_reason, outcome.result
        run.exit_code, run.signal = outcome.exit_code, outcome.signal
        run.cpu_ms, run.memory_peak = outcome.cpu_ms, outcome.memory_peak
        run.started_at = outcome.started_at or run.started_at
        run.ended_at = outcome.ended_at or max(self._world.now(), run.started_at or 0)
        self._save_last(attempt)

    def _save_last(self, attempt: Attempt) -> None:
        handle = attempt.handle
        self._world.books.save(attempt.run, (lambda: handle.stored(None)) if handle else None)

    def _retry(self, failed: Attempt, due: Instant) -> None:
        slot, last = failed.slot, failed.run
        run = self._world.new_run(slot, last.scheduled_for, due, last.trigger)
        run.attempt, run.retry_of, run.holds = last.attempt + 1, failed.fire_id, last.holds
        attempt = Attempt(slot, failed.task, run, won=failed.won, env=failed.env)
        slot.fires = tuple(attempt if fire is failed else fire for fire in slot.fires)
        self.open.discard(failed)
        self.open.add(attempt)
        self._locks.take(run.holds, run)
        self.hold(attempt, Phase.WAITING, f"waiting to retry run {last.id}")
        self._await_retry(attempt)
        self.gates.leave(failed, keep_locks=True)

    def _await_retry(self, attempt: Attempt) -> None:
        if (next_due := self._next_due(attempt)) is not None:
            # A moment before the tick, so that the next fire finds the way clear.
            attempt.patience = self._world.agenda.add(
                next_due - 1,
                lambda: self.skip(attempt, CALLED_OFF, "the next fire came first"),
            )
            if next_due <= self._world.now():
                return
        self.gates.pass_at(attempt, attempt.run.due_at)

    def _settle(self, attempt: Attempt, run: Run, outcome: Outcome) -> None:
        """A fire has its last word."""
        world, standing = self._world, attempt.slot.standing
        if run.status == "success":
            standing.failures, standing.held_back, standing.last_success_at = 0, 0, run.ended_at
        elif run.status == "failure":
            standing.failures, standing.held_back = standing.failures + 1, 0
        world.stand(attempt.slot)
        if not attempt.lingering:
            self._release(attempt, run, outcome)
        world.tell("ended", attempt.task, run, outcome, standing)

    def _release(self, attempt: Attempt, run: Run, outcome: Outcome) -> None:
        if arbiter := self._world.arbiter_of(attempt.task, run.trigger):
            if attempt.won:
                arbiter.release(attempt.task, run, outcome)
            else:
                arbiter.passed(attempt.task, run)

    def _close(self, attempt: Attempt) -> None:
        slot = attempt.slot
        attempt.phase = Phase.OVER
        attempt.cancel_timers()
        slot.fires = tuple(fire for fire in slot.fires if fire is not attempt)
        self.open.discard(attempt)
        self.gates.leave(attempt)
        if slot.fires and slot.fires[0].phase is Phase.QUEUED:
            # By the agenda, or a long line of skips would be as deep a stack.
            next_up = slot.fires[0]
            next_up.cancel_timers()
            next_up.timer = self._world.agenda.add(
                self._world.now(), lambda: self.gates.its_turn(next_up), relative=True
            )
        self._settled(slot, attempt.run)

    def broke(self, run_id: int) -> None:
        if (attempt := self._handled.get(run_id)) is None:
            return
        if attempt.phase is Phase.AHEAD:
            self.withdraw(attempt.slot)
            return
        attempt.breaks += 1
        if attempt.breaks > MAX_BREAKS:
            detail = "its supervisor keeps dying before the start"
            self.ended(run_id, Outcome(status="failure", reason="spawn", detail=detail))
            return
        attempt.run.status, attempt.run.started_at = "pending", None
        if attempt.called_off:
            self.skip(attempt, CALLED_OFF, attempt.called_off)
        else:
            self._let_go(attempt)
            self.admit(attempt)

    # What a running job asks for

    def recorded(self, run_id: int, records: Sequence[Message]) -> None:
        if (attempt := self._handled.get(run_id)) and (handle := attempt.handle):
            last = records[-1]["seq"]
            self._world.books.record(attempt.run, records, lambda: handle.stored(last))
            if lines := [record for record in records if record["op"] == "log"]:
                self._world.tell("logged", attempt.task, attempt.run, lines)

    def asked(self, run_id: int, request: Message) -> None:
        attempt = self._handled.get(run_id)
        if attempt is None or (handle := attempt.handle) is None:
            return
        number = request["id"]
        if request["op"] == "lock":
            self._job_locks.lock(attempt, request)
        elif request["op"] == "unlock":
            self._job_locks.unlock(run_id, number)
        else:
            books = self._world.books
            books.recall(attempt.run.task, request["key"], lambda got: handle.answer(number, got))
