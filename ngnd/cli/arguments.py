"""Argument types that several commands share. A bad value is a usage error."""

from __future__ import annotations

from argparse import ArgumentTypeError
from typing import TYPE_CHECKING

from ngnd.cli import times
from ngnd.core.problem import InvalidError
from ngnd.core.units import parse_duration

if TYPE_CHECKING:
    from datetime import datetime

_MAX_NUMBER = 1_000_000_000


def whole_number(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) <= 10 and int(text) <= _MAX_NUMBER):
        raise ArgumentTypeError(f"{text} is not a whole number from 0 to {_MAX_NUMBER:,}")
    return int(text)


def duration(text: str) -> int:
    """In milliseconds."""
    try:
        return parse_duration(text)
    except InvalidError as error:
        raise ArgumentTypeError(str(error)) from None


def iso_time(text: str) -> datetime:
    from datetime import datetime  # not at start-up: most commands never need it

    try:
        when = datetime.fromisoformat(text)
    except ValueError:
        raise ArgumentTypeError(f"{text} is not a time; write it as 2030-01-31T02:30") from None
    if not 1970 <= when.year < 9000:
        raise ArgumentTypeError(f"{text} is out of range; give a year from 1970 to 8999")
    return when


def past_instant(text: str) -> int:
    """A time, local unless it has an offset, or a duration before now."""
    if "-" in text[1:] or ":" in text:
        return round(iso_time(text).timestamp() * 1000)
    return times.now() - duration(text.removesuffix(" ago"))
