"""Telling a run that does a task's present work from a side run, which changes no state."""

from __future__ import annotations

from collections.abc import Mapping

from ngnd.core.params import default_values
from ngnd.core.timing import Instant
from ngnd.engine.state import ScheduledTask


def is_other_work(
    scheduled: ScheduledTask, for_time: Instant | None, params: Mapping[str, str], now: Instant
) -> bool:
    """Whether a run that is asked for with this time and these values is a side run."""
    # A required parameter has no default to differ from. If any value made a side run, no failure
    # of its task would ever show.
    defaults = default_values(scheduled.task.params)
    if any(value != defaults.get(name, value) for name, value in params.items()):
        return True
    return for_time is not None and not _latest_fire(scheduled, now) <= for_time <= now


def _latest_fire(scheduled: ScheduledTask, now: Instant) -> Instant:
    if calendar := scheduled.task.calendar:
        return calendar.last_until(now - scheduled.jitter) or now
    task_state = scheduled.task_state
    return task_state.latest_for_time or task_state.cursor
