"""The one place in which a run changes state. ngn-architecture(7) has the diagram."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ngnd.core.launch import Launch, RunEvents, RunHandle
from ngnd.core.run import PAUSED, Outcome, Run
from ngnd.core.timing import Instant
from ngnd.engine.dead_jobs import DeadJobTracker
from ngnd.engine.faults import FaultTracker
from ngnd.engine.state import Attempt, EngineContext, RunState, ScheduledTask

TRANSITIONS: dict[RunState, tuple[RunState, ...]] = {
    RunState.PLANNED: (
        RunState.WAITING,  # its tick has come
        RunState.FINISHED,  # it stands for fires that were missed
        RunState.CLOSED,  # withdrawn by an edit, a pause or a removal
    ),
    RunState.RECOVERED: (
        RunState.WAITING,  # the engine has started
        RunState.RUNNING,  # it was claimed, so its job may be running
        RunState.FINISHED,  # skipped
        RunState.CLOSED,  # its tick is still to come, and will make a new run
    ),
    RunState.WAITING: (
        RunState.WAITING,  # for something else now
        RunState.QUEUED,
        RunState.COORDINATING,
        RunState.ADMITTED,
        RunState.FINISHED,  # skipped
        RunState.CLOSED,  # paused, and counted in a row that paused fires share
    ),
    RunState.QUEUED: (
        RunState.WAITING,  # the earlier fires are over
        RunState.FINISHED,  # skipped
    ),
    RunState.COORDINATING: (
        RunState.WAITING,  # it is busy on another host
        RunState.ADMITTED,
        RunState.FINISHED,  # skipped
        RunState.CLOSED,  # another host has the fire, and writes its row
    ),
    RunState.ADMITTED: (
        RunState.RUNNING,
        RunState.WAITING,  # the clock was set back, or its supervisor died
        RunState.FINISHED,  # skipped, or its supervisor died too often
    ),
    RunState.RUNNING: (
        RunState.FINISHED,
        RunState.WAITING,  # its supervisor died before the job started
        RunState.RECOVERED,  # it was adopted, and its job had never started
    ),
    RunState.FINISHED: (RunState.CLOSED,),
    RunState.CLOSED: (),
}


class IllegalTransitionError(RuntimeError):
    """A change of state that is not in `TRANSITIONS`. It always means a bug in the engine."""


class Lifecycle:
    """Changes the state of runs, stores each change, and tells the listeners.

    It decides nothing and starts no further step: that is the work of `Runner` and `Recovery`.
    """

    def __init__(self, context: EngineContext) -> None:
        self._context = context
        self.faults = FaultTracker(context)
        self.dead_jobs = DeadJobTracker(context, self.faults)
        self.open_attempts: set[Attempt] = set()  # past their tick, and not closed
        self.at_executor: dict[int, Attempt] = {}  # by run id
        # Told of each fire that `record_missed` ends, since no such fire is ever opened or closed.
        self.on_missed: Callable[[ScheduledTask, Run], None] = lambda scheduled, run: None

    def oldest_first(self) -> list[Attempt]:
        """The open attempts, in the order in which their runs were made."""
        return sorted(self.open_attempts, key=lambda attempt: attempt.run.id)

    def move(self, attempt: Attempt, state: RunState) -> None:
        """Change the state and nothing else."""
        if state not in TRANSITIONS[attempt.state]:
            run = attempt.run
            raise IllegalTransitionError(
                f"run {run.id} of {run.task} cannot go from {attempt.state.name} to {state.name}"
            )
        attempt.state = state

    def save(self, attempt: Attempt) -> None:
        attempt.has_row = True
        self._context.store.save(attempt.run)

    # Preparation, which can happen before the tick or after admission

    def prepare(self, attempt: Attempt, launch: Launch, events: RunEvents) -> None:
        self.at_executor[attempt.run.id] = attempt
        attempt.handle = self._context.executor.prepare(launch, events)
        self.record_placement(attempt)

    def record_placement(self, attempt: Attempt) -> None:
        assert attempt.handle
        run = attempt.run
        run.executor, run.unit, run.address = attempt.handle.placement

    def unprepare(self, attempt: Attempt) -> None:
        """Give up the run's supervisor and its claim, if it has them."""
        if (handle := attempt.handle) is None:
            return
        store, prepared = self._context.store, attempt.run
        del self.at_executor[prepared.id]
        attempt.handle, attempt.claimed = None, False
        attempt.run = replace(prepared, address=None, unit=None, executor=None)
        # The supervisor stays until the claim is gone. If we crash in between, it can then tell
        # the next scheduler that the job never started.
        if attempt.has_row or attempt.won:
            store.save(attempt.run)
            store.claim(attempt.run, lambda _: handle.discard(), needed_by=prepared.due_at)
        else:
            attempt.run.id = self._context.new_id()  # the old id names a scope that may linger
            store.withdraw(prepared, handle.discard)

    # From the tick to the start

    def open(self, attempt: Attempt) -> None:
        self.move(attempt, RunState.WAITING)
        self._add(attempt)

    def _add(self, attempt: Attempt) -> None:
        attempt.scheduled.fires += (attempt,)
        self.open_attempts.add(attempt)

    def hold(self, attempt: Attempt, state: RunState, detail: str) -> None:
        """Make a run wait, with a pending row that says why."""
        self.move(attempt, state)
        self.unprepare(attempt)
        if attempt.run.detail != detail or not attempt.has_row:
            attempt.run.detail = detail
            self.save(attempt)

    def admit(self, attempt: Attempt) -> None:
        self.move(attempt, RunState.ADMITTED)
        attempt.run.detail = None
        attempt.cancel_timers()

    def start(self, attempt: Attempt, now: Instant) -> None:
        """Start the job. This is on the tick's path, so the rest is left to `announce_start`."""
        assert attempt.handle
        self.move(attempt, RunState.RUNNING)
        attempt.handle.start(now)
        attempt.run.status, attempt.run.started_at = "running", now

    def announce_start(self, attempt: Attempt) -> None:
        attempt.scheduled.last_fire_skipped = False
        self.save(attempt)
        self._context.publish(lambda listener: listener.started(attempt.task, attempt.run))

    def undo_start(self, attempt: Attempt, state: RunState) -> None:
        """Make a run pending again, as its supervisor ended without starting the job."""
        self.move(attempt, state)
        attempt.run.status, attempt.run.started_at = "pending", None

    def announce_overrun(self, attempt: Attempt) -> None:
        if not attempt.overran:
            attempt.overran = True
            self._context.publish(lambda listener: listener.overran(attempt.task, attempt.run))

    # The end

    def finish(self, attempt: Attempt, outcome: Outcome) -> None:
        """Give a run its outcome, and store it."""
        self.move(attempt, RunState.FINISHED)
        run = attempt.run
        run.status, run.reason, run.detail = outcome.status, outcome.reason, outcome.detail
        run.skip_reason, run.result = outcome.skip_reason, outcome.result
        run.exit_code, run.signal = outcome.exit_code, outcome.signal
        run.cpu_ms, run.memory_peak = outcome.cpu_ms, outcome.memory_peak
        run.started_at = outcome.started_at or run.started_at
        run.ended_at = outcome.ended_at or max(self._context.now(), run.started_at or 0)
        self.save_outcome(attempt)

    def save_outcome(self, attempt: Attempt) -> None:
        """Store the final row, and then tell the supervisor that it need keep nothing more."""
        attempt.has_row = True
        if handle := attempt.handle:
            self._context.store.save(attempt.run, lambda: handle.stored(None), delayed=handle.kept)
        else:
            self._context.store.save(attempt.run)

    def skip(self, attempt: Attempt, reason: str, detail: str | None) -> None:
        """Finish a run that has not started, and with it its fire."""
        self.unprepare(attempt)
        scheduled, run = attempt.scheduled, attempt.run
        scheduled.last_fire_skipped = True
        if reason == PAUSED and not attempt.has_row:
            self._write_missed(scheduled, run, reason, detail)
            return
        outcome = Outcome(status="skipped", skip_reason=reason, detail=detail)
        self.finish(attempt, outcome)
        self.end_fire(attempt, run, outcome)

    def record_missed(
        self,
        scheduled: ScheduledTask,
        run: Run,
        reason: str,
        detail: str | None,
        latest_fire: Instant | None = None,
    ) -> None:
        """Write one skipped row for `run.fires` fires. All the fires of a pause share a row."""
        self._write_missed(scheduled, run, reason, detail, latest_fire)
        self.on_missed(scheduled, run)

    def _write_missed(
        self,
        scheduled: ScheduledTask,
        run: Run,
        reason: str,
        detail: str | None,
        latest_fire: Instant | None = None,
    ) -> None:
        task_state = scheduled.task_state
        if (pause := self._context.pause_of(run.task)) and not run.request.is_side_run:
            reason, detail = PAUSED, pause.reason or None
            if task_state.paused_row:
                run.id, run.scheduled_for, earlier_fires = task_state.paused_row
                run.fires += earlier_fires
            task_state.paused_row = (run.id, run.scheduled_for, run.fires)
        outcome = Outcome(status="skipped", skip_reason=reason, detail=detail)
        attempt = Attempt(scheduled, scheduled.task, run, latest_fire=latest_fire)
        self.finish(attempt, outcome)
        self.end_fire(attempt, run, outcome)

    def open_retry(self, failed: Attempt, outcome: Outcome, due: Instant) -> Attempt:
        """Close a finished run, and put its retry in its place. The retry inherits its locks."""
        scheduled, previous = failed.scheduled, failed.run
        previous.retried = True
        self.announce_end(failed, previous, outcome)
        self.move(failed, RunState.CLOSED)
        run = self._context.new_run(scheduled, previous.scheduled_for, due, previous.request)
        run.attempt, run.retry_of = previous.attempt + 1, failed.fire_id
        run.held_locks = previous.held_locks
        run.resume = outcome.resume or previous.resume  # it has none if it could not start
        retry = Attempt(scheduled, failed.task, run, won=failed.won)
        scheduled.fires = tuple(retry if fire is failed else fire for fire in scheduled.fires)
        self.open_attempts.discard(failed)
        self.open_attempts.add(retry)
        self.hold(retry, RunState.WAITING, f"waiting to retry run {previous.id}")
        return retry

    def end_fire(self, attempt: Attempt, run: Run, outcome: Outcome) -> None:
        """No retry follows: count the outcome in the task's state, and announce it."""
        if run.status == "skipped" and run.attempt > 1:  # so the last attempt's failure stands
            detail = f"not retried: {run.skip_reason}"
            outcome = Outcome(status="failure", reason="unknown", detail=detail)
            run = replace(run, status="failure", reason=outcome.reason, detail=detail)
        if not run.request.is_side_run:
            self._count_outcome(attempt, run)
            if run.status == "success":
                self.faults.work_checked(attempt.scheduled, run, outcome.undone)
        if attempt.lingering_outcome is None:
            self.report_to_coordinator(attempt, run, outcome)
        self.announce_end(attempt, run, outcome)

    def _count_outcome(self, attempt: Attempt, run: Run) -> None:
        task_state = attempt.scheduled.task_state
        if attempt.task.timing.calendar is None:
            task_state.latest_for_time = run.for_time
        if run.status == "success":
            task_state.failures = task_state.breaker_skips = 0
            task_state.last_success_at = run.ended_at
        elif run.status == "failure":
            task_state.failures += 1
            task_state.breaker_skips = 0
        self.faults.fire_ended(attempt.scheduled, run, attempt.latest_fire or run.scheduled_for)
        self._context.save_task_state(attempt.scheduled)

    def announce_end(self, attempt: Attempt, run: Run, outcome: Outcome) -> None:
        task, task_state = attempt.task, attempt.scheduled.task_state
        self._context.publish(lambda listener: listener.ended(task, run, outcome, task_state))

    def report_to_coordinator(self, attempt: Attempt, run: Run, outcome: Outcome) -> None:
        if coordinator := self._context.coordinator_of(attempt.task, run.trigger):
            if attempt.won:
                coordinator.release(attempt.task, run, outcome)
            else:
                coordinator.report_skipped(attempt.task, run)

    def close(self, attempt: Attempt) -> None:
        self.move(attempt, RunState.CLOSED)
        attempt.cancel_timers()
        scheduled = attempt.scheduled
        scheduled.fires = tuple(fire for fire in scheduled.fires if fire is not attempt)
        self.open_attempts.discard(attempt)
        self.faults.fire_closed(scheduled)

    # Runs of an earlier scheduler

    def recover(self, scheduled: ScheduledTask, run: Run) -> Attempt:
        """Take in a run from the ledger. One that is over only has to reach the history."""
        state = RunState.CLOSED if run.over else RunState.RECOVERED
        attempt = Attempt(scheduled, scheduled.task, run, state, has_row=True)
        if not run.over:
            attempt.won = bool(run.address) or run.attempt > 1
            self._add(attempt)
        return attempt

    def adopt(self, attempt: Attempt, handle: RunHandle) -> None:
        """A claimed run counts as running until its supervisor or its spool says otherwise."""
        self.at_executor[attempt.run.id] = attempt
        attempt.handle = handle
        if not attempt.is_over:
            self.move(attempt, RunState.RUNNING)

    def confirm_start(self, attempt: Attempt, started_at: Instant) -> None:
        """An adopted job had started, but the last scheduler did not live to store that."""
        run = attempt.run
        run.status, run.started_at, run.detail = "running", started_at, None
        self.announce_start(attempt)
