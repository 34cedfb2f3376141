"""`every: 5m`: fires at a fixed interval."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from ngnd.core.definitions import values as v
from ngnd.core.problem import InvalidError
from ngnd.core.timing import Calendar, Instant, Millis
from ngnd.core.triggers.base import Trigger, TriggerField
from ngnd.core.units import DAY_MS, format_duration, parse_duration

_MIN_INTERVAL_MS = 100


class EveryValue(NamedTuple):
    """The value of the `every` field, in its short or its long form."""

    interval: Millis
    from_end: bool = False


def _from_long_form(parts: Mapping[str, Any]) -> EveryValue:
    return EveryValue(parts["interval"], from_end=parts.get("from") == "end")


_INTERVAL = v.duration(_MIN_INTERVAL_MS)
_LONG_FORM = v.record({"interval": _INTERVAL, "from": v.choice("start", "end")}, ["interval"])
EVERY_FIELD = TriggerField(
    "every",
    v.either(_INTERVAL.then(EveryValue), _LONG_FORM.then(_from_long_form)).cached(),
    "An interval, in place of a schedule",
)


def interval_in_label(label: str) -> Millis | None:
    """The interval of a label such as `every 5m`, or None for any other text."""
    if not label.startswith("every "):
        return None
    try:
        return parse_duration(label.removeprefix("every "))
    except InvalidError:
        return None


class IntervalTrigger(Trigger, Calendar):
    """Fires at each multiple of an interval, counted from the Unix epoch."""

    __slots__ = ("interval",)
    field = EVERY_FIELD

    def __init__(self, interval: Millis) -> None:
        self.interval = interval

    @classmethod
    def from_field(cls, value: EveryValue, fields: Mapping[str, Any]) -> IntervalTrigger | None:
        return None if value.from_end else _shared_trigger(value.interval)

    def why_ineffective(self, name: str, value: Any) -> str | None:
        if name == "timezone" and value != "UTC" and self.interval % DAY_MS == 0:
            return "has no effect on every, whose days start in UTC; use schedule for local times"
        return None

    @property
    def label(self) -> str:
        return f"every {format_duration(self.interval)}"

    @classmethod
    def from_label(cls, label: str, timezone: str) -> IntervalTrigger | None:
        interval = interval_in_label(label)
        return None if interval is None else cls(interval)

    @property
    def calendar(self) -> Calendar:
        return self

    def first_after(self, instant: Instant) -> Instant:
        return self.last_until(instant) + self.interval

    def last_until(self, instant: Instant) -> Instant:
        return instant - instant % self.interval

    def count(self, after: Instant, until: Instant) -> int:
        return max(0, until // self.interval - after // self.interval)


# Tasks with the same interval share one trigger.
_shared_trigger = lru_cache(maxsize=256)(IntervalTrigger)
