"""Reading systemd's `OnCalendar` expressions, which systemd.time(7) defines, into cron's fields."""

from __future__ import annotations

import re
from functools import lru_cache

from ngnd.core.cron import wall_clock
from ngnd.core.cron.expression import Cron, checked_cron
from ngnd.core.cron.fields import (
    DATE,
    HOUR,
    MAX_EXPRESSION_CHARS,
    MINUTE,
    MONTH,
    SECOND,
    WEEKDAYS,
    CronField,
    CronFields,
)
from ngnd.core.cron.zones import check_zone
from ngnd.core.problem import InvalidError

_YEAR = CronField("year", 1970, 2199)
_DAY_FROM_END = CronField("day from the month's end", 1, 28)
_SHORTHANDS = {
    "minutely": "*:*",
    "hourly": "*:0",
    "daily": "0:0",
    "weekly": "Mon",
    "monthly": "*-1",
    "quarterly": "1/3-1",
    **dict.fromkeys(("semiannually", "semi-annually", "biannually", "bi-annually"), "1,7-1"),
    **dict.fromkeys(("yearly", "annually", "anually"), "1-1"),
}
_WEEK_FROM_MONDAY = [name.lower() for name in (*WEEKDAYS[1:], WEEKDAYS[0])]
_DATE = re.compile(r"(?:([^-~:]+)-)?([^-~:]+)([-~])([^-~:]+)")
_ITEM = re.compile(r"([0-9]+)(?:\.\.([0-9]+))?(?:/([0-9]+))?")
_ZERO_FRACTION = re.compile(r"(?<=[0-9])\.0+(?![0-9])")
_FORM = "write WEEKDAYS YEAR-MONTH-DAY HOUR:MINUTE:SECOND or a part of it, as in Mon..Fri 09:00"


@lru_cache(maxsize=4096)
def parse_on_calendar(expression: str, timezone: str = "UTC") -> Cron:
    """Parse an expression. A zone at its end takes the place of `timezone`."""
    if len(expression) > MAX_EXPRESSION_CHARS:
        raise InvalidError(
            f"the expression is over {MAX_EXPRESSION_CHARS} characters; use ranges and steps"
        )
    parts = expression.split()
    if not parts:
        raise InvalidError(f"is empty; {_FORM}")
    if len(parts) >= 5 and not re.search("[:~]", expression):
        raise InvalidError("this looks like a cron expression, which goes in schedule")
    if len(parts) > 1 and parts[-1][0].isalpha():
        zone = parts.pop()
        if zone.lower()[:3] in (name[:3] for name in _WEEK_FROM_MONDAY):
            raise InvalidError(f"weekdays come first, with commas and no spaces; {_FORM}")
        timezone = "UTC" if zone.upper() == "UTC" else zone
    if len(parts) == 1 and re.fullmatch("@[0-9]{1,10}", parts[0]):
        parts, timezone = f"{wall_clock.as_naive(int(parts[0][1:]))}".split(), "UTC"
    elif len(parts) == 1:
        parts = [_SHORTHANDS.get(parts[0].lower(), parts[0])]
    return checked_cron(" ".join(expression.split()), check_zone(timezone), _read_fields(parts))


def _read_fields(parts: list[str]) -> CronFields:
    weekdays = _read_weekdays(parts.pop(0)) if parts[0][0].isalpha() else ()
    date = _DATE.fullmatch(parts.pop(0) if parts and ":" not in parts[0] else "*-*")
    time = (parts.pop(0) if parts else "0:0").split(":")
    if parts or not date or len(time) not in (2, 3):
        raise InvalidError(f"this is not a calendar expression; {_FORM}")
    year, month, separator, day = date.groups("*")
    hour, minute, second = (*time, "0")[:3]
    if day == "*":
        dates: tuple[str, ...] = ()
    elif separator == "~":
        dates = tuple(f"~{number}" for number in _read_values(_DAY_FROM_END, day))
    else:
        dates = tuple(map(str, _read_values(DATE, day)))
    return CronFields(
        seconds=bytes(_read_values(SECOND, _ZERO_FRACTION.sub("", second))),
        minutes=bytes(_read_values(MINUTE, minute)),
        hours=bytes(_read_values(HOUR, hour)),
        dates=dates,
        months=bytes(_read_values(MONTH, month)),
        weekdays=weekdays,
        either_day=False,
        follows_clock="*" in (hour, minute),
        years=() if year == "*" else tuple(_read_values(_YEAR, year)),
    )


def _read_weekdays(text: str) -> tuple[str, ...]:
    """The days as cron numbers them, or none if they are the whole week."""
    days: set[int] = set()
    for item in text.removesuffix(",").split(","):
        ends = [_weekday_from_monday(name) for name in re.split(r"\.\.|-", item, maxsplit=1)]
        if ends[0] > ends[-1]:
            raise InvalidError(f"{item} runs backward; the week starts on Monday, so list the days")
        days.update((day + 1) % 7 for day in range(ends[0], ends[-1] + 1))
    return () if len(days) == 7 else tuple(map(str, sorted(days)))


def _weekday_from_monday(text: str) -> int:
    for number, name in enumerate(_WEEK_FROM_MONDAY):
        if text.lower() in (name, name[:3]):
            return number
    raise InvalidError(f"{text[:40]!r} is neither a weekday nor a word such as daily; {_FORM}")


def _read_values(field: CronField, text: str) -> list[int]:
    if text == "*":
        return list(range(field.low, field.high + 1))
    return sorted({value for item in text.split(",") for value in _expand_item(field, item)})


def _expand_item(field: CronField, item: str) -> range:
    """The values of one comma-separated item, such as `5`, `1..5` or `0/10`."""
    if not (found := _ITEM.fullmatch(item)):
        if item.startswith("*/"):
            raise InvalidError(f"a step starts from a number; write {field.low}{item[1:]}")
        if field is SECOND and re.search(r"[0-9]\.[0-9]", item):
            raise InvalidError("seconds must be whole; for a shorter interval, use every")
        raise InvalidError(f"{item[:40]!r} is not a valid {field.name}; write 5, 1..5 or 0/5")
    first, step = _read_number(field, found[1]), int(found[3] or 1)
    if not step:
        raise InvalidError(f"the {field.name} step is 0; use 1 or more")
    if found[2]:
        if (last := _read_number(field, found[2])) < first:
            raise InvalidError(f"{field.name} range {item} runs backward; list two ranges")
        return range(first, last + 1, step)
    if not found[3]:
        return range(first, first + 1)
    # Days that are counted from the end still repeat forward in time, toward the last.
    values = (
        range(first, 0, -step) if field is _DAY_FROM_END else range(first, field.high + 1, step)
    )
    if len(values) < 2:
        raise InvalidError(
            f"{field.name} step {step} is past the end of the field, where steps start over;"
            " for an even interval, use every"
        )
    return values


def _read_number(field: CronField, digits: str) -> int:
    number = int(digits)
    if field is _YEAR and number < 100:
        number += 2000 if number < 70 else 1900
    if not field.low <= number <= field.high:
        allowed = f"{field.low} to {field.high}"
        raise InvalidError(f"{field.name} {digits[:20]} is out of range; use {allowed}")
    return number
