"""A cron expression in words."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache

from ngnd.core.cron.fields import MONTHS, WEEKDAYS, CronFields, parse_fields, split_expression

_MAX_LISTED_TIMES = 6  # more are described field by field
_ON_THE_MINUTE = bytes([0])  # the seconds of a five-field expression
_WEEKS = {"1": "first", "2": "second", "3": "third", "4": "fourth", "5": "fifth"}


def describe(expression: str) -> str:
    """As in `at 09:00, Monday to Friday`. Raises InvalidError for what is not an expression."""
    second, minute, hour, date, month, weekday = split_expression(expression.strip())
    return _join_times_and_days(
        *_time_words(second, minute, hour), _day_words(date, month, weekday)
    )


def describe_fields(fields: CronFields) -> str:
    return _join_times_and_days(*_describe_times(fields), _describe_days(fields))


def _join_times_and_days(times: str, is_listed: bool, days: str) -> str:
    if days:
        return f"{times}, {days}"
    return f"every day {times}" if is_listed else times


# Times and days are cached separately: thousands of schedules share a few of each.


@lru_cache(maxsize=4096)
def _time_words(second: str, minute: str, hour: str) -> tuple[str, bool]:
    return _describe_times(parse_fields(f"{second} {minute} {hour} * * *"))


def _describe_times(fields: CronFields) -> tuple[str, bool]:
    """The times of day in words, and whether they are listed one by one."""
    listed = _listed_times(fields)
    return listed or ", ".join(_repeating_times(fields)), bool(listed)


@lru_cache(maxsize=4096)
def _day_words(date: str, month: str, weekday: str) -> str:
    return _describe_days(parse_fields(f"0 0 {date} {month} {weekday}"))


def _listed_times(fields: CronFields) -> str:
    """`at 09:00 and 17:00`, or nothing if there are too many times to list."""
    if len(fields.hours) * len(fields.minutes) * len(fields.seconds) > _MAX_LISTED_TIMES:
        return ""
    show_seconds = fields.seconds != _ON_THE_MINUTE
    times = [
        f"{hour:02}:{minute:02}:{second:02}" if show_seconds else f"{hour:02}:{minute:02}"
        for hour in fields.hours
        for minute in fields.minutes
        for second in fields.seconds
    ]
    return f"at {_join_with_and(times)}"


def _repeating_times(fields: CronFields) -> list[str]:
    seconds, minutes, hours = fields.seconds, fields.minutes, fields.hours
    if seconds != _ON_THE_MINUTE:
        parts = [_describe_step(seconds, 60, "second") or f"at {_numbered('second', seconds)}"]
        if len(minutes) < 60:
            return [
                *parts,
                f"in {_numbered('minute', minutes)}",
                _describe_hours(hours) or "every hour",
            ]
        if parts[0].startswith("at"):
            parts[0] += " of every minute"
    elif len(minutes) == 1:
        past = f" at minute {minutes[0]}" if minutes[0] else ""
        if every := _describe_step(hours, 24, "hour"):
            return [every + past]
        times = [f"{hour:02}:{minutes[0]:02}" for hour in hours]
        if len(_consecutive_groups(hours)) == 1:
            return [f"every hour from {times[0]} to {times[-1]}"]
        return [f"at {_join_with_and(times)}"]
    else:
        parts = [
            _describe_step(minutes, 60, "minute")
            or f"at {_numbered('minute', minutes)} of each hour"
        ]
    return [*parts, _describe_hours(hours)] if len(hours) < 24 else parts


def _describe_step(values: bytes, size: int, unit: str) -> str:
    """`every 5 minutes`, or nothing if the gaps are uneven, as those of `*/25` are."""
    step = size // len(values)
    if len(values) == 1 or values != bytes(range(0, size, step)) or size % step:
        return ""
    return f"every {unit}" if step == 1 else f"every {step} {unit}s"


def _describe_hours(hours: bytes) -> str:
    if len(hours) == 24:
        return ""
    return "from " + _join_with_and(
        [f"{group[0]:02}:00 to {group[-1]:02}:59" for group in _consecutive_groups(hours)]
    )


def _describe_days(fields: CronFields) -> str:
    years = f"in {_describe_values(fields.years, str)}" if fields.years else ""
    return ", ".join(filter(None, [_describe_days_of_year(fields), years]))


def _describe_days_of_year(fields: CronFields) -> str:
    months = ""
    if len(fields.months) < 12:
        months = _describe_values(fields.months, lambda month: MONTHS[month - 1])
    dates, weekdays = _describe_dates(fields.dates), _describe_weekdays(fields.weekdays)
    if dates and not weekdays:
        return f"on {dates} of {months or 'the month'}"
    if dates and fields.either_day:
        days = f"on {dates} of the month, and also on {weekdays}"
    elif dates:
        days = f"on {dates} of the month if it is {weekdays.replace(' and ', ' or ')}"
    else:
        days = weekdays and f"on {weekdays}"
    return ", ".join(filter(None, [days, months and f"in {months}"]))


def _describe_dates(terms: Sequence[str]) -> str:
    plain = [int(term) for term in terms if term.isdigit()]
    parts = _range_names(plain, _ordinal)
    from_end = [int(term[1:]) for term in terms if term.startswith("~")]
    if "L" in terms or from_end == [1]:
        parts.append("last day")
    elif from_end:
        parts.append(f"{_describe_values(from_end, _ordinal)} day from the end")
    for term in terms:
        if term == "LW":
            parts.append("last weekday")
        elif term.endswith("W"):
            parts.append(f"weekday nearest the {_ordinal(int(term[:-1]))}")
    return f"the {_join_with_and(parts)}" if parts else ""


def _describe_weekdays(terms: Sequence[str]) -> str:
    from_monday = sorted(int(term) or 7 for term in terms if term.isdigit())
    parts = _range_names(from_monday, lambda day: WEEKDAYS[day % 7])
    for term in terms:
        if "#" in term:
            parts.append(f"the {_WEEKS[term[2]]} {WEEKDAYS[int(term[0])]} of the month")
        elif "L" in term:
            parts.append(f"the last {WEEKDAYS[int(term[1])]} of the month")
    return _join_with_and(parts)


def _ordinal(day: int) -> str:
    ending = {1: "st", 2: "nd", 3: "rd"}.get(day % 10, "th")
    return f"{day}{'th' if 11 <= day <= 13 else ending}"


def _numbered(unit: str, values: bytes) -> str:
    noun = unit if len(values) == 1 else f"{unit}s"
    return f"{noun} {_describe_values(values, str)}"


def _describe_values(values: Sequence[int], name: Callable[[int], str]) -> str:
    return _join_with_and(_range_names(values, name))


def _range_names(values: Sequence[int], name: Callable[[int], str]) -> list[str]:
    """The name of each value, with three or more in a row written as one range."""
    pieces: list[str] = []
    for group in _consecutive_groups(values):
        if len(group) > 2:
            pieces.append(f"{name(group[0])} to {name(group[-1])}")
        else:
            pieces += map(name, group)
    return pieces


def _consecutive_groups(values: Sequence[int]) -> list[list[int]]:
    """Sorted numbers, grouped where they follow one another."""
    groups: list[list[int]] = []
    for value in values:
        if groups and value == groups[-1][-1] + 1:
            groups[-1].append(value)
        else:
            groups.append([value])
    return groups


def _join_with_and(parts: Sequence[str]) -> str:
    if len(parts) <= 1:
        return "".join(parts)
    return f"{', '.join(parts[:-1])} and {parts[-1]}"
