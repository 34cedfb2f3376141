"""An attempt's life: prepared, claimed, started, ended, and perhaps tried again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ngnd.core import policy
from ngnd.core.launch import Launch
from ngnd.core.run import CANCELLED, MISSED, PAUSED, UNCLAIMED, Outcome, Run
from ngnd.core.timing import Instant
from ngnd.engine.admission import Admission
from ngnd.engine.locks import JobLocks, Locks
from ngnd.engine.state import Attempt, EngineContext, Phase, ScheduledTask

if TYPE_CHECKING:
    from ngnd.core.messages import Message

MAX_BREAKS = 3


class Runner:
    def __init__(
        self, context: EngineContext, settled: Callable[[ScheduledTask, Run], None]
    ) -> None:
        self._context = context
        self._settled = settled  # told of each fire's end
        self._locks = Locks(context)
        self._job_locks = JobLocks(context, self._locks)
        self.admission = Admission(context, self._locks, self)
        self._handled: dict[int, Attempt] = {}  # by run id: those that an executor has
        self.open: set[Attempt] = set()  # those past their tick
        self._just_started: list[Attempt] | None = None

    # Before the tick

    def prepare(self, attempt: Attempt) -> None:
        task, run = attempt.task, attempt.run
        next_at = self._next_due(attempt)
        retry_until = policy.retry_until(task.retry, run.attempt, next_at)
        launch = Launch(task, run, next_at, retry_until)
        self._handled[run.id] = attempt
        attempt.handle = self._context.executor.prepare(launch, self)
        run.executor, run.unit, run.address = attempt.handle.placement
        if getattr(attempt.handle, "instant", False):
            self.ready(run.id)

    def _next_due(self, attempt: Attempt) -> Instant | None:
        scheduled, run = attempt.scheduled, attempt.run
        calendar = scheduled.task.timing.calendar
        if run.trigger == "once" or calendar is None or not scheduled.task_state.timing:
            return None
        if run.trigger == "catch_up" or attempt.is_manual:
            return (
                calendar.first_after(max(run.due_at, scheduled.task_state.cursor))
                + scheduled.jitter
            )
        return calendar.first_after(run.scheduled_for) + scheduled.jitter

    def ready(self, run_id: int) -> None:
        if (attempt := self._handled.get(run_id)) is None:
            return
        handle, run = attempt.handle, attempt.run
        assert handle
        run.executor, run.unit, run.address = handle.placement

        def claimed(error: str | None) -> None:
            if attempt.handle is not handle:
                return
            attempt.claimed = error is None
            if attempt.phase is Phase.AHEAD:
                if error:
                    self.withdraw(attempt.scheduled)
            elif error:
                self.skip(attempt, UNCLAIMED, error)
            elif attempt.phase is Phase.ADMITTED:
                self._start(attempt)

        self._context.store.claim(attempt.run, claimed, needed_by=attempt.run.due_at)

    def withdraw(self, scheduled: ScheduledTask) -> None:
        if attempt := scheduled.ahead:
            scheduled.ahead = None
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
            self._context.store.save(attempt.run)
            self._context.store.claim(
                attempt.run, lambda _: handle.discard(), needed_by=attempt.run.due_at
            )
        else:
            attempt.run.id = self._context.new_id()  # the old one names a scope that may linger
            self._context.store.withdraw(prepared, handle.discard)

    # From the tick on

    def fire(self, attempt: Attempt) -> None:
        attempt.phase = Phase.WAITING
        attempt.scheduled.fires += (attempt,)
        self.open.add(attempt)
        context, run = self._context, attempt.run
        coordinator = (
            context.coordinator_of(attempt.task, run.trigger) if run.trigger == "schedule" else None
        )
        if coordinator and (delay := coordinator.delay(run.task, run.scheduled_for)):
            attempt.timer = context.timers.add(
                context.now() + delay, lambda: self.admission.enter(attempt), relative=True
            )
        else:
            self._enter_when_due(attempt)

    def _enter_when_due(self, attempt: Attempt) -> None:
        """A fire with no tick waits out its jitter in a row, so that a restart keeps it."""
        run, now = attempt.run, self._context.now()
        left = min(run.due_at - now, attempt.scheduled.jitter)
        if left > 0 and run.trigger in ("after", "reboot"):
            self.hold(attempt, Phase.WAITING, "waiting out its jitter")
            attempt.timer = self._context.timers.add(
                now + left, lambda: self.admission.enter(attempt), relative=True
            )
        else:
            self.admission.enter(attempt)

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
        self._context.store.save(attempt.run)

    def _start(self, attempt: Attempt) -> None:
        now, run = self._context.now(), attempt.run
        if 0 < run.scheduled_for - now <= policy.CLOCK_CORRECTION_MS and (
            run.attempt == 1 and run.trigger in ("schedule", "catch_up")
        ):
            self.hold(attempt, Phase.WAITING, "waiting: the clock was set back")
            self.admission.leave(attempt)
            timers = self._context.timers
            attempt.timer = timers.add(run.scheduled_for, lambda: self.admission.enter(attempt))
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
        attempt.scheduled.skipping = False
        self._write(attempt)
        self._context.publish(lambda listener: listener.started(attempt.task, attempt.run))

    def mark_overrun(self, attempt: Attempt) -> None:
        if not attempt.overran:
            attempt.overran = True
            self._context.publish(lambda listener: listener.overran(attempt.task, attempt.run))

    def kill(self, attempt: Attempt, detail: str) -> None:
        attempt.last_try, attempt.called_off = True, detail
        if attempt.phase is Phase.RUNNING:
            assert attempt.handle
            attempt.handle.kill(detail)
        elif attempt.phase not in (Phase.OVER, Phase.BIDDING):  # a bid's verdict may be a win
            self.skip(attempt, CANCELLED, detail)

    def skip(self, attempt: Attempt, reason: str, detail: str | None = None) -> None:
        self._let_go(attempt)
        scheduled, run = attempt.scheduled, attempt.run
        scheduled.skipping = True
        if reason == PAUSED and not attempt.written:
            self.miss(scheduled, run, detail)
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
        if attempt.written or attempt.is_manual:
            self.skip(attempt, CANCELLED, "another scheduler took this fire")
            return
        attempt.run.ended_at = self._context.now()
        self._close(attempt)

    def miss(
        self, scheduled: ScheduledTask, run: Run, detail: str | None, reason: str = MISSED
    ) -> None:
        """Account for `run.fires` fires that never reached a start."""
        context, task_state = self._context, scheduled.task_state
        if pause := context.pause_of(run.task):
            reason, detail = PAUSED, pause.reason or None
            if task_state.paused_row:
                run.id, run.scheduled_for, earlier = task_state.paused_row
                run.fires += earlier
            task_state.paused_row = (run.id, run.scheduled_for, run.fires)
        outcome = Outcome(status="skipped", skip_reason=reason, detail=detail)
        attempt = Attempt(scheduled, scheduled.task, run)
        self._finish(attempt, outcome)
        self._settle(attempt, run, outcome)

    # The end

    def ended(self, run_id: int, outcome: Outcome, *, lingers: bool = False) -> None:
        if (attempt := self._handled.get(run_id)) is None:
            return
        run, scheduled = attempt.run, attempt.scheduled
        self._job_locks.forget(run_id)
        if not lingers:
            del self._handled[run_id]
        self._finish(attempt, outcome)
        wanted = (
            outcome.status == "failure"
            and outcome.retry
            and outcome.reason not in ("killed", "lost")
            and not (attempt.last_try or lingers)
            and (attempt.is_manual or not self._context.pause_of(run.task))
        )
        due = wanted and policy.next_retry(
            scheduled.task.retry, run.attempt, self._context.now(), self._next_due(attempt)
        )
        if due:
            run.retried = True
            self._context.publish(
                lambda listener: listener.ended(attempt.task, run, outcome, scheduled.task_state)
            )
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
        run.ended_at = outcome.ended_at or max(self._context.now(), run.started_at or 0)
        self._save_last(attempt)

    def _save_last(self, attempt: Attempt) -> None:
        handle = attempt.handle
        self._context.store.save(attempt.run, (lambda: handle.stored(None)) if handle else None)

    def _retry(self, failed: Attempt, due: Instant) -> None:
        scheduled, last = failed.scheduled, failed.run
        run = self._context.new_run(scheduled, last.scheduled_for, due, last.trigger)
        run.request = last.request
        run.attempt, run.retry_of, run.holds = last.attempt + 1, failed.fire_id, last.holds
        attempt = Attempt(scheduled, failed.task, run, won=failed.won)
        scheduled.fires = tuple(attempt if fire is failed else fire for fire in scheduled.fires)
        self.open.discard(failed)
        self.open.add(attempt)
        self._locks.take(run.holds, run)
        self.hold(attempt, Phase.WAITING, f"waiting to retry run {last.id}")
        self._await_retry(attempt)
        self.admission.leave(failed, keep_locks=True)

    def _await_retry(self, attempt: Attempt) -> None:
        if (next_due := self._next_due(attempt)) is not None:
            # A moment before the tick, so that the next fire finds the way clear.
            attempt.patience = self._context.timers.add(
                next_due - 1,
                lambda: self.skip(attempt, CANCELLED, "the next fire came first"),
            )
            if next_due <= self._context.now():
                return
        self.admission.pass_at(attempt, attempt.run.due_at)

    def _settle(self, attempt: Attempt, run: Run, outcome: Outcome) -> None:
        """A fire has its last word."""
        context, task_state = self._context, attempt.scheduled.task_state
        if run.status == "success":
            task_state.failures, task_state.held_back, task_state.last_success_at = (
                0,
                0,
                run.ended_at,
            )
        elif run.status == "failure":
            task_state.failures, task_state.held_back = task_state.failures + 1, 0
        context.save_task_state(attempt.scheduled)
        if not attempt.lingering:
            self._release(attempt, run, outcome)
        context.publish(lambda listener: listener.ended(attempt.task, run, outcome, task_state))

    def _release(self, attempt: Attempt, run: Run, outcome: Outcome) -> None:
        if coordinator := self._context.coordinator_of(attempt.task, run.trigger):
            if attempt.won:
                coordinator.release(attempt.task, run, outcome)
            else:
                coordinator.passed(attempt.task, run)

    def _close(self, attempt: Attempt) -> None:
        scheduled = attempt.scheduled
        attempt.phase = Phase.OVER
        attempt.cancel_timers()
        scheduled.fires = tuple(fire for fire in scheduled.fires if fire is not attempt)
        self.open.discard(attempt)
        self.admission.leave(attempt)
        if scheduled.fires and scheduled.fires[0].phase is Phase.QUEUED:
            # By the agenda, or a long line of skips would be as deep a stack.
            next_up = scheduled.fires[0]
            next_up.cancel_timers()
            next_up.timer = self._context.timers.add(
                self._context.now(), lambda: self.admission.its_turn(next_up), relative=True
            )
        self._settled(scheduled, attempt.run)

    def prepare_failed(self, run_id: int) -> None:
        if (attempt := self._handled.get(run_id)) is None:
            return
        if attempt.phase is Phase.AHEAD:
            self.withdraw(attempt.scheduled)
            return
        attempt.breaks += 1
        if attempt.breaks > MAX_BREAKS:
            detail = "its supervisor keeps dying before the start"
            self.ended(run_id, Outcome(status="failure", reason="spawn", detail=detail))
            return
        attempt.run.status, attempt.run.started_at = "pending", None
        if attempt.called_off:
            self.skip(attempt, CANCELLED, attempt.called_off)
        else:
            self._let_go(attempt)
            self.admit(attempt)

    # What a running job asks for

    def recorded(self, run_id: int, records: Sequence[Message]) -> None:
        if (attempt := self._handled.get(run_id)) and (handle := attempt.handle):
            last = records[-1]["seq"]
            self._context.store.record(attempt.run, records, lambda: handle.stored(last))
            if lines := [record for record in records if record["op"] == "log"]:
                self._context.publish(
                    lambda listener: listener.logged(attempt.task, attempt.run, lines)
                )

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
            store = self._context.store
            store.read_key(attempt.run.task, request["key"], lambda got: handle.answer(number, got))
