"""`schedule: "30 2 * * *"`: fires at the times of a cron expression."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from ngnd.core.cron.description import describe
from ngnd.core.cron.expression import Cron, parse_cron
from ngnd.core.cron.fields import MACROS, MAX_EXPRESSION_CHARS
from ngnd.core.definitions import values as v
from ngnd.core.triggers.base import Trigger, TriggerField


def _read_schedule(raw: object, handwritten: bool) -> str:
    return " ".join(v.text(raw, limit=MAX_EXPRESSION_CHARS).split())


SCHEDULE_FIELD = TriggerField(
    "schedule",
    v.ValueType(_read_schedule, v.LINE.schema),
    "A cron expression, @reboot or @manual",
    aliases=("expression", "timing"),
)
_STARTS_AS_CRON = re.compile(r"[0-9*]")


class CronTrigger(Trigger):
    """Fires at the times that a cron expression names, in a time zone."""

    __slots__ = ("_calendar", "expression", "timezone")
    field = SCHEDULE_FIELD

    def __init__(self, expression: str, timezone: str = "UTC") -> None:
        self.expression = expression
        self.timezone = timezone
        self._calendar: Cron | None = None

    @classmethod
    def from_field(cls, value: str, fields: Mapping[str, Any]) -> CronTrigger:
        return _validated(value, fields.get("timezone", "UTC"))

    @property
    def label(self) -> str:
        return self.expression

    @classmethod
    def from_label(cls, label: str, timezone: str) -> CronTrigger | None:
        if _STARTS_AS_CRON.match(label) or label.lower() in MACROS:
            return cls(label, timezone)
        return None

    def describe(self) -> str:
        words = describe(self.expression)
        return words if self.timezone == "UTC" else f"{words} ({self.timezone})"

    @property
    def calendar(self) -> Cron:
        # Parsed on first use: a list of thousands of tasks needs only their words.
        if self._calendar is None:
            self._calendar = parse_cron(self.expression, self.timezone)
        return self._calendar

    def _identity(self) -> object:
        return self.expression, self.timezone


@lru_cache(maxsize=4096)
def _validated(expression: str, timezone: str) -> CronTrigger:
    """Cached, so that tasks with the same schedule share one trigger."""
    trigger = CronTrigger(expression, timezone)
    trigger._calendar = parse_cron(expression, timezone)
    return trigger
