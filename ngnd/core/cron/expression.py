"""A cron expression in a time zone. Clock changes are treated as Debian's cron treats them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

from ngnd.core.cron import wall_clock
from ngnd.core.cron.fields import CronFields, parse_fields
from ngnd.core.cron.zones import check_zone, offset_spans
from ngnd.core.problem import InvalidError
from ngnd.core.timing import Calendar, Instant

__all__ = ["Cron", "check_zone", "checked_cron", "parse_cron"]

_YEAR_S = 366 * wall_clock.DAY_S
_SEARCH_LIMIT_S = 41 * _YEAR_S  # the longest wait for a weekday to fall on 29 February is 40 years
_EARLIEST_S, _LATEST_S = -1900 * _YEAR_S, 7900 * _YEAR_S  # within what datetime can hold
_FAR_FUTURE_S = 130 * _YEAR_S  # by then every zone follows a yearly rule
_END_OF_YEARS_S = 230 * _YEAR_S  # after 2199, the last year that an expression can name


class Cron(Calendar):
    """The times that a cron expression names in a time zone. Make one with `parse_cron`."""

    __slots__ = ("_last_lookup", "expression", "fields", "timezone")

    def __init__(self, expression: str, timezone: str, fields: CronFields) -> None:
        self.expression = expression
        self.timezone = timezone
        self.fields = fields
        # A range with no fire in it but at its end. Tasks that share a schedule all ask the same.
        self._last_lookup: tuple[Instant, Instant] = (0, 0)

    def first_after(self, instant: Instant) -> Instant | None:
        since, known_fire = self._last_lookup
        if since <= instant < known_fire:
            return known_fire
        if (fire := self._find_after(instant)) is not None:
            self._last_lookup = (instant - instant % 1000, fire)
        return fire

    def _find_after(self, instant: Instant) -> Instant | None:
        start = instant // 1000 + 1
        end = start + _SEARCH_LIMIT_S
        if self.fields.years:
            if (span := self._span_with_fires(start, _END_OF_YEARS_S)) is None:
                return None
            start, end = span
        for begin, offset, low, high in self._wall_ranges(start, end):
            if (wall := wall_clock.first(self.fields, low, high)) is not None:
                return max(begin, wall - offset) * 1000
        return None

    def last_until(self, instant: Instant) -> Instant | None:
        end = instant // 1000 + 1
        start = end - _SEARCH_LIMIT_S
        if self.fields.years:
            if (span := self._span_with_fires(0, end)) is None:
                return None
            start, end = span
        for begin, offset, low, high in self._wall_ranges(start, end, backward=True):
            if (wall := wall_clock.last(self.fields, low, high)) is not None:
                return max(begin, wall - offset) * 1000
        return None

    def _span_with_fires(self, start: int, end: int) -> tuple[int, int] | None:
        """Narrow a range of seconds without the zone, whose changes are slow to find."""
        day = wall_clock.DAY_S  # more than any zone's offset
        low, high = max(start, 0) - day, min(end, _END_OF_YEARS_S) + day
        first = wall_clock.first(self.fields, low, high) if low < high else None
        last = None if first is None else wall_clock.last(self.fields, first, high)
        if first is None or last is None:
            return None
        return max(start, first - day), min(end, last + day)

    def second_mask(self, start: int, end: int) -> int:
        """The fires in a range of Unix seconds, as bits. Bit 0 is for `start`."""
        mask = 0
        for begin, offset, low, high in self._wall_ranges(start, end):
            shown = begin + offset
            if low < shown and wall_clock.count(self.fields, low, shown):  # skipped by a change
                mask |= 1 << (begin - start)
            low = max(low, shown)
            mask |= wall_clock.second_mask(self.fields, low, high) << (low - offset - start)
        return mask

    def count(self, after: Instant, until: Instant) -> int:
        total = 0
        for begin, offset, low, high in self._wall_ranges(after // 1000 + 1, until // 1000 + 1):
            # All the times that a clock change skipped make one fire, in the first second after it.
            second = begin + offset + 1
            total += min(1, wall_clock.count(self.fields, low, min(second, high)))
            total += wall_clock.count(self.fields, max(low, second), high)
        return total

    def _wall_ranges(
        self, start: int, end: int, *, backward: bool = False
    ) -> Iterator[tuple[int, int, int, int]]:
        """Cut a range of Unix seconds at clock changes.

        Each piece is its first second, its offset, and the range of wall times that fire in it. For
        a fixed time, that range starts at the wall time that the clock showed just before the
        change. So it includes times that were skipped, and leaves out times that are repeated.
        """
        start, end = max(start, _EARLIEST_S), min(end, _LATEST_S)
        if end <= start:
            return
        for span in offset_spans(self.timezone, start, end, backward=backward):
            begin = max(start, span.start)
            low = begin + span.offset
            if not self.fields.follows_clock:
                wall_before_change = span.change + span.previous_offset
                low = wall_before_change if begin == span.change else max(low, wall_before_change)
            yield begin, span.offset, low, min(end, span.end) + span.offset


@lru_cache(maxsize=4096)
def parse_cron(expression: str, timezone: str = "UTC") -> Cron:
    """Parse an expression. Raises InvalidError if it is malformed, or would never fire."""
    expression = " ".join(expression.split())
    fields = parse_fields(expression)
    return checked_cron(expression, check_zone(timezone), fields)


def checked_cron(expression: str, timezone: str, fields: CronFields) -> Cron:
    """The calendar of these fields. Raises InvalidError if they name no time at all."""
    cron = Cron(expression, timezone, fields)
    if not (fields.dates or fields.weekdays):
        return cron
    start, end = _FAR_FUTURE_S, _FAR_FUTURE_S + _SEARCH_LIMIT_S
    if fields.years:
        start, end = 0, _END_OF_YEARS_S
    if wall_clock.first(fields, start, end) is None:
        raise InvalidError(f"{expression!r} names a date that never comes; check day and month")
    may_be_skipped = fields.follows_clock and len(fields.hours) <= 2
    if may_be_skipped and cron.first_after(start * 1000 - 1) is None:
        raise InvalidError(
            f"{expression!r} only names times that {timezone} skips when its clocks go"
            " forward; choose another hour"
        )
    return cron
