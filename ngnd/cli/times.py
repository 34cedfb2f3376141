"""Times in the user's own zone, as journalctl and systemctl show them."""

from __future__ import annotations

import time

from ngnd.core.units import DAY_MS
from ngnd.core.words import Row, relative
from ngnd.system.local_time import format_local_time


def now() -> int:
    return time.time_ns() // 1_000_000


def local(at: int, pattern: str = "%Y-%m-%d %H:%M:%S %Z") -> str:
    return format_local_time(at, pattern)


def absolute_and_relative(at: int, now: int) -> str:
    """The local date and time, and how far that is from now."""
    return f"{local(at)} ({relative(at, now)})"


def short_local(at: int, now: int) -> str:
    """The local time, with as much of the date as it takes to tell it from today."""
    if local(at, "%F") == local(now, "%F"):
        return local(at, "%H:%M:%S")
    return local(at, "%b %d %H:%M" if abs(at - now) < 300 * DAY_MS else "%F")


def describe_pause(row: Row, now: int) -> str:
    """How long a pause lasts, and its reason."""
    until = f"until {absolute_and_relative(row['until'], now)}" if row["until"] else "until resumed"
    return f"{until}: {row['reason']}" if row["reason"] else until
