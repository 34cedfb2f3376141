"""Reading a cron expression into the values that each field allows."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from ngnd.core.cron.dialects import dialect_advice
from ngnd.core.problem import InvalidError

MAX_EXPRESSION_CHARS = 1000
MONTHS = (
    *("January", "February", "March", "April", "May", "June", "July"),
    *("August", "September", "October", "November", "December"),
)
WEEKDAYS = ("Sunday", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday")
MACROS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


class CronField(NamedTuple):
    """One position of a cron expression, such as the minute, and the values it may have."""

    name: str
    low: int
    high: int
    unit: str = ""  # of the `every` to suggest for a step that does not fit
    names: tuple[str, ...] = ()


SECOND = CronField("second", 0, 59, "s")
MINUTE = CronField("minute", 0, 59, "m")
HOUR = CronField("hour", 0, 23, "h")
DATE = CronField("day of month", 1, 31, "d")
MONTH = CronField("month", 1, 12, names=MONTHS)
WEEKDAY = CronField("day of week", 0, 6, "d", WEEKDAYS)


class CronFields(NamedTuple):
    """A parsed cron expression: what each of its positions allows.

    Numbers are sorted bytes. Days are terms, and no terms means any day.
    """

    seconds: bytes
    minutes: bytes
    hours: bytes
    dates: tuple[str, ...]  # 13, L, 15W, LW, and ~3 for the third from the month's end
    months: bytes
    weekdays: tuple[str, ...]  # 5, 5#2, L5
    either_day: bool  # a day need match only one of `dates` and `weekdays`
    follows_clock: bool  # a wildcard time: it skips and repeats as the clock does, like cron's
    years: tuple[int, ...] = ()  # none means any year


def parse_fields(expression: str) -> CronFields:
    second, minute, hour, date, month, weekday = split_expression(expression)
    dates, weekdays = _day_terms(DATE, date), _day_terms(WEEKDAY, weekday)
    # As in cron: when both day fields are restricted, a day that matches either one fires.
    either = not date.startswith("*") and not weekday.startswith("*")
    if either and not (dates and weekdays):
        dates, weekdays, either = (), (), False
    return CronFields(
        _allowed_values(SECOND, second),
        _allowed_values(MINUTE, minute),
        _allowed_values(HOUR, hour),
        dates,
        _allowed_values(MONTH, month),
        weekdays,
        either,
        minute.startswith("*") or hour.startswith("*"),
    )


def split_expression(expression: str) -> list[str]:
    """The six fields of an expression or macro, seconds first."""
    if len(expression) > MAX_EXPRESSION_CHARS:
        raise InvalidError(
            f"the expression is over {MAX_EXPRESSION_CHARS} characters; use ranges and steps"
        )
    if expression.startswith("@"):
        expression = _expand_macro(expression)
    if ("?" in expression or "(" in expression) and (advice := dialect_advice(expression)):
        raise InvalidError(advice)
    parts = expression.split()
    if len(parts) == 5:
        return ["0", *parts]
    if len(parts) == 6:
        return parts
    hint = "write five (minute hour day month weekday), or six with seconds first"
    if len(parts) == 7 and re.fullmatch(r"\*|[0-9]{4}.*", parts[6]):
        hint = "there is no field for the year, so drop the last; active sets a first and last day"
    elif re.fullmatch(r"(every )?[0-9]+ ?[a-z]+", expression):
        hint = f"for an interval, write every: {expression.removeprefix('every ')}"
    elif f"@{expression.lower()}" in MACROS:
        hint = f'write "@{expression.lower()}"'
    elif re.search(r"[0-9]:[0-9]{2}", expression):
        hint += '; or use the field calendar, as in calendar: "Mon..Fri 09:00"'
    noun = "field" if len(parts) == 1 else "fields"
    raise InvalidError(f"{expression!r} has {len(parts)} {noun}; {hint}")


def _expand_macro(macro: str) -> str:
    name = macro.lower()
    if name in MACROS:
        return MACROS[name]
    if name in ("@reboot", "@manual"):
        raise InvalidError(f"{name} has no times on the calendar; give a cron expression")
    if name.startswith("@every "):
        raise InvalidError(f"there is no @every; write every: {macro[7:]}")
    raise InvalidError(f"{macro!r} is unknown; use {', '.join(MACROS)}, @reboot or @manual")


@lru_cache(maxsize=2048)
def _allowed_values(field: CronField, text: str) -> bytes:
    return bytes(sorted({value for item in text.split(",") for value in _expand_item(field, item)}))


@lru_cache(maxsize=2048)
def _day_terms(field: CronField, text: str) -> tuple[str, ...]:
    """The terms of a day field, normalized; none if it allows every day."""
    plain: set[int] = set()
    special = set()
    for item in text.upper().split(","):
        if field is DATE and item in ("L", "LW"):
            special.add(item)
        elif field is DATE and re.fullmatch("[0-9]+W", item):
            special.add(f"{parse_value(field, item[:-1])}W")
        elif field is WEEKDAY and (last := re.fullmatch(r"L(\w+)|(\w+?)#?L", item)):
            special.add(f"L{parse_value(field, last[1] or last[2]) % 7}")
        elif field is WEEKDAY and "#" in item:
            day, _, nth = item.partition("#")
            if nth not in ("1", "2", "3", "4", "5"):
                raise InvalidError(f"{item!r} names no week of the month; write #1 to #5, or #L")
            special.add(f"{parse_value(field, day) % 7}#{nth}")
        else:
            plain.update(_expand_item(field, item))
    if len(plain) > field.high - field.low:  # every day
        return ()
    return (*map(str, sorted(plain)), *sorted(special))


def _expand_item(field: CronField, item: str) -> list[int]:
    """The values of one comma-separated item, such as `5`, `1-5` or `*/10`."""
    bounds, slash, step = item.partition("/")
    first, dash, last = bounds.partition("-")
    if bounds == "*":
        low, high = field.low, field.high
    else:
        low = parse_value(field, first)
        if dash:
            high = parse_value(field, last)
        elif slash:  # 5/15 means 5-59/15
            high = max(low, field.high)
        else:
            high = low
    if field is WEEKDAY and high == 0 and low > 0:  # SAT-SUN
        high = 7
    if high < low:
        top = max(low, field.high)
        raise InvalidError(
            f"{field.name} range {bounds} runs backward; write {low}-{top},{field.low}-{high}"
        )
    values = range(low, high + 1, _parse_step(field, step) if slash else 1)
    return [value % 7 for value in values] if field is WEEKDAY else list(values)


def _parse_step(field: CronField, text: str) -> int:
    size = field.high - field.low + 1
    if not (text.isascii() and text.isdigit() and int(text)):
        raise InvalidError(f"{field.name} step {text!r} is not a number from 1 to {size}")
    if int(text) > size:
        fix = f"write every: {text}{field.unit}" if field.unit else f"use at most {size}"
        raise InvalidError(
            f"{field.name} step {text} is past the end of the field, where steps start over; {fix}"
        )
    return int(text)


def parse_value(field: CronField, text: str) -> int:
    """The number that a number or a name, such as `mon`, stands for."""
    high = 7 if field is WEEKDAY else field.high
    allowed = f"{field.low} to {high}"
    if text.isascii() and text.isdigit():
        if not field.low <= int(text) <= high:
            raise InvalidError(f"{field.name} {text} is out of range; use {allowed}")
        return int(text)
    for value, name in enumerate(field.names, field.low):
        if len(text) >= 3 and name.lower().startswith(text.lower()):
            return value
    if not text:
        raise InvalidError(f"the {field.name} field lacks a value; look for a stray , - or /")
    if text == "?":
        raise InvalidError(f"the {field.name} field does not take '?'; write *")
    if field.names:
        allowed += f" or {field.names[0][:3]} to {field.names[-1][:3]}"
    raise InvalidError(f"{text!r} is not a valid {field.name}; use {allowed}")


def weekday_of_month_advice(expression: str) -> str | None:
    """Advice if the expression seems meant as, say, a month's first Monday, which it is not."""
    *_, date, _, weekday = split_expression(expression)
    week = re.fullmatch("([0-9]+)-([0-9]+)", date)
    if not week or int(week[2]) - int(week[1]) != 6 or weekday.startswith("*"):
        return None
    days = [int(term) for term in _day_terms(WEEKDAY, weekday) if term.isdigit()]
    weeks_before, days_over = divmod(int(week[1]) - 1, 7)
    if not days or (days_over and week[1] != "25"):
        return None
    nth = "L" if days_over else weeks_before + 1
    names = " and ".join(WEEKDAYS[day] for day in days)
    terms = ",".join(f"{WEEKDAYS[day][:3].upper()}#{nth}" for day in days)
    return (
        f"fires on each of the days {date}, and also on every {names};"
        f" for one a month, write * for the day and {terms} for the weekday"
    )
