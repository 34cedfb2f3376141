"""Reading a cron expression into the values that each field allows."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

from ngnd.core.problem import InvalidError

MAX_LENGTH = 1000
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


class Field(NamedTuple):
    name: str
    low: int
    high: int
    unit: str = ""  # of the `every` to suggest for a step that does not fit
    names: tuple[str, ...] = ()


SECOND = Field("second", 0, 59, "s")
MINUTE = Field("minute", 0, 59, "m")
HOUR = Field("hour", 0, 23, "h")
DATE = Field("day of month", 1, 31, "d")
MONTH = Field("month", 1, 12, names=MONTHS)
WEEKDAY = Field("day of week", 0, 6, "d", WEEKDAYS)


class Fields(NamedTuple):
    """Numbers are sorted bytes. Days are terms as croniter spells them; no terms means all."""

    seconds: bytes
    minutes: bytes
    hours: bytes
    dates: tuple[str, ...]  # 13, L
    months: bytes
    weekdays: tuple[str, ...]  # 5, 5#2, L5
    either_day: bool  # a day need match only one of `dates` and `weekdays`
    real_time: bool  # follows the clock through a change, rather than firing once


def parse_fields(expression: str) -> Fields:
    second, minute, hour, date, month, weekday = split(expression)
    dates, weekdays = _day_terms(DATE, date), _day_terms(WEEKDAY, weekday)
    either = not date.startswith("*") and not weekday.startswith("*")
    if either and not (dates and weekdays):
        dates, weekdays, either = (), (), False
    return Fields(
        numbers(SECOND, second),
        numbers(MINUTE, minute),
        numbers(HOUR, hour),
        dates,
        numbers(MONTH, month),
        weekdays,
        either,
        minute.startswith("*") or hour.startswith("*"),
    )


def split(expression: str) -> list[str]:
    """Its six fields, seconds first."""
    if len(expression) > MAX_LENGTH:
        raise InvalidError(f"the expression is over {MAX_LENGTH} characters; use ranges and steps")
    if expression.startswith("@"):
        expression = _expand(expression)
    parts = expression.split()
    if len(parts) == 5:
        return ["0", *parts]
    if len(parts) == 6:
        return parts
    hint = "write five (minute hour day month weekday), or six with seconds first"
    if len(parts) == 7 and re.fullmatch(r"\*|[0-9]{4}.*", parts[6]):
        hint = "there is no field for the year, so drop the last"
    elif re.fullmatch(r"(every )?[0-9]+ ?[a-z]+", expression):
        hint = f"for an interval, write every: {expression.removeprefix('every ')}"
    raise InvalidError(f"{expression!r} has {len(parts)} field{'s' * (len(parts) != 1)}; {hint}")


def _expand(macro: str) -> str:
    name = macro.lower()
    if name in MACROS:
        return MACROS[name]
    if name in ("@reboot", "@manual"):
        raise InvalidError(f"{name} has no times on the calendar; give a cron expression")
    if name.startswith("@every "):
        raise InvalidError(f"there is no @every; write every: {macro[7:]}")
    raise InvalidError(f"{macro!r} is unknown; use {', '.join(MACROS)}, @reboot or @manual")


@lru_cache(maxsize=2048)
def numbers(field: Field, text: str) -> bytes:
    return bytes(sorted({value for item in text.split(",") for value in _item(field, item)}))


@lru_cache(maxsize=2048)
def _day_terms(field: Field, text: str) -> tuple[str, ...]:
    plain: set[int] = set()
    special = set()
    for item in text.upper().split(","):
        if field is DATE and item == "L":
            special.add("L")
        elif field is WEEKDAY and (last := re.fullmatch(r"L(\w+)|(\w+?)#?L", item)):
            special.add(f"L{value_of(field, last[1] or last[2]) % 7}")
        elif field is WEEKDAY and "#" in item:
            day, _, nth = item.partition("#")
            if nth not in ("1", "2", "3", "4", "5"):
                raise InvalidError(f"{item!r} names no week of the month; write #1 to #5, or #L")
            special.add(f"{value_of(field, day) % 7}#{nth}")
        else:
            plain.update(_item(field, item))
    if len(plain) > field.high - field.low:
        return ()
    return (*map(str, sorted(plain)), *sorted(special))


def _item(field: Field, item: str) -> list[int]:
    span, slash, step = item.partition("/")
    first, dash, last = span.partition("-")
    if span == "*":
        low, high = field.low, field.high
    else:
        low = value_of(field, first)
        high = value_of(field, last) if dash else max(low, field.high) if slash else low
    if field is WEEKDAY and high == 0 < low:
        high = 7
    if high < low:
        top = max(low, field.high)
        raise InvalidError(
            f"{field.name} range {span} runs backward; write {low}-{top},{field.low}-{high}"
        )
    values = range(low, high + 1, _step(field, step) if slash else 1)
    return [value % 7 for value in values] if field is WEEKDAY else list(values)


def _step(field: Field, text: str) -> int:
    size = field.high - field.low + 1
    if not (text.isascii() and text.isdigit() and int(text)):
        raise InvalidError(f"{field.name} step {text!r} is not a number from 1 to {size}")
    if int(text) > size:
        fix = f"write every: {text}{field.unit}" if field.unit else f"use at most {size}"
        raise InvalidError(
            f"{field.name} step {text} is past the end of the field, where steps start over; {fix}"
        )
    return int(text)


def value_of(field: Field, text: str) -> int:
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
