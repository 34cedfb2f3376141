"""Fires that a host did not run. Those that no other host has a row for get one."""

from __future__ import annotations

import bisect
from typing import NamedTuple

from ngnd.core.timing import Calendar, Instant, Millis
from ngnd.core.triggers.registry import calendar_from_label
from ngnd.fleet.links import Row
from ngnd.fleet.statements import MAX_AHEAD

PAGE = 2000  # rows of other hosts that are counted at a time
LONGEST_MERGE = 600_000


class Pass(NamedTuple):
    key: str
    first: Instant
    last: Instant
    fires: int
    trigger: str
    skip_reason: str | None
    detail: str | None
    schedule: str  # with the timezone, enough to find the fires again after a restart
    timezone: str
    # A row for several fires bars claims to them, so it waits until the other hosts have bid.
    settle: Millis

    @property
    def calendar(self) -> Calendar | None:
        return calendar_from_label(self.schedule, self.timezone)

    def between(self, first: Instant, last: Instant) -> list[Pass]:
        """The part of it that lies in [first, last], if there is any."""
        calendar = self.calendar
        first, last = max(first, self.first), min(last, self.last)
        if not (calendar and first <= last and (fires := calendar.count(first - 1, last))):
            return []
        first, last = calendar.first_after(first - 1), calendar.last_until(last)
        return [self._replace(first=first, last=last, fires=fires)]


def last_of(calendar: Calendar, first: Instant, fires: int, until: Instant) -> Instant:
    """The last of `fires` fires that begin at `first`, none of them after `until`."""
    if calendar.count(first - 1, until) <= fires:
        return max(first, calendar.last_until(until))
    times = range(first, until)
    return first + bisect.bisect_left(times, fires, key=lambda at: calendar.count(first - 1, at))


def merged(earlier: Pass, later: Pass) -> Pass | None:
    """The two as one, if one follows straight on from the other."""
    alike = earlier[4:6] == later[4:6] and earlier[7:] == later[7:]
    if not alike or later.trigger != "schedule" or later.last - earlier.first > LONGEST_MERGE:
        return None
    calendar = later.calendar
    if calendar is None or calendar.first_after(earlier.last) != later.first:
        return None
    return earlier._replace(last=later.last, fires=earlier.fires + later.fires)


def remainder(sent: Pass, coverage: Row, now: Instant) -> list[Pass]:
    """The parts of a stretch that may still lack a row, given a page of the rows that it has."""
    if sent.last > now + MAX_AHEAD:  # this host's clock is wrong
        return sent.between(sent.first, now - sent.settle)
    if sent.first <= coverage["pruned_until"]:
        return sent.between(coverage["pruned_until"] + 1, sent.last)
    first, last = coverage["first"], coverage["last"]
    if first is None:
        return []
    parts = [*sent.between(sent.first, first - 1), *sent.between(last + 1, sent.last)]
    seen = sent._replace(first=first, last=last).between(first, last)
    if seen and seen[0].fires > (coverage["fires"] or 0):  # a gap lies among them
        for inner in sent.between(first, last):
            middle = (inner.first + inner.last) // 2
            parts += inner.between(inner.first, middle) + inner.between(middle + 1, inner.last)
    return parts
