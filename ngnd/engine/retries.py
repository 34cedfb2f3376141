"""Whether a failed run is tried again, and by when that must be done."""

from __future__ import annotations

from ngnd.core import policy
from ngnd.core.run import Outcome
from ngnd.core.timing import Instant
from ngnd.engine.state import Attempt, EngineContext


def retry_time(context: EngineContext, attempt: Attempt, outcome: Outcome) -> Instant | None:
    """When the next attempt is due, or None if this outcome is the fire's."""
    if outcome.status != "failure" or outcome.reason in ("killed", "lost"):
        return None
    if not (outcome.retry and attempt.may_retry):
        return None
    if context.pause_of(attempt.run.task) and not attempt.is_manual:
        return None
    retry = attempt.scheduled.task.retry
    return policy.next_retry(retry, attempt.run.attempt, context.now(), next_tick_after(attempt))


def next_tick_after(attempt: Attempt) -> Instant | None:
    """The task's next tick, by which this fire's retries must be done. None if there is none."""
    scheduled, run = attempt.scheduled, attempt.run
    calendar = scheduled.task.calendar
    if run.trigger == "once" or calendar is None or not scheduled.task_state.timing:
        return None
    after = run.scheduled_for
    if run.trigger == "catch_up" or attempt.is_manual:
        after = max(run.due_at, scheduled.task_state.cursor)
    fire = calendar.first_after(after)
    return None if fire is None else fire + scheduled.jitter
