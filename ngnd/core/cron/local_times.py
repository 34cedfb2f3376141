"""Between ISO times, the wall clock of a zone, and instants."""

from __future__ import annotations

import re
from datetime import datetime, timedelta
from typing import NamedTuple

from ngnd.core.cron.wall_clock import DAY_S
from ngnd.core.cron.zones import offset_spans
from ngnd.core.problem import InvalidError
from ngnd.core.timing import Instant

_EPOCH = datetime(1970, 1, 1)
_MILLISECOND = timedelta(milliseconds=1)
_MAX_YEAR = 2999
_ISO_START = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}([T ][0-9]{2}:|$)")


class IsoTime(NamedTuple):
    """A date or time as it was written, which may still need a zone."""

    wall_ms: int  # from midnight on 1 January 1970 on its own clock
    offset_ms: int | None
    is_date: bool  # it has no time of day

    def instant(self, zone: str) -> Instant:
        if self.offset_ms is None:
            return instant_of(self.wall_ms, zone)
        return self.wall_ms - self.offset_ms


def parse_iso_time(text: str) -> IsoTime:
    text = text.strip().upper()
    try:
        when = datetime.fromisoformat(text) if _ISO_START.match(text) else None
    except ValueError:
        when = None
    if when is None or not _EPOCH.year <= when.year <= _MAX_YEAR:
        raise InvalidError(
            f"is not a time from 1970 to {_MAX_YEAR}; write 2030-01-31 09:00,"
            " or with an offset 2030-01-31T09:00+01:00"
        )
    offset = when.utcoffset()
    return IsoTime(
        (when.replace(tzinfo=None) - _EPOCH) // _MILLISECOND,
        None if offset is None else offset // _MILLISECOND,
        ":" not in text,
    )


def instant_of(wall_ms: int, zone: str) -> Instant:
    """When the zone's clock first shows this time, or jumps past it."""
    wall = wall_ms // 1000
    for span in offset_spans(zone, wall - DAY_S, wall + DAY_S):
        if wall - span.offset < span.end:
            return max(span.start * 1000, wall_ms - span.offset * 1000)
    raise AssertionError("no zone is a day away from UTC")


def wall_ms_of(instant: Instant, zone: str) -> int:
    second = instant // 1000
    return instant + next(offset_spans(zone, second, second + 1)).offset * 1000


def format_wall_time(instant: Instant, zone: str) -> str:
    """As in `2030-01-31 09:00`, with seconds only if there are any."""
    when = _EPOCH + wall_ms_of(instant, zone) * _MILLISECOND
    if when.microsecond:
        return when.isoformat(" ", "milliseconds")
    return when.isoformat(" ", "seconds" if when.second else "minutes")
