"""The times at which a task does not fire: those outside `active`, and those in `except`."""

from __future__ import annotations

import json
from bisect import bisect_right
from collections.abc import Iterable
from typing import NamedTuple

from ngnd.core.cron.local_times import instant_of, wall_ms_of
from ngnd.core.timing import Calendar, Instant
from ngnd.core.units import DAY_MS

WEEK_MS = 7 * DAY_MS
END_OF_TIME = 1 << 47  # in the year 6429, and so after any time that a definition can name

_FIRST_MONDAY_MS = 4 * DAY_MS  # 1 January 1970 was a Thursday
# Weekly windows never end, so a search gives up after it has stepped over this many.
_MAX_WINDOWS_IN_A_ROW = 5000

Span = tuple[int, int]  # from the first millisecond, up to but not including the second


class Blackout(NamedTuple):
    """When a task does not fire. Both lists are sorted, and have no overlaps: see `merge_spans`."""

    spans: tuple[Span, ...]  # of instants
    weekly: tuple[Span, ...]  # of milliseconds from Monday 00:00 on the zone's clock
    timezone: str

    def covering(self, instant: Instant) -> Span | None:
        """A span of instants that are all left out, and of which this is one."""
        if span := _span_at(self.spans, instant):
            return span
        for start, end in self._windows_near(instant):
            if start <= instant < end:
                return start, end
        return None

    def next_start(self, instant: Instant) -> Instant:
        """A time after this allowed one, before which all are allowed."""
        index = bisect_right(self.spans, (instant, END_OF_TIME))
        starts = [start for start, _ in self.spans[index : index + 1]]
        if self.weekly:
            starts += [start for start, _ in self._windows_near(instant) if start > instant]
        return min(starts, default=END_OF_TIME)

    def first_allowed(self, instant: Instant) -> Instant | None:
        """The earliest time from this one on that is not left out."""
        for _ in range(self.search_limit):
            if instant >= END_OF_TIME:
                break
            if (span := self.covering(instant)) is None:
                return instant
            instant = span[1]
        return None

    @property
    def search_limit(self) -> int:
        return len(self.spans) + _MAX_WINDOWS_IN_A_ROW

    def _windows_near(self, instant: Instant) -> list[Span]:
        """The instants of the weekly window that began last by the clock, and of the next two.

        The clock can be behind a window that has begun, if it has been set back since.
        """
        if not self.weekly:
            return []
        week, in_week = divmod(wall_ms_of(instant, self.timezone) - _FIRST_MONDAY_MS, WEEK_MS)
        following = bisect_right(self.weekly, (in_week, END_OF_TIME))
        windows = []
        for position in range(following - 1, following + 2):
            weeks_on, index = divmod(position, len(self.weekly))
            monday = _FIRST_MONDAY_MS + (week + weeks_on) * WEEK_MS
            start, end = (instant_of(monday + edge, self.timezone) for edge in self.weekly[index])
            windows.append((start, end))
        return windows

    def to_json(self) -> str:
        """The history and a fleet's outbox store this, so the names do not change."""
        stored = {"spans": self.spans, "weekly": self.weekly, "timezone": self.timezone}
        return json.dumps(stored, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> Blackout:
        stored = json.loads(text)
        return cls(merge_spans(stored["spans"]), merge_spans(stored["weekly"]), stored["timezone"])


def merge_spans(spans: Iterable[Span]) -> tuple[Span, ...]:
    """The spans in order, with those that touch or overlap joined."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], end))
        elif start < end:
            merged.append((start, end))
    return tuple(merged)


def _span_at(spans: tuple[Span, ...], instant: Instant) -> Span | None:
    index = bisect_right(spans, (instant, END_OF_TIME))
    return spans[index - 1] if index and instant < spans[index - 1][1] else None


class CalendarWithBlackout(Calendar):
    """The fires of a calendar that a blackout does not cover."""

    __slots__ = ("_blackout", "_calendar")

    def __init__(self, calendar: Calendar, blackout: Blackout) -> None:
        self._calendar = calendar
        self._blackout = blackout

    def first_after(self, instant: Instant) -> Instant | None:
        for _ in range(self._blackout.search_limit):
            fire = self._calendar.first_after(instant)
            if fire is None or (span := self._blackout.covering(fire)) is None:
                return fire
            if span[1] >= END_OF_TIME:
                break
            instant = span[1] - 1
        return None

    def last_until(self, instant: Instant) -> Instant | None:
        for _ in range(self._blackout.search_limit):
            fire = self._calendar.last_until(instant)
            if fire is None or (span := self._blackout.covering(fire)) is None:
                return fire
            if span[0] <= -END_OF_TIME:
                break
            instant = span[0] - 1
        return None

    def count(self, after: Instant, until: Instant) -> int:
        total = 0
        while (fire := self.first_after(after)) is not None and fire <= until:
            after = min(until, self._blackout.next_start(fire) - 1)
            total += self._calendar.count(fire - 1, after)
        return total


def without_blackout(calendar: Calendar | None, blackout: Blackout | None) -> Calendar | None:
    return CalendarWithBlackout(calendar, blackout) if calendar and blackout else calendar
