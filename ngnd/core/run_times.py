"""The time that a run is for: reading it from what a person typed, and writing it for the job."""

from __future__ import annotations

from datetime import UTC, date, datetime, time, timedelta
from functools import lru_cache
from typing import NamedTuple

from ngnd.core.cron.zones import load_zone
from ngnd.core.dates import as_datetime
from ngnd.core.problem import InvalidError
from ngnd.core.timing import Calendar, Instant

_FIRST_YEAR, _LAST_YEAR = 1971, 8999  # in no zone is such a time before the Unix epoch


class TimeSpan(NamedTuple):
    """The first and the last millisecond of a date. For a time of day they are the same."""

    first: Instant
    last: Instant


def parse_span(text: str, timezone: str) -> TimeSpan:
    """Read an ISO date or time, which is in `timezone` unless it has an offset."""
    text, zone = text.strip().upper(), load_zone(timezone)
    try:
        when = datetime.fromisoformat(text)
    except ValueError:
        raise InvalidError(
            f"{text[:60]} is not a date or time that exists; write 2030-01-31 or 2030-01-31T02:30"
        ) from None
    if not _FIRST_YEAR <= when.year <= _LAST_YEAR:
        raise InvalidError(
            f"{text} is out of range; give a year from {_FIRST_YEAR} to {_LAST_YEAR}"
        )
    if _is_date(text):
        midnight = datetime.combine(when, time(), zone)
        return TimeSpan(_instant(midnight), _instant(midnight + timedelta(days=1)) - 1)
    if when.tzinfo is None:
        when = when.replace(tzinfo=zone)
        if when.astimezone(UTC).astimezone(zone) != when:
            raise InvalidError(
                f"{text} does not exist in {timezone}, whose clocks skip it; give the date alone"
            )
    return TimeSpan(_instant(when), _instant(when))


def parse_for_time(text: str, timezone: str, calendar: Calendar | None) -> Instant:
    """A date stands for the task's first fire on that day, or if there is none, its midnight."""
    span = parse_span(text, timezone)
    if calendar and calendar.count(span.first - 1, span.last):
        return calendar.bounds(span.first - 1, span.last)[0]
    return span.first


@lru_cache(maxsize=64)  # the runs of one tick share their time
def iso_time(at: Instant, timezone: str) -> str:
    """As in 2030-01-31T02:30:00+01:00."""
    return as_datetime(at, load_zone(timezone)).isoformat(timespec="seconds")


def _is_date(text: str) -> bool:
    try:
        date.fromisoformat(text)
    except ValueError:
        return False
    return True


def _instant(when: datetime) -> Instant:
    return round(when.timestamp() * 1000)
