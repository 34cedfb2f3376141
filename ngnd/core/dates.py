"""From Unix milliseconds to a date and time."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta, tzinfo

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def as_datetime(at_ms: int, zone: tzinfo = UTC) -> datetime:
    """Unlike `datetime.fromtimestamp`, this works after January 2038 on a 32-bit Python."""
    return (_EPOCH + timedelta(milliseconds=at_ms)).astimezone(zone)
