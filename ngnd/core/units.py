"""Durations and sizes, as people write them."""

from __future__ import annotations

import re

from ngnd.core.problem import InvalidError

SECOND_MS = 1000
MINUTE_MS = 60 * SECOND_MS
HOUR_MS = 60 * MINUTE_MS
DAY_MS = 24 * HOUR_MS

_TIME_UNITS = {
    name: millis
    for names, millis in {
        "ms msec msecs millisecond milliseconds": 1,
        "s sec secs second seconds": 1000,
        "m min mins minute minutes": 60_000,
        "h hr hrs hour hours": 3_600_000,
        "d day days": 86_400_000,
        "w week weeks": 604_800_000,
    }.items()
    for name in names.split()
}
MAX_DURATION = 36_500 * 86_400_000
MAX_SIZE = 1 << 60
_PREFIXES = "BKMGTP"
_NUMBER = r"[0-9]{1,20}(?:\.[0-9]{1,9})?"


def _scale(number: str, unit: int) -> tuple[int, int]:
    """The exact product, and what is left over below one."""
    whole, _, fraction = number.partition(".")
    return divmod(int(whole + fraction) * unit, int(10 ** len(fraction)))


def parse_duration(text: str) -> int:
    """Milliseconds in `500ms`, `1h30m` or `2 min`."""
    text = text.strip()
    if text == "0":
        return 0
    if re.fullmatch(_NUMBER, text):
        raise InvalidError(f"{text} has no unit; write {text}s or {text}m")
    if not re.fullmatch(rf"(?:{_NUMBER} *[A-Za-z]+ *){{1,6}}", text):
        raise InvalidError(f"{text[:40]!r} is not a duration; write one like 500ms, 30s or 1h30m")
    total = 0
    for number, unit in re.findall(rf"({_NUMBER}) *([A-Za-z]+)", text):
        if unit == "M":
            raise InvalidError(f"{number}M could be months or minutes; write {number}m, or days")
        if unit.lower() not in _TIME_UNITS:
            raise InvalidError(f"{unit[:40]!r} is not a unit of time; use ms, s, m, h, d or w")
        millis, rest = _scale(number, _TIME_UNITS[unit.lower()])
        if rest:
            raise InvalidError(f"{text} is finer than a millisecond; round it")
        total += millis
    if total > MAX_DURATION:
        raise InvalidError(f"{text} is over 100 years; write a shorter duration")
    return total


def format_duration(millis: int) -> str:
    """Exact, so that `parse_duration` gives the same number back."""
    if millis < 0:
        return "-" + format_duration(-millis)
    if 0 < millis < 1000:
        return f"{millis}ms"
    text = ""
    for unit in "dhm":
        count, millis = divmod(millis, _TIME_UNITS[unit])
        text += f"{count}{unit}" if count else ""
    return text + f"{millis / 1000:g}s" if millis or not text else text


def parse_size(text: str) -> int:
    """Bytes in `512M` or `1.5GiB`. As in systemd, K is 1024 and a bare number is bytes."""
    match = re.fullmatch(rf"({_NUMBER}) *(?:([KMGTP])I?)?B?", text.strip().upper())
    if not match:
        raise InvalidError(f"{text[:40]!r} is not a size; write one like 64K, 512M or 2G")
    size, _ = _scale(match[1], 1 << 10 * _PREFIXES.index(match[2] or "B"))
    if size > MAX_SIZE:
        raise InvalidError(f"{text} is over 1024P; write a smaller size")
    return size


def format_size(size: int) -> str:
    """Rounded to a tenth: `512B`, `1.5K`, `512M`."""
    value, power = float(size), 0
    while round(value, 1) >= 1024 and power < len(_PREFIXES) - 1:
        value, power = value / 1024, power + 1
    return f"{round(value, 1):g}{_PREFIXES[power]}"
