"""Taking each backfill from one fire to the next."""

from __future__ import annotations

from collections.abc import Callable

from ngnd.core import drops
from ngnd.core.backfill import Backfill
from ngnd.core.run import CANCELLED, UNCLAIMED, Run, RunRequest
from ngnd.core.timers import Timer
from ngnd.core.timing import Calendar
from ngnd.engine.lifecycle import Lifecycle
from ngnd.engine.side_runs import is_other_work
from ngnd.engine.state import Attempt, EngineContext, ScheduledTask
from ngnd.engine.ticker import Ticker

# A fire that could not be claimed, as in an outage of the coordinator, is tried again after this.
RETRY_UNCLAIMED_MS = 30_000


class Backfills:
    """Starts a backfill's next fire once the last one, and all that came after it, is over.

    Its place is kept in the task's state, which is stored together with each run that it starts.
    """

    def __init__(
        self,
        context: EngineContext,
        lifecycle: Lifecycle,
        ticker: Ticker,
        is_running: Callable[[], bool],
    ) -> None:
        self._context = context
        self._lifecycle = lifecycle
        self._ticker = ticker
        self._is_running = is_running
        self._timers: dict[str, Timer] = {}  # by task
        self._counted_by: dict[str, Calendar] = {}  # by task: the calendar that gave its `total`

    def begin(self, scheduled: ScheduledTask, backfill: Backfill) -> None:
        backfill.after_run = self._context.last_id
        scheduled.task_state.backfill = backfill
        self._counted_by.pop(scheduled.task.key, None)
        self._advance(scheduled)

    def resume(self, scheduled: ScheduledTask) -> None:
        """Go on with the backfill that an earlier scheduler left, if there is one."""
        if running_backfill(scheduled):
            self._advance_later(scheduled, 0)

    def cancel(self, scheduled: ScheduledTask) -> list[Attempt]:
        """Start no more of its fires. Returns those that are open, for the caller to deal with."""
        if (backfill := running_backfill(scheduled)) is None:
            return []
        backfill.phase = "cancelled"
        self._context.save_task_state(scheduled)
        return self._open_attempts(scheduled.task.key)

    def on_fire_end(self, owner: ScheduledTask, run: Run) -> None:
        """A fire of `owner`'s backfill is over, or a fire that came after one."""
        backfill = running_backfill(owner)
        if backfill is None or backfill.current is None:
            return
        if run.fire_id <= backfill.after_run:  # an earlier backfill's: waited for, but not counted
            self._advance_later(owner, 0)
            return
        never_started = run.attempt == 1 and run.skip_reason in (UNCLAIMED, CANCELLED)
        if never_started and run.trigger == "backfill":
            backfill.current = None
            self._advance_later(owner, RETRY_UNCLAIMED_MS)
        else:
            retry_skipped = run.attempt > 1 and run.status == "skipped"
            failed = run.status == "failure" or retry_skipped or drops.is_dropped(run)
            backfill.current_failed |= failed
            self._advance_later(owner, 0)
        self._context.save_task_state(owner)

    def _advance_later(self, scheduled: ScheduledTask, delay_ms: int) -> None:
        """Through a timer, so that the fires that were waiting for this one go first."""
        key = scheduled.task.key
        if timer := self._timers.get(key):
            timer.cancel()
        self._timers[key] = self._context.call_later(delay_ms, lambda: self._advance(scheduled))

    def _advance(self, scheduled: ScheduledTask) -> None:
        task, backfill = scheduled.task, running_backfill(scheduled)
        if timer := self._timers.pop(task.key, None):
            timer.cancel()
        if backfill is None or not self._is_running():
            return
        if backfill.current is not None:
            if self._open_attempts(task.key):
                return
            backfill.done += 1
            backfill.failed += backfill.current_failed
            backfill.cursor, backfill.current = backfill.current, None
        self._context.save_task_state(scheduled)
        calendar = task.calendar
        if calendar is None or not scheduled.defined:
            backfill.phase = "cancelled"
            return
        # Only after an edit of the schedule, since a count can take time for each day of the span.
        if self._counted_by.get(task.key) is not calendar:
            self._counted_by[task.key] = calendar
            backfill.total = backfill.done + calendar.count(backfill.cursor, backfill.until)
        if backfill.total == backfill.done:
            backfill.phase = "finished"
            return
        backfill.current, backfill.current_failed = calendar.first_after(backfill.cursor), False
        now = self._context.now()
        request = RunRequest(
            "backfill",
            requester_uid=backfill.requester_uid,
            for_time=backfill.current,
            params=backfill.params,
            is_side_run=is_other_work(scheduled, backfill.current, backfill.params, now),
            alone=backfill.alone,
            backfill_of=task.key,
        )
        self._ticker.fire_now(scheduled, request)

    def _open_attempts(self, key: str) -> list[Attempt]:
        attempts = self._lifecycle.open_attempts
        found = [attempt for attempt in attempts if attempt.run.request.backfill_of == key]
        return sorted(found, key=lambda attempt: attempt.run.id)


def running_backfill(scheduled: ScheduledTask) -> Backfill | None:
    backfill = scheduled.task_state.backfill
    return backfill if backfill and backfill.phase == "running" else None
