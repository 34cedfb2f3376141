"""A cron expression in words."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import groupby

from ngnd.core.cron.fields import MONTHS, WEEKDAYS, Fields, parse_fields, split

_MAX_TIMES = 6  # more are told field by field
_WEEKS = {"1": "first", "2": "second", "3": "third", "4": "fourth", "5": "fifth"}


def describe(expression: str) -> str:
    """As in `at 09:00, Monday to Friday`. Raises InvalidError for what is not an expression."""
    second, minute, hour, date, month, weekday = split(expression.strip())
    times, is_listed = _time_words(second, minute, hour)
    if days := _day_words(date, month, weekday):
        return f"{times}, {days}"
    return f"every day {times}" if is_listed else times


# Each half is remembered apart, as thousands of schedules have few halves between them.


@lru_cache(maxsize=4096)
def _time_words(second: str, minute: str, hour: str) -> tuple[str, bool]:
    fields = parse_fields(f"{second} {minute} {hour} * * *")
    listed = _listed_times(fields)
    return listed or ", ".join(_repeating_times(fields)), bool(listed)


@lru_cache(maxsize=4096)
def _day_words(date: str, month: str, weekday: str) -> str:
    return _days(parse_fields(f"0 0 {date} {month} {weekday}"))


def _listed_times(fields: Fields) -> str:
    if len(fields.hours) * len(fields.minutes) * len(fields.seconds) > _MAX_TIMES:
        return ""
    exact = fields.seconds != b"\0"
    times = [
        f"{hour:02}:{minute:02}" + f":{second:02}" * exact
        for hour in fields.hours
        for minute in fields.minutes
        for second in fields.seconds
    ]
    return f"at {_join(times)}"


def _repeating_times(fields: Fields) -> list[str]:
    seconds, minutes, hours = fields.seconds, fields.minutes, fields.hours
    if seconds != b"\0":
        parts = [_every(seconds, 60, "second") or f"at {_numbered('second', seconds)}"]
        if len(minutes) < 60:
            return [*parts, f"in {_numbered('minute', minutes)}", _during(hours) or "every hour"]
        if parts[0].startswith("at"):
            parts[0] += " of every minute"
    elif len(minutes) == 1:
        past = f" at minute {minutes[0]}" if minutes[0] else ""
        if every := _every(hours, 24, "hour"):
            return [every + past]
        times = [f"{hour:02}:{minutes[0]:02}" for hour in hours]
        if len(_runs(hours)) == 1:
            return [f"every hour from {times[0]} to {times[-1]}"]
        return [f"at {_join(times)}"]
    else:
        parts = [_every(minutes, 60, "minute") or f"at {_numbered('minute', minutes)} of each hour"]
    return [*parts, _during(hours)] if len(hours) < 24 else parts


def _every(values: bytes, size: int, unit: str) -> str:
    """Said only of even gaps: `*/25` is not every 25 minutes, as it starts over on the hour."""
    step = size // len(values)
    if len(values) == 1 or values != bytes(range(0, size, step)) or size % step:
        return ""
    return f"every {unit}" if step == 1 else f"every {step} {unit}s"


def _during(hours: bytes) -> str:
    if len(hours) == 24:
        return ""
    return "from " + _join([f"{run[0]:02}:00 to {run[-1]:02}:59" for run in _runs(hours)])


def _days(fields: Fields) -> str:
    months = _ranges(fields.months, lambda month: MONTHS[month - 1]) * (len(fields.months) < 12)
    dates, weekdays = _dates(fields.dates), _weekdays(fields.weekdays)
    if dates and not weekdays:
        return f"on {dates} of {months or 'the month'}"
    if dates and fields.either_day:
        days = f"on {dates} of the month, and also on {weekdays}"
    elif dates:
        days = f"on {dates} of the month if it is {weekdays.replace(' and ', ' or ')}"
    else:
        days = weekdays and f"on {weekdays}"
    return ", ".join(filter(None, [days, months and f"in {months}"]))


def _dates(terms: Sequence[str]) -> str:
    plain = [int(term) for term in terms if term != "L"]
    parts = _pieces(plain, _ordinal) + ["last day"] * ("L" in terms)
    return f"the {_join(parts)}" if parts else ""


def _weekdays(terms: Sequence[str]) -> str:
    from_monday = sorted(int(term) or 7 for term in terms if term.isdigit())
    parts = _pieces(from_monday, lambda day: WEEKDAYS[day % 7])
    for term in terms:
        if "#" in term:
            parts.append(f"the {_WEEKS[term[2]]} {WEEKDAYS[int(term[0])]} of the month")
        elif "L" in term:
            parts.append(f"the last {WEEKDAYS[int(term[1])]} of the month")
    return _join(parts)


def _ordinal(day: int) -> str:
    ending = {1: "st", 2: "nd", 3: "rd"}.get(day % 10, "th")
    return f"{day}{'th' if 11 <= day <= 13 else ending}"


def _numbered(unit: str, values: bytes) -> str:
    return f"{unit}{'s' * (len(values) > 1)} {_ranges(values, str)}"


def _ranges(values: Sequence[int], name: Callable[[int], str]) -> str:
    return _join(_pieces(values, name))


def _pieces(values: Sequence[int], name: Callable[[int], str]) -> list[str]:
    pieces: list[str] = []
    for run in _runs(values):
        if len(run) > 2:
            pieces.append(f"{name(run[0])} to {name(run[-1])}")
        else:
            pieces += map(name, run)
    return pieces


def _runs(values: Sequence[int]) -> list[list[int]]:
    """Sorted numbers, grouped where they follow one another."""
    groups = groupby(enumerate(values), lambda pair: pair[1] - pair[0])
    return [[value for _, value in group] for _, group in groups]


def _join(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
