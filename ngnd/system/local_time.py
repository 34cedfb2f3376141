"""Times in the host's own zone."""

from __future__ import annotations

import time


def format_local_time(at_ms: int, pattern: str) -> str:
    """A time as `strftime` writes it. A 32-bit C library knows none after 2038, so that is UTC."""
    try:
        return time.strftime(pattern, time.localtime(at_ms // 1000))
    except OverflowError:
        from ngnd.core.dates import as_datetime  # not at start-up: datetime is slow to import

        return as_datetime(at_ms).strftime(pattern)
