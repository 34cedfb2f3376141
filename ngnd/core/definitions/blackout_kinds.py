"""The values of `active` and `except`, and the files of dates that `except` names."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from datetime import date
from functools import lru_cache
from typing import Any, NamedTuple

from ngnd.core.blackout import END_OF_TIME, WEEK_MS, Blackout, Span, merge_spans
from ngnd.core.cron.fields import WEEKDAYS
from ngnd.core.cron.local_times import IsoTime, parse_iso_time
from ngnd.core.definitions import values as v
from ngnd.core.definitions.located import FieldError
from ngnd.core.problem import InvalidError
from ngnd.core.units import DAY_MS, HOUR_MS, MINUTE_MS

MAX_FILE_ENTRIES = 10_000  # in one file

_YEAR_FIRST = re.compile(r"\b([0-9]{4})[-/.]([0-9]{1,2})[-/.]([0-9]{1,2})(?![0-9])")
_ANY_DATE = re.compile(r"[0-9]{1,4}[-/.][0-9]{1,2}[-/.][0-9]{1,4}")
_CLOCK = r"([0-9]{1,2}):([0-9]{2})"
_TO = r" ?(?:-|\.\.) ?"
_WEEKLY = re.compile(rf"([a-z][a-z,. -]*?)?(?:(?:^| ){_CLOCK}{_TO}{_CLOCK})?", re.IGNORECASE)
_HEADING = re.compile("dates?|days?|holidays?", re.IGNORECASE)
_MIDNIGHT = re.compile(r"[T ]00:00(:00)?$")
_FORMS = "write 2030-12-24, 2030-12-24..2030-12-26 or Sat 02:00-06:00"
_DASHES = str.maketrans("\N{EN DASH}\N{EM DASH}\N{MINUS SIGN}\N{NON-BREAKING HYPHEN}", "----")


class DateSpan(NamedTuple):
    """The time between two dates or times. A date at the end counts whole."""

    start: IsoTime | None
    end: IsoTime | None

    def instants(self, zone: str) -> Span:
        end = self.end
        if end and end.is_date:
            end = end._replace(wall_ms=end.wall_ms + DAY_MS)
        return (
            self.start.instant(zone) if self.start else -END_OF_TIME,
            end.instant(zone) if end else END_OF_TIME,
        )


class WeeklyWindows(NamedTuple):
    """Times that come again each week, in milliseconds from Monday 00:00."""

    spans: tuple[Span, ...]


class DatesFile(NamedTuple):
    """A file with more entries, which the loader reads."""

    path: str


ExceptEntry = DateSpan | WeeklyWindows | DatesFile


def parse_entry(text: str) -> DateSpan | WeeklyWindows:
    """A date, a span of dates or times, or a weekly window."""
    text = " ".join(text.translate(_DASHES).split())
    if weekly := _WEEKLY.fullmatch(text):
        return _weekly_windows(weekly)
    if not _YEAR_FIRST.match(text):
        if _ANY_DATE.match(text):
            raise InvalidError("day and month could be either way round; write YYYY-MM-DD")
        raise InvalidError(f"is not a date, a span or a weekly window; {_FORMS}")
    text = _YEAR_FIRST.sub(_iso_date, text)
    first, *others = re.split(r" ?\.\. ?| - | to ", text, maxsplit=1)
    try:
        start = parse_iso_time(first if others else _MIDNIGHT.sub("", first))
        end = parse_iso_time(others[0]) if others else start
    except InvalidError:
        raise InvalidError(f"is not a date or a span; {_FORMS}, and a # before any note") from None
    if not (others or start.is_date):
        raise InvalidError("is one moment; write a date, or a span of two times with .. between")
    return _in_order(DateSpan(start, end))


def _iso_date(found: re.Match[str]) -> str:
    try:
        return date(*map(int, found.groups())).isoformat()
    except ValueError:
        raise InvalidError("there is no such date; write YYYY-MM-DD") from None


def _in_order(span: DateSpan) -> DateSpan:
    start, end = span.instants("UTC")
    if end <= start:
        raise InvalidError("ends before it starts; put the earlier time first")
    return span


def _weekly_windows(found: re.Match[str]) -> WeeklyWindows:
    start, end = 0, DAY_MS
    if found[2]:
        start, end = _time_of_day(found[2], found[3]), _time_of_day(found[4], found[5])
        if start == end:
            raise InvalidError("ends when it starts; for a whole day, give the weekday alone")
        if end < start:  # it ends on the next day
            end += DAY_MS
    spans = []
    for day in _weekdays(found[1] or "Mon..Sun"):
        low, high = day * DAY_MS + start, day * DAY_MS + end
        spans += [(low, min(high, WEEK_MS)), (0, high - WEEK_MS)]  # Sunday's may end on Monday
    return WeeklyWindows(merge_spans(spans))


def _time_of_day(hours: str, minutes: str) -> int:
    since_midnight = int(hours) * HOUR_MS + int(minutes) * MINUTE_MS
    if int(minutes) > 59 or since_midnight > DAY_MS:
        raise InvalidError("has a time that is not from 00:00 to 24:00")
    return since_midnight


def _weekdays(text: str) -> list[int]:
    """The days of a list such as `Mon..Wed,Sat`, with 0 for Monday."""
    days = []
    for item in text.split(","):
        ends = [_weekday(name.strip()) for name in re.split(_TO, item, maxsplit=1)]
        days += [(ends[0] + step) % 7 for step in range((ends[-1] - ends[0]) % 7 + 1)]
    return days


def _weekday(text: str) -> int:
    for from_sunday, name in enumerate(WEEKDAYS):
        if len(text) >= 3 and name.lower().startswith(text.lower()):
            return (from_sunday - 1) % 7
    raise InvalidError(f"is not a date, a span or a weekly window; {_FORMS}")


def _build_active(parts: Mapping[str, IsoTime]) -> DateSpan:
    if not parts:
        raise InvalidError("needs `from`, `until` or both")
    return _in_order(DateSpan(parts.get("from"), parts.get("until")))


_TIME = v.LINE.then(parse_iso_time)
ACTIVE = v.or_none(v.record({"from": _TIME, "until": _TIME}).then(_build_active))
_FILE = v.record({"file": v.LINE}, ["file"]).then(lambda parts: DatesFile(parts["file"]))
EXCEPT = v.or_none(v.one_or_many(v.either(v.LINE.then(parse_entry), _FILE)))


def entries_in_file(text: str) -> list[str]:
    """The entries of a file of dates: one a line, and then perhaps a note or more columns."""
    entries = []
    may_be_heading = True
    for number, line in enumerate(text.splitlines(), 1):
        line = line.partition("#")[0].strip()
        cells = [cell.strip("\"' \xa0") for cell in re.split(r"[,;\t]", line)]
        if not any(cells):
            continue
        # A list of weekdays has commas of its own.
        entry = line.strip('"') if _WEEKLY.fullmatch(line.strip('"')) else cells[0]
        try:
            parse_entry(entry)
            if any(_ANY_DATE.search(cell) for cell in cells[1:]):
                raise InvalidError("has a second date; give one a line, or a span with .. between")
        except InvalidError as error:
            if may_be_heading and _HEADING.fullmatch(cells[0]):
                may_be_heading = False
                continue
            is_misplaced = not _ANY_DATE.search(entry) and any(
                _ANY_DATE.search(cell) or _HEADING.fullmatch(cell) for cell in cells[1:]
            )
            cause = "the date must be in the first column" if is_misplaced else error
            raise InvalidError(f"line {number}: {line[:40]!r}: {cause}") from None
        may_be_heading = False
        entries.append(entry)
        if len(entries) > MAX_FILE_ENTRIES:
            raise InvalidError(f"has over {MAX_FILE_ENTRIES:,} dates; use spans, or drop old ones")
    return entries


def build_blackout(
    active: DateSpan | None, entries: Iterable[ExceptEntry], zone: str
) -> Blackout | None:
    """The blackout of these values, apart from what any files hold."""
    spans: list[Span] = []
    weekly: list[Span] = []
    if active:
        start, end = active.instants(zone)
        spans += [(-END_OF_TIME, start), (end, END_OF_TIME)]
    for entry in entries:
        if isinstance(entry, DateSpan):
            spans.append(entry.instants(zone))
        elif isinstance(entry, WeeklyWindows):
            weekly += entry.spans
    return _checked_blackout(spans, weekly, zone) if spans or weekly else None


@lru_cache(maxsize=16)  # tasks that share a file share the result
def add_entries(blackout: Blackout | None, texts: tuple[str, ...], zone: str) -> Blackout | None:
    """A blackout that also has the entries of files."""
    added = build_blackout(None, map(parse_entry, texts), zone)
    if not (blackout and added):
        return blackout or added
    return _checked_blackout(blackout.spans + added.spans, blackout.weekly + added.weekly, zone)


def _checked_blackout(spans: Iterable[Span], weekly: Iterable[Span], zone: str) -> Blackout:
    blackout = Blackout(merge_spans(spans), merge_spans(weekly), zone)
    if blackout.weekly == ((0, WEEK_MS),):
        raise FieldError(("except",), "covers the whole week; to stop a task, use enabled: false")
    return blackout


def take_blackout(task: dict[str, Any]) -> None:
    """Replace `active` and `except`, in the arguments of a task, by what the task holds."""
    active, entries = task.pop("active", None), task.pop("except", None) or ()
    if blackout := build_blackout(active, entries, task.get("timezone", "UTC")):
        task["blackout"] = v.intern_value(blackout)
    if files := tuple(entry.path for entry in entries if isinstance(entry, DatesFile)):
        task["except_files"] = files
