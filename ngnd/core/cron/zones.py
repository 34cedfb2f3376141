"""Time zones, as spans of Unix seconds in which the offset from UTC stays the same."""

from __future__ import annotations

import contextlib
import os
from bisect import bisect_left
from collections.abc import Iterator
from datetime import UTC, tzinfo
from functools import lru_cache
from typing import NamedTuple

from ngnd.core.dates import as_datetime
from ngnd.core.problem import InvalidError

_BLOCK_S = 1 << 24  # about half a year, the unit in which spans are worked out and cached
_MAX_ABBREVIATION_CHARS = 4
_PROBE_S = 86_400  # no zone has changed its clocks twice in a day


class OffsetSpan(NamedTuple):
    """A range of Unix seconds in which a zone keeps one offset from UTC."""

    start: int
    end: int
    offset: int  # seconds east of UTC
    change: int  # when this offset began, or a time at least a day before `start`
    previous_offset: int  # the offset before `change`


@lru_cache(maxsize=1024)
def check_zone(name: str) -> str:
    """Return `name` if it is an IANA zone."""
    # These are files in the zone folder too, but stand for the host's zone or count leap seconds.
    if not name.startswith(("localtime", "posixrules", "right/")):
        try:
            load_zone(name)
        except (KeyError, ValueError, OSError, ImportError, TypeError, RecursionError):
            pass
        else:
            return name
    raise InvalidError(f"{name[:60]!r} is not a time zone; {_suggest_zone(name[:60])}")


def load_zone(name: str) -> tzinfo:
    """The zone with this name. Use this, not `ZoneInfo`, which may not know older names."""
    if name == "UTC":
        return UTC
    import zoneinfo  # not at start-up: most schedules are in UTC

    try:
        return zoneinfo.ZoneInfo(name)
    except zoneinfo.ZoneInfoNotFoundError:
        if name not in (links := _zone_links(zoneinfo.TZPATH)):
            raise
        return zoneinfo.ZoneInfo(links[name])


@lru_cache(maxsize=1)
def _zone_links(folders: tuple[str, ...]) -> dict[str, str]:
    """The zone that each other name stands for.

    Debian 13 has files for names such as US/Eastern only in tzdata-legacy, but still lists them.
    """
    for folder in folders:
        with contextlib.suppress(OSError), open(os.path.join(folder, "tzdata.zi")) as file:
            links = (line.split() for line in file if line.startswith("L "))
            return {name: target for _, target, name in links}
    return {}


def resolve_zone(name: str) -> str:
    """The IANA name of a zone as a person may give it, where `local` is the host's."""
    if name.lower() != "local":
        return check_zone(name)
    if zone := host_zone():
        return zone
    raise InvalidError("cannot tell this host's time zone; name it, as in Europe/Berlin")


def host_zone() -> str | None:
    """The zone that cron and systemd use, whatever TZ says. None if it has no name."""
    if not os.path.exists("/etc/localtime"):
        return "UTC"
    with contextlib.suppress(OSError, InvalidError):
        return check_zone(os.readlink("/etc/localtime").rpartition("zoneinfo/")[2])
    with contextlib.suppress(OSError, ValueError), open("/etc/timezone") as file:
        return check_zone(file.readline().strip())
    return None


def _suggest_zone(name: str) -> str:
    import difflib
    import zoneinfo

    zones = sorted(zoneinfo.available_timezones() - {"localtime"})
    if not zones:
        return "this host has none, so install tzdata"
    known = {zone.rpartition("/")[2].lower(): zone for zone in zones}
    known |= {zone.lower(): zone for zone in zones}
    # The nearest spelling of UTC+2 is Etc/GMT+2, which is two hours the other way.
    if not any(map(str.isdigit, name)):
        # One letter changes an abbreviation's meaning: the nearest to CEST is EST.
        cutoff = 1.0 if len(name) <= _MAX_ABBREVIATION_CHARS else 0.8
        for match in difflib.get_close_matches(name.lower(), known, 1, cutoff):
            return f"did you mean {known[match]}?"
    return "use an IANA name such as Europe/Berlin (timedatectl list-timezones)"


def offset_spans(
    zone: str, start: int, end: int, *, backward: bool = False
) -> Iterator[OffsetSpan]:
    """The spans that overlap the seconds from `start` up to `end`."""
    if zone == "UTC":
        yield OffsetSpan(start, end, 0, start, 0)
        return
    step = -1 if backward else 1
    for block in range(start // _BLOCK_S, (end - 1) // _BLOCK_S + 1)[::step]:
        for span in _spans_in_block(zone, block)[::step]:
            if span.start < end and start < span.end:
                yield span


@lru_cache(maxsize=4096)
def _spans_in_block(name: str, block: int) -> tuple[OffsetSpan, ...]:
    """Find a block's clock changes by probing each day, since zoneinfo does not list them."""
    zone = load_zone(name)

    def offset_at(second: int) -> int:
        offset = as_datetime(second * 1000, zone).utcoffset()
        return int(offset.total_seconds()) if offset else 0

    start, end = block * _BLOCK_S, (block + 1) * _BLOCK_S
    change = start - 2 * _PROBE_S  # a repeat that began before the block may reach into it
    previous_offset = offset = offset_at(change)
    found = []
    for probe in range(change, end, _PROBE_S):
        if offset_at(probe + _PROBE_S) != offset:
            seconds = range(probe, probe + _PROBE_S)
            moment = probe + bisect_left(seconds, True, key=lambda at: offset_at(at) != offset)
            found.append(
                OffsetSpan(max(start, change), min(end, moment), offset, change, previous_offset)
            )
            change, previous_offset, offset = moment, offset, offset_at(moment)
    found.append(OffsetSpan(max(start, change), end, offset, change, previous_offset))
    return tuple(span for span in found if span.start < span.end)
