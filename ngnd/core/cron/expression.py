"""A cron expression in a time zone. Clock changes are treated as Debian's cron treats them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

from ngnd.core.cron import wall_clock
from ngnd.core.cron.fields import Fields, parse_fields
from ngnd.core.cron.zones import check_zone, spans
from ngnd.core.problem import InvalidError
from ngnd.core.timing import Calendar, Instant

__all__ = ["Cron", "check_zone", "parse_cron"]

_YEAR = 366 * wall_clock.DAY
_HORIZON = 41 * _YEAR  # the longest wait for a weekday to fall on 29 February is 40 years
_EARLIEST, _LATEST = -1900 * _YEAR, 7900 * _YEAR  # within what datetime can hold
_SETTLED = 130 * _YEAR  # by then every zone follows a yearly rule


class Cron(Calendar):
    """The times that a cron expression names in a time zone. Make one with `parse_cron`."""

    __slots__ = ("_last_lookup", "expression", "fields", "timezone")

    def __init__(self, expression: str, timezone: str, fields: Fields) -> None:
        self.expression = expression
        self.timezone = timezone
        self.fields = fields
        # A range with no fire in it but at its end. Tasks that share a schedule all ask the same.
        self._last_lookup: tuple[Instant, Instant] = (0, 0)

    def first_after(self, instant: Instant) -> Instant:
        since, fire = self._last_lookup
        if not since <= instant < fire:
            fire = self._find_after(instant)
            self._last_lookup = (instant - instant % 1000, fire)
        return fire

    def _find_after(self, instant: Instant) -> Instant:
        start = instant // 1000 + 1
        for begin, offset, low, high in self._stretches(start, start + _HORIZON):
            if (wall := wall_clock.first(self.fields, low, high)) is not None:
                return max(begin, wall - offset) * 1000
        raise InvalidError(f"{self.expression!r} has no fire in the 40 years after that time")

    def last_until(self, instant: Instant) -> Instant:
        end = instant // 1000 + 1
        for begin, offset, low, high in self._stretches(end - _HORIZON, end, backward=True):
            if (wall := wall_clock.last(self.fields, low, high)) is not None:
                return max(begin, wall - offset) * 1000
        raise InvalidError(f"{self.expression!r} has no fire in the 40 years before that time")

    def count(self, after: Instant, until: Instant) -> int:
        total = 0
        for begin, offset, low, high in self._stretches(after // 1000 + 1, until // 1000 + 1):
            # All that a gap swallowed is one fire, shared with the first second after it.
            second = begin + offset + 1
            total += min(1, wall_clock.count(self.fields, low, min(second, high)))
            total += wall_clock.count(self.fields, max(low, second), high)
        return total

    def _stretches(
        self, start: int, end: int, *, backward: bool = False
    ) -> Iterator[tuple[int, int, int, int]]:
        """Cut a range of Unix seconds at clock changes.

        Each piece is its first second, its offset, and the range of wall times that fire in it.
        For a fixed time that range takes up where the old clock left off: so it takes in a gap,
        and leaves out the second pass of a repeat.
        """
        start, end = max(start, _EARLIEST), min(end, _LATEST)
        if end <= start:
            return
        for span in spans(self.timezone, start, end, backward=backward):
            begin = max(start, span.start)
            low = begin + span.offset
            if not self.fields.real_time:
                left_off = span.change + span.previous
                low = left_off if begin == span.change else max(low, left_off)
            yield begin, span.offset, low, min(end, span.end) + span.offset


@lru_cache(maxsize=4096)
def parse_cron(expression: str, timezone: str = "UTC") -> Cron:
    expression = " ".join(expression.split())
    fields = parse_fields(expression)
    cron = Cron(expression, check_zone(timezone), fields)
    if not (fields.dates or fields.weekdays):
        return cron
    if wall_clock.first(fields, _SETTLED, _SETTLED + _HORIZON) is None:
        raise InvalidError(f"{expression!r} names a date that never comes; check day and month")
    if fields.real_time and len(fields.hours) <= 2:
        try:
            cron.first_after(_SETTLED * 1000)
        except InvalidError:
            raise InvalidError(
                f"{expression!r} only names times that {timezone} skips when its clocks go"
                " forward; choose another hour"
            ) from None
    return cron
