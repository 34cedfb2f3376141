"""`calendar: Mon..Fri 09:00`: fires at the times of systemd's `OnCalendar` expressions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ngnd.core.cron.description import describe_fields
from ngnd.core.cron.on_calendar import parse_on_calendar
from ngnd.core.cron.union import union_of
from ngnd.core.timing import Calendar, Instant
from ngnd.core.triggers.base import Trigger, TriggerField
from ngnd.core.triggers.cron import EXPRESSION_SEPARATOR, EXPRESSIONS, parse_each

_LABEL_PREFIX = "calendar "


class OnCalendarTrigger(Trigger):
    """Fires at the times that any of its expressions names. Each may end in a zone of its own."""

    __slots__ = ("_calendar", "_parts", "expressions", "timezone")
    field = TriggerField("calendar", EXPRESSIONS, "One or more of systemd's OnCalendar expressions")

    def __init__(self, expressions: tuple[str, ...], timezone: str = "UTC") -> None:
        self.expressions = expressions
        self.timezone = timezone
        self._parts = parse_each(parse_on_calendar, expressions, timezone)
        self._calendar = union_of(self._parts)

    @classmethod
    def from_field(cls, value: tuple[str, ...], fields: Mapping[str, Any]) -> OnCalendarTrigger:
        return cls(value, fields.get("timezone", "UTC"))

    def warnings(self, now: Instant) -> Iterator[str]:
        for part in self._parts:
            if part.first_after(now) is None:
                yield f"{part.expression!r} has no fire left"

    @property
    def label(self) -> str:
        return _LABEL_PREFIX + EXPRESSION_SEPARATOR.join(self.expressions)

    @classmethod
    def from_label(cls, label: str, timezone: str) -> OnCalendarTrigger | None:
        if not label.startswith(_LABEL_PREFIX):
            return None
        return cls(tuple(label.removeprefix(_LABEL_PREFIX).split(EXPRESSION_SEPARATOR)), timezone)

    def describe(self) -> str:
        has_one_zone = self.zone is not None
        return "; and ".join(
            describe_fields(part.fields) + ("" if has_one_zone else f" ({part.timezone})")
            for part in self._parts
        )

    @property
    def zone(self) -> str | None:
        zones = {part.timezone for part in self._parts}
        return zones.pop() if len(zones) == 1 else None

    @property
    def calendar(self) -> Calendar:
        return self._calendar

    def _identity(self) -> object:
        return self.expressions, self.timezone
