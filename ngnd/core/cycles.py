"""Telling which successes of a follower's upstream tasks belong to the same cycle.

Rounds alone cannot tell. With one task at 02:00 and another at 02:30, a round that began with the
second would pair it with the next day's first, and so would every round after it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from ngnd.core.chains import UpstreamOutcome
from ngnd.core.timing import Calendar, Instant
from ngnd.core.units import DAY_MS

# Calendars have the same period if they have as many fires in this time, give or take one.
_SAMPLE_MS = 208 * 7 * DAY_MS
_SAMPLE_STEP_MS = 28 * DAY_MS  # samples start at multiples of this, so that counts can be cached
_MIN_SAMPLE_FIRES = 3
_CLEAR_GAP_PERCENT = 75  # of the period; after a longer gap between fires, a cycle begins

CalendarLookup = Callable[[str], Calendar | None]


class OutdatedSuccess(NamedTuple):
    """A success that must not be paired with the others, as one of them is for a later cycle."""

    outcome: UpstreamOutcome
    is_late: bool  # the later cycle had begun by the time it ended


def group_by_period(
    successes: Sequence[UpstreamOutcome], calendar_of: CalendarLookup
) -> list[list[UpstreamOutcome]]:
    """Group the successes that have to keep in step. Each group keeps the order given."""
    sample = max(success.for_time for success in successes) // _SAMPLE_STEP_MS
    groups: dict[int | str, list[UpstreamOutcome]] = {}  # by count of fires, or else by task
    for success in successes:
        calendar = calendar_of(success.timed_by) if success.timed_by else None
        fires = _fires_in_sample(calendar, sample) if calendar else 0
        name: int | str = success.timed_by or success.task
        if fires >= _MIN_SAMPLE_FIRES:
            name = next((near for near in (fires - 1, fires + 1) if near in groups), fires)
        groups.setdefault(name, []).append(success)
    return list(groups.values())


def outdated_successes(
    group: Sequence[UpstreamOutcome], calendar_of: CalendarLookup
) -> list[OutdatedSuccess]:
    """Those of a group that are for an earlier cycle, or an earlier run of one task."""
    latest: dict[str | None, Instant] = {}  # by the task that gave the time
    for success in group:
        latest[success.timed_by] = max(success.for_time, latest.get(success.timed_by, 0))
    calendars = [calendar for key in latest if key and (calendar := calendar_of(key))]
    cycle_start = _cycle_start(calendars, max(latest.values())) if len(calendars) > 1 else 0
    outdated = []
    for success in group:
        current_from = max(cycle_start, latest[success.timed_by])
        if success.for_time < current_from:
            outdated.append(OutdatedSuccess(success, is_late=success.ended_at >= current_from))
    return outdated


def _cycle_start(calendars: Sequence[Calendar], at: Instant) -> Instant:
    """When the cycle that includes `at` began.

    If the fires lie close together, the earliest begins it. Otherwise the first calendar does.
    """
    fires = [fire for calendar in calendars if (fire := calendar.last_until(at)) is not None]
    if len(fires) < len(calendars):  # one has not begun, so they have no cycle in common
        return 0
    ordered = sorted(fires)
    if (next_fire := calendars[fires.index(ordered[0])].first_after(at)) is None:
        return 0
    period = next_fire - ordered[0]
    gaps_before = {ordered[0]: next_fire - ordered[-1]}
    for earlier, later in pairwise(ordered):
        gaps_before.setdefault(later, later - earlier)
    for fire, gap in gaps_before.items():
        if gap * 100 > period * _CLEAR_GAP_PERCENT:
            return fire
    return fires[0]


@lru_cache(maxsize=4096)
def _fires_in_sample(calendar: Calendar, sample: int) -> int:
    start = sample * _SAMPLE_STEP_MS
    return calendar.count(start, start + _SAMPLE_MS)
