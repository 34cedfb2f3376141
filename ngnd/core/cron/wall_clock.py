"""Searching and counting a cron expression's times on a wall clock that never changes.

A wall time is a count of seconds from midnight on 1 January 1970 on that clock, and a day is a
count of days from then. Ranges are half-open. A set of days in a month is a bit mask, with bit 0
for the first. A time's index is its place among the times that the expression allows in one day.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator
from datetime import date, datetime, timedelta
from functools import cache, lru_cache
from operator import attrgetter

from ngnd.core.cron.fields import CronFields

DAY_S = 86_400
_EPOCH_ORDINAL = date(1970, 1, 1).toordinal()

MonthShape = tuple[int, int]  # the weekday of a month's first day, and its length in days
# As `_day_fields` gives them.
DayFields = tuple[tuple[str, ...], bytes, tuple[str, ...], bool, tuple[int, ...]]
_day_fields = attrgetter("dates", "months", "weekdays", "either_day", "years")
_SATURDAY, _SUNDAY = 5, 6


def first(fields: CronFields, start: int, end: int) -> int | None:
    """The first matching wall time in the range."""
    start_day, index = _day_and_index(fields, start)
    from_day = start_day + 1 if index == _times_per_day(fields) else start_day
    end_day = (end + DAY_S - 1) // DAY_S
    day = _first_day(_day_fields(fields), from_day, end_day)
    if day is None:
        return None
    wall = day * DAY_S + _time_of_day(fields, index if day == start_day else 0)
    return wall if wall < end else None


@lru_cache(maxsize=1024)  # thousands of schedules have only a few sets of days between them
def _first_day(days: DayFields, start: int, end: int) -> int | None:
    for month_start, mask in _matching_days(days, start, end):
        if mask:
            lowest_bit = mask & -mask
            return month_start + lowest_bit.bit_length() - 1
    return None


def last(fields: CronFields, start: int, end: int) -> int | None:
    """The last matching wall time in the range."""
    end_day, index = _day_and_index(fields, end)
    until_day = end_day + 1 if index > 0 else end_day
    months = _matching_days(_day_fields(fields), start // DAY_S, until_day, backward=True)
    for month_start, mask in months:
        if mask:
            day = month_start + mask.bit_length() - 1
            times_that_day = index if day == end_day else _times_per_day(fields)
            wall = day * DAY_S + _time_of_day(fields, times_that_day - 1)
            return wall if wall >= start else None
    return None


def count(fields: CronFields, start: int, end: int) -> int:
    """How many wall times in the range match."""

    def count_days(low: int, high: int) -> int:
        return sum(mask.bit_count() for _, mask in _matching_days(_day_fields(fields), low, high))

    if end <= start:
        return 0
    start_day, start_index = _day_and_index(fields, start)
    end_day, end_index = _day_and_index(fields, end)
    in_whole_days = count_days(start_day, end_day) * _times_per_day(fields)
    before_start = count_days(start_day, start_day + 1) * start_index
    on_end_day = count_days(end_day, end_day + 1) * end_index
    return in_whole_days - before_start + on_end_day


def second_mask(fields: CronFields, start: int, end: int) -> int:
    """The matching wall times in a range of a day or two, as bits. Bit 0 is for `start`."""
    if end <= start:
        return 0
    first_day, before_start = divmod(start, DAY_S)
    mask = 0
    for day in range(first_day, (end - 1) // DAY_S + 1):
        if _first_day(_day_fields(fields), day, day + 1) is not None:
            times = _mask_of_one_day(fields.hours, fields.minutes, fields.seconds)
            mask |= times << (day - first_day) * DAY_S
    return (mask >> before_start) & _range_mask(0, end - start)


@lru_cache(maxsize=64)
def _mask_of_one_day(hours: bytes, minutes: bytes, seconds: bytes) -> int:
    one_minute = sum(1 << second for second in seconds)
    one_hour = sum(one_minute << minute * 60 for minute in minutes)
    return sum(one_hour << hour * 3600 for hour in hours)


def as_naive(wall: int) -> datetime:
    return datetime.fromordinal(_EPOCH_ORDINAL) + timedelta(seconds=wall)


def _times_per_day(fields: CronFields) -> int:
    return len(fields.hours) * len(fields.minutes) * len(fields.seconds)


def _day_and_index(fields: CronFields, wall: int) -> tuple[int, int]:
    """The day of `wall`, and how many of a day's times come before it."""
    day, second_of_day = divmod(wall, DAY_S)
    index, matches_so_far = 0, True
    for allowed, value in (
        (fields.hours, second_of_day // 3600),
        (fields.minutes, second_of_day // 60 % 60),
        (fields.seconds, second_of_day % 60),
    ):
        index *= len(allowed)
        if matches_so_far:
            index += bisect_left(allowed, value)
            matches_so_far = value in allowed
    return day, index


def _time_of_day(fields: CronFields, index: int) -> int:
    """The time with this index, in seconds from midnight."""
    rest, second = divmod(index, len(fields.seconds))
    hour, minute = divmod(rest, len(fields.minutes))
    return fields.hours[hour] * 3600 + fields.minutes[minute] * 60 + fields.seconds[second]


def _matching_days(
    days: DayFields, start: int, end: int, *, backward: bool = False
) -> Iterator[tuple[int, int]]:
    """The matching days from `start` to `end`: each month's first day, and its mask."""
    date_terms, months, weekday_terms, either_day, years = days
    day = end - 1 if backward else start
    while start <= day < end:
        month_start, month, shape, year = _month_of(day)
        if month in months and (not years or year in years):
            dates = _terms_mask(_date_mask, date_terms, shape)
            weekdays = _terms_mask(_weekday_mask, weekday_terms, shape)
            mask = dates | weekdays if either_day else dates & weekdays
            in_range = _range_mask(max(start - month_start, 0), min(end - month_start, 31))
            yield month_start, mask & in_range
        day = month_start - 1 if backward else month_start + shape[1]


def _range_mask(low: int, high: int) -> int:
    return (1 << high) - (1 << low)


@lru_cache(maxsize=1024)
def _month_of(day: int) -> tuple[int, int, MonthShape, int]:
    """The first day, the number, the shape and the year of the month that `day` is in."""
    start = date.fromordinal(day + _EPOCH_ORDINAL).replace(day=1)
    next_start = (start + timedelta(days=31)).replace(day=1)
    length = (next_start - start).days
    return start.toordinal() - _EPOCH_ORDINAL, start.month, (start.weekday(), length), start.year


@lru_cache(maxsize=4096)
def _terms_mask(
    mask_of: Callable[[str, MonthShape], int], terms: tuple[str, ...], shape: MonthShape
) -> int:
    if not terms:
        return _range_mask(0, shape[1])
    mask = 0
    for term in terms:
        mask |= mask_of(term, shape)
    return mask


def _date_mask(term: str, shape: MonthShape) -> int:
    """The one day that a term names, if the month has it. croniter lacks `W` and `~`."""
    first_weekday, length = shape
    number = term.removesuffix("W").replace("L", "~1")
    day = length + 1 - int(number[1:]) if number.startswith("~") else int(number)
    if day > length:
        return 0
    if term.endswith("W"):  # the nearest day from Monday to Friday in the same month
        weekday = (first_weekday + day - 1) % 7
        if weekday == _SATURDAY:
            day += 2 if day == 1 else -1
        elif weekday == _SUNDAY:
            day += -2 if day == length else 1
    return 1 << (day - 1)


def _weekday_mask(term: str, shape: MonthShape) -> int:
    return _croniter_mask(f"0 0 * * {term}", shape)


@cache
def _croniter_mask(expression: str, shape: MonthShape) -> int:
    """The days that one term matches. Versions of croniter disagree on how terms combine."""
    from croniter import croniter  # slow to import, and most schedules name no days

    start = _month_with_shape(shape)
    days = croniter(expression, start - timedelta(hours=1))
    mask = 0
    while (day := (days.get_next(datetime) - start).days) < shape[1]:
        mask |= 1 << day
    return mask


@cache
def _month_with_shape(shape: MonthShape) -> datetime:
    """The start of some month of this shape. There are only 28 shapes."""
    day = date(2000, 1, 1).toordinal() - _EPOCH_ORDINAL
    while (found := _month_of(day)[2]) != shape:
        day += found[1]
    return datetime.fromordinal(day + _EPOCH_ORDINAL)
