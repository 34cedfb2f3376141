"""Translating the cron expressions of AWS and Quartz, which look like ours but mean other times."""

from __future__ import annotations

import re
from collections.abc import Sequence

_WEEKDAY_NAMES = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")  # both number them from 1
_WEEKDAY_NUMBER = re.compile(r"(?<![#/0-9])[1-7](?![0-9])")


def dialect_advice(expression: str) -> str | None:
    """What to write for an expression that a `?` or `cron(...)` shows to be another dialect's."""
    wrapped = re.fullmatch(r"cron\((.*)\)", expression)
    parts = (wrapped[1] if wrapped else expression).split()
    readings = []
    if len(parts) == 6 and (wrapped or "?" in (parts[2], parts[4])):
        readings.append(f"AWS's dialect, {_advice(parts[:5], year=parts[5])}")
    if len(parts) in (6, 7) and not wrapped and "?" in (parts[3], parts[5]):
        readings.append(f"Quartz's dialect, {_advice(parts[:6], year=(*parts, '*')[6])}")
        if len(parts) == 6 and _WEEKDAY_NUMBER.search(parts[5]):
            readings.append(f"Spring's, where 1 is Monday, write {_join(parts)}")
    if not readings:
        return None
    return "this is not plain cron; if it is " + "; if it is ".join(readings)


def _advice(parts: Sequence[str], year: str) -> str:
    weekday = "SAT" if parts[-1].upper() == "L" else parts[-1]
    weekday = _WEEKDAY_NUMBER.sub(lambda digit: _WEEKDAY_NAMES[int(digit[0]) - 1], weekday)
    years = "" if year in ("*", "?") else f", and give the years ({year}) in active"
    return f"write {_join([*parts[:-1], weekday])}{years}"


def _join(parts: Sequence[str]) -> str:
    return '"' + " ".join(parts).replace("?", "*") + '"'
