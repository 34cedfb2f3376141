"""A cron expression on a wall clock that never changes.

A wall time is a count of seconds from midnight on 1 January 1970 on that clock. Ranges are
half-open. A set of days in a month is a bit mask, with bit 0 for the first.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from datetime import date, datetime, timedelta
from functools import cache, lru_cache
from operator import attrgetter

from ngnd.core.cron.fields import Fields

DAY = 86_400
_EPOCH = date(1970, 1, 1).toordinal()

Shape = tuple[int, int]  # of a month: the weekday of its first day, and its length
Days = tuple[tuple[str, ...], bytes, tuple[str, ...], bool]
_days_of = attrgetter("dates", "months", "weekdays", "either_day")


def first(fields: Fields, start: int, end: int) -> int | None:
    day, rank = _locate(fields, start)
    found = _first_day(_days_of(fields), day + (rank == _per_day(fields)), -(-end // DAY))
    if found is None:
        return None
    wall = found * DAY + _time(fields, rank if found == day else 0)
    return wall if wall < end else None


@lru_cache(maxsize=1024)  # thousands of schedules have only a few sets of days between them
def _first_day(days: Days, start: int, end: int) -> int | None:
    for base, mask in _months(days, start, end):
        if mask:
            return base + (mask & -mask).bit_length() - 1
    return None


def last(fields: Fields, start: int, end: int) -> int | None:
    day, rank = _locate(fields, end)
    for base, mask in _months(_days_of(fields), start // DAY, day + (rank > 0), backward=True):
        if mask:
            found = base + mask.bit_length() - 1
            wall = found * DAY + _time(fields, (rank if found == day else _per_day(fields)) - 1)
            return wall if wall >= start else None
    return None


def count(fields: Fields, start: int, end: int) -> int:
    def days(low: int, high: int) -> int:
        return sum(mask.bit_count() for _, mask in _months(_days_of(fields), low, high))

    if end <= start:
        return 0
    (low, passed), (high, begun) = _locate(fields, start), _locate(fields, end)
    whole = days(low, high) * _per_day(fields)
    return whole - days(low, low + 1) * passed + days(high, high + 1) * begun


def _per_day(fields: Fields) -> int:
    return len(fields.hours) * len(fields.minutes) * len(fields.seconds)


def _locate(fields: Fields, wall: int) -> tuple[int, int]:
    """The day of `wall`, and how many of a day's times come before it."""
    day, rest = divmod(wall, DAY)
    rank, level = 0, True
    for allowed, value in (
        (fields.hours, rest // 3600),
        (fields.minutes, rest // 60 % 60),
        (fields.seconds, rest % 60),
    ):
        rank = rank * len(allowed) + (bisect_left(allowed, value) if level else 0)
        level = level and value in allowed
    return day, rank


def _time(fields: Fields, rank: int) -> int:
    rank, second = divmod(rank, len(fields.seconds))
    hour, minute = divmod(rank, len(fields.minutes))
    return fields.hours[hour] * 3600 + fields.minutes[minute] * 60 + fields.seconds[second]


def _months(
    days: Days, start: int, end: int, *, backward: bool = False
) -> Iterator[tuple[int, int]]:
    """The matching days from `start` to `end`: each month's first day, and its mask."""
    date_terms, months, weekday_terms, either = days
    day = end - 1 if backward else start
    while start <= day < end:
        base, month, shape = _month_of(day)
        if month in months:
            dates = _mask("0 0 {} * *", date_terms, shape)
            weekdays = _mask("0 0 * * {}", weekday_terms, shape)
            mask = dates | weekdays if either else dates & weekdays
            yield base, mask & (1 << min(end - base, 31)) - (1 << max(start - base, 0))
        day = base - 1 if backward else base + shape[1]


@lru_cache(maxsize=1024)
def _month_of(day: int) -> tuple[int, int, Shape]:
    start = date.fromordinal(day + _EPOCH).replace(day=1)
    length = 32 - (start + timedelta(31)).day
    return start.toordinal() - _EPOCH, start.month, (start.weekday(), length)


@lru_cache(maxsize=4096)
def _mask(template: str, terms: tuple[str, ...], shape: Shape) -> int:
    mask = 0 if terms else (1 << shape[1]) - 1
    for term in terms:
        mask |= _ask_croniter(template.format(term), shape)
    return mask


@cache
def _ask_croniter(expression: str, shape: Shape) -> int:
    """One term at a time, as its versions disagree on how terms and fields combine."""
    from croniter import croniter

    start = _sample(shape)
    days = croniter(expression, start - timedelta(hours=1))
    mask = 0
    while (day := (days.get_next(datetime) - start).days) < shape[1]:
        mask |= 1 << day
    return mask


@cache
def _sample(shape: Shape) -> datetime:
    """The start of some month of this shape. There are only 28 shapes."""
    day = date(2000, 1, 1).toordinal() - _EPOCH
    while (found := _month_of(day)[2]) != shape:
        day += found[1]
    return datetime.fromordinal(day + _EPOCH)
