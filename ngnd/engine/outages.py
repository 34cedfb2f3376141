"""Fires that wait for a coordinator that cannot be reached."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ngnd.core import policy
from ngnd.core.run import CLOCK_CAUSES, UNCLAIMED
from ngnd.core.timing import Instant
from ngnd.engine.lifecycle import Lifecycle
from ngnd.engine.state import Attempt, EngineContext, RunState, ScheduledTask

AWAITING_COORDINATOR = "waiting: the coordinator cannot be reached"

_SUPERSEDED = "the coordinator could not be reached before a later fire"


class OutageWaits:
    """Treats an outage as a scheduler's own downtime: `grace` and `catch_up` decide what runs."""

    def __init__(
        self,
        context: EngineContext,
        lifecycle: Lifecycle,
        skip: Callable[[Attempt, str, str | None], None],
        claim_again: Callable[[Attempt], None],
    ) -> None:
        self._context = context
        self._lifecycle = lifecycle
        self._skip = skip
        self._claim_again = claim_again

    def wait_or_skip(self, attempt: Attempt, detail: str | None) -> None:
        give_up_at = outage_deadline(attempt)
        if give_up_at is not None and give_up_at <= self._context.now():
            self._skip(attempt, UNCLAIMED, detail)
            return
        attempt.awaits_coordinator = True
        self._lifecycle.hold(attempt, RunState.WAITING, AWAITING_COORDINATOR)
        if give_up_at is not None:
            timers = self._context.timers
            attempt.timer = timers.add(give_up_at, lambda: self._skip(attempt, UNCLAIMED, detail))

    def apply_catch_up(self, attempt: Attempt) -> None:
        """Skip or keep the fires that are still waiting when this one comes due, by `catch_up`.

        Call it before the new fire is opened.
        """
        scheduled = attempt.scheduled
        if not _is_tick(attempt):
            return
        ticks = [fire for fire in scheduled.fires if _is_tick(fire) and not fire.won]
        if attempt.task.catch_up != "all":
            for earlier in ticks:
                if earlier.awaits_coordinator:
                    self._skip(earlier, UNCLAIMED, _SUPERSEDED)
        elif any(fire.awaits_coordinator or fire.state is RunState.COORDINATING for fire in ticks):
            for fire in (*ticks, attempt):
                _mark_late(fire)
            self._drop_excess(scheduled)

    def _drop_excess(self, scheduled: ScheduledTask) -> None:
        oldest = scheduled.fires[0]
        if len(scheduled.fires) >= policy.MAX_CATCH_UP_FIRES and oldest.awaits_coordinator:
            self._skip(oldest, UNCLAIMED, _SUPERSEDED)

    def coordinator_is_back(self) -> None:
        waiting = [each for each in self._lifecycle.oldest_first() if each.awaits_coordinator]
        for attempt in waiting:
            attempt.awaits_coordinator = False
            if attempt.timer:
                attempt.timer.cancel()
            is_on_time = policy.within_grace(attempt.task, attempt.run.due_at, self._context.now())
            if _is_tick(attempt) and attempt.task.catch_up != "none" and not is_on_time:
                _mark_late(attempt)
            if not attempt.is_over:
                self._claim_again(attempt)


def outage_deadline(attempt: Attempt) -> Instant | None:
    """Until when a run waits for the coordinator. None if it runs however late it is."""
    run, task = attempt.run, attempt.task
    if run.attempt > 1:
        return run.due_at + task.grace
    if attempt.is_manual and not run.request.backfill_of:  # somebody is waiting for the answer
        return run.due_at
    limit = policy.missed_after(task) if _is_tick(attempt) else None
    return None if limit is None else run.due_at + limit


def _is_tick(attempt: Attempt) -> bool:
    is_first_attempt = attempt.run.attempt == 1 and attempt.task.calendar is not None
    return is_first_attempt and attempt.run.trigger in CLOCK_CAUSES


def _mark_late(attempt: Attempt) -> None:
    attempt.run.request = replace(attempt.run.request, cause="catch_up")
