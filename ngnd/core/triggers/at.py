"""`at: 2030-01-31 09:00`: fires once at each of some times."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ngnd.core.cron.local_times import IsoTime, format_wall_time, parse_iso_time
from ngnd.core.definitions import values as v
from ngnd.core.timing import Calendar, Instant, TimeList
from ngnd.core.triggers.base import Trigger, TriggerField

if TYPE_CHECKING:
    from ngnd.core.run import RunCause, TaskState

MAX_TIMES = 100  # no more than can be caught up on
_MAX_DESCRIBED_TIMES = 3
_LABEL_PREFIX = "at "


class AtValue(NamedTuple):
    """The value of the `at` field, in its short or its long form."""

    times: tuple[IsoTime, ...]
    even_if_past: bool = False


_TIMES = v.one_or_many(v.LINE.then(parse_iso_time), MAX_TIMES).then(v.not_empty)
_LONG_FORM = v.record({"times": _TIMES, "even_if_past": v.FLAG}, ["times"])


class AtTrigger(Trigger):
    """Fires once at each of its times, by default however late."""

    __slots__ = ("_calendar", "even_if_past", "timezone")
    field = TriggerField(
        "at",
        v.either(_TIMES.then(AtValue), _LONG_FORM.then(lambda parts: AtValue(**parts))),
        "One or more ISO times, each of which fires once",
    )
    default_catch_up: ClassVar[str | None] = "all"

    def __init__(
        self, times: Iterable[Instant], timezone: str = "UTC", *, even_if_past: bool = False
    ) -> None:
        # Odd milliseconds are kept for the fires that have no tick.
        self._calendar = TimeList(time + time % 2 for time in times)
        self.timezone = timezone
        self.even_if_past = even_if_past

    @classmethod
    def from_field(cls, value: AtValue, fields: Mapping[str, Any]) -> AtTrigger:
        zone = fields.get("timezone", "UTC")
        times = (time.instant(zone) for time in value.times)
        return cls(times, zone, even_if_past=value.even_if_past)

    @property
    def must_remember(self) -> str | None:
        return "that it has fired" if self.even_if_past else None

    def as_one_off(self) -> Trigger | None:
        if not self.even_if_past:
            return None
        return OneOffTrigger(self._calendar.times, self.timezone, even_if_past=True)

    def warnings(self, now: Instant) -> Iterator[str]:
        past = self._calendar.last_until(now)
        if past is not None and not self.even_if_past:
            yield (
                f"{format_wall_time(past, self.timezone)} ({self.timezone}) is past,"
                " and fires only if the scheduler had loaded it by then"
            )

    @property
    def label(self) -> str:
        times = (format_wall_time(time, "UTC").replace(" ", "T") for time in self._calendar.times)
        return _LABEL_PREFIX + ", ".join(f"{time}Z" for time in times)

    @classmethod
    def from_label(cls, label: str, timezone: str) -> AtTrigger | None:
        if not label.startswith(_LABEL_PREFIX):
            return None
        texts = label.removeprefix(_LABEL_PREFIX).split(", ")
        return cls((parse_iso_time(text).instant("UTC") for text in texts), timezone)

    def describe(self) -> str:
        times = self._calendar.times
        if len(times) > _MAX_DESCRIBED_TIMES:
            first, last = (format_wall_time(time, self.timezone) for time in (times[0], times[-1]))
            return f"at {len(times)} times from {first} to {last}"
        return "once at " + " and ".join(format_wall_time(time, self.timezone) for time in times)

    @property
    def zone(self) -> str:
        return self.timezone

    @property
    def calendar(self) -> TimeList:
        return self._calendar

    def owed_after_change(
        self, previous: Calendar | None, cursor: Instant, now: Instant
    ) -> list[Instant]:
        def is_owed(time: Instant) -> bool:
            if previous is None:
                return self.even_if_past and time > cursor
            return time > cursor if previous.last_until(time) == time else self.even_if_past

        return [time for time in self._calendar.times if time <= now and is_owed(time)]

    def _identity(self) -> object:
        return self._calendar.times, self.timezone, self.even_if_past


class OneOffTrigger(AtTrigger):
    """The times of a row whose database remembers which of them have fired.

    So each is due again whenever the task is planned, and a claim decides whether it runs.
    """

    __slots__ = ()

    @property
    def one_off_times(self) -> Sequence[Instant]:
        return self._calendar.times

    def owed_after_change(
        self, previous: Calendar | None, cursor: Instant, now: Instant
    ) -> list[Instant]:
        return []

    def on_load(self, state: TaskState, boot: str, *, new_boot: bool) -> RunCause | None:
        state.cursor = min(state.cursor, self._calendar.times[0] - 1)
        return super().on_load(state, boot, new_boot=new_boot)
