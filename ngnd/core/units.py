"""Durations and sizes, as people write them."""

from __future__ import annotations

import re

from ngnd.core.problem import InvalidError

SECOND_MS = 1000
MINUTE_MS = 60 * SECOND_MS
HOUR_MS = 60 * MINUTE_MS
DAY_MS = 24 * HOUR_MS

_MS_PER_UNIT = {
    name: millis
    for names, millis in {
        "ms msec msecs millisecond milliseconds": 1,
        "s sec secs second seconds": SECOND_MS,
        "m min mins minute minutes": MINUTE_MS,
        "h hr hrs hour hours": HOUR_MS,
        "d day days": DAY_MS,
        "w week weeks": 7 * DAY_MS,
    }.items()
    for name in names.split()
}
MAX_DURATION_MS = 100 * 365 * DAY_MS
MAX_SIZE_BYTES = 1 << 60
_SIZE_PREFIXES = "BKMGTP"
_NUMBER = r"[0-9]{1,20}(?:\.[0-9]{1,9})?"


def _multiply(number: str, unit: int) -> tuple[int, int]:
    """A decimal number times a unit, without floats: the whole part, and any remainder."""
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
        if unit.lower() not in _MS_PER_UNIT:
            raise InvalidError(f"{unit[:40]!r} is not a unit of time; use ms, s, m, h, d or w")
        millis, rest = _multiply(number, _MS_PER_UNIT[unit.lower()])
        if rest:
            raise InvalidError(f"{text} is finer than a millisecond; round it")
        total += millis
    if total > MAX_DURATION_MS:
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
        count, millis = divmod(millis, _MS_PER_UNIT[unit])
        text += f"{count}{unit}" if count else ""
    if millis or not text:
        text += f"{millis / 1000:g}s"
    return text


def parse_size(text: str) -> int:
    """Bytes in `512M` or `1.5GiB`. As in systemd, K is 1024 and a bare number is bytes."""
    match = re.fullmatch(rf"({_NUMBER}) *(?:([KMGTP])I?)?B?", text.strip().upper())
    if not match:
        raise InvalidError(f"{text[:40]!r} is not a size; write one like 64K, 512M or 2G")
    size, _ = _multiply(match[1], 1024 ** _SIZE_PREFIXES.index(match[2] or "B"))
    if size > MAX_SIZE_BYTES:
        raise InvalidError(f"{text} is over 1024P; write a smaller size")
    return size


def format_size(size: int) -> str:
    """Rounded to a tenth: `512B`, `1.5K`, `512M`."""
    value, power = float(size), 0
    while round(value, 1) >= 1024 and power < len(_SIZE_PREFIXES) - 1:
        value, power = value / 1024, power + 1
    return f"{round(value, 1):g}{_SIZE_PREFIXES[power]}"
