"""Fires that a host did not run. Those for which no other host has a row get a skipped row."""

from __future__ import annotations

import bisect
from typing import NamedTuple

from ngnd.core.timing import Calendar, Instant, Millis
from ngnd.core.triggers.registry import calendar_from_label
from ngnd.fleet.connections import Row
from ngnd.fleet.statements import MAX_CLOCK_AHEAD_MS

COVERAGE_PAGE_ROWS = 2000  # existing rows that are counted at a time
_MAX_MERGED_SPAN_MS = 600_000


class SkippedRange(NamedTuple):
    """Consecutive fires of one task that this host skipped for one reason."""

    key: str
    first: Instant
    last: Instant
    fires: int
    trigger: str
    skip_reason: str | None
    detail: str | None
    schedule: str  # with the timezone, enough to find the fires again after a restart
    timezone: str
    # A row for several fires prevents claims to them, so it is sent only this long after the last.
    settle_ms: Millis
    blackout: str | None = None  # as JSON
    drop_cause: str | None = None  # as JSON, unless the skip was asked for
    one_off_until: Instant | None = None  # the last time of a one-off job

    @property
    def calendar(self) -> Calendar | None:
        return calendar_from_label(self.schedule, self.timezone, self.blackout)

    def between(self, first: Instant, last: Instant) -> SkippedRange | None:
        """The part of it that lies in [first, last], if there is any."""
        calendar = self.calendar
        first, last = max(first, self.first), min(last, self.last)
        if calendar is None or first > last:
            return None
        fires = calendar.count(first - 1, last)
        if not fires:
            return None
        first, last = calendar.bounds(first - 1, last)
        return self._replace(first=first, last=last, fires=fires)


def last_fire(calendar: Calendar, first: Instant, fires: int, until: Instant) -> Instant:
    """The last of `fires` fires that begin at `first`, none of them after `until`."""
    if calendar.count(first - 1, until) <= fires:
        return max(first, calendar.last_until(until) or first)
    times = range(first, until)
    return first + bisect.bisect_left(times, fires, key=lambda at: calendar.count(first - 1, at))


def merge(earlier: SkippedRange, later: SkippedRange) -> SkippedRange | None:
    """The two as one, if they are alike and no fire lies between them."""

    def must_match(part: SkippedRange) -> tuple[object, ...]:
        times = (part.schedule, part.timezone, part.blackout)
        return part.trigger, part.skip_reason, part.drop_cause, times, part.settle_ms

    if must_match(earlier) != must_match(later) or later.trigger != "schedule":
        return None
    if later.last - earlier.first > _MAX_MERGED_SPAN_MS:
        return None
    calendar = later.calendar
    if calendar is None or calendar.first_after(earlier.last) != later.first:
        return None
    return earlier._replace(last=later.last, fires=earlier.fires + later.fires)


def uncovered_parts(sent: SkippedRange, coverage: Row, database_now: Instant) -> list[SkippedRange]:
    """The parts of a range that may still lack a row, given its row of `statements.COVERAGE`."""
    first, last = coverage["first"], coverage["last"]
    if sent.last > database_now + MAX_CLOCK_AHEAD_MS:  # this host's clock is wrong
        parts = [sent.between(sent.first, database_now - sent.settle_ms)]
    elif sent.first <= coverage["pruned_until"]:
        parts = [sent.between(coverage["pruned_until"] + 1, sent.last)]
    elif first is None:
        parts = []
    else:
        parts = [sent.between(sent.first, first - 1), sent.between(last + 1, sent.last)]
        counted = sent._replace(first=first, last=last).between(first, last)
        has_gap = counted and counted.fires > (coverage["fires"] or 0)
        if has_gap and (inner := sent.between(first, last)):  # find the gap by bisection
            middle = (inner.first + inner.last) // 2
            parts += [inner.between(inner.first, middle), inner.between(middle + 1, inner.last)]
    return [part for part in parts if part]
