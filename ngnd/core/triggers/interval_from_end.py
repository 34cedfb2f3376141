"""`every: {interval: 5m, from: end}`: fires an interval after the last run ended."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ngnd.core.timing import Instant, Millis
from ngnd.core.triggers.base import Trigger
from ngnd.core.triggers.interval import EVERY_FIELD, EveryValue, interval_in_label
from ngnd.core.units import format_duration

if TYPE_CHECKING:
    from ngnd.core.run import Run, TaskState

_LABEL_SUFFIX = " from end"


class IntervalFromEndTrigger(Trigger):
    """Fires an interval after the task's last run ended, whatever started that run."""

    __slots__ = ("interval",)
    field = EVERY_FIELD

    def __init__(self, interval: Millis) -> None:
        self.interval = interval

    @classmethod
    def from_field(cls, value: EveryValue, fields: Mapping[str, Any]) -> Trigger | None:
        return cls(value.interval) if value.from_end else None

    def why_ineffective(self, name: str, value: Any) -> str | None:
        if name == "grace":
            return "is about missing a fixed time; counted from the end, a late fire always runs"
        return None

    @property
    def label(self) -> str:
        return f"every {format_duration(self.interval)}{_LABEL_SUFFIX}"

    @classmethod
    def from_label(cls, label: str, timezone: str) -> Trigger | None:
        if not label.endswith(_LABEL_SUFFIX):
            return None
        interval = interval_in_label(label.removesuffix(_LABEL_SUFFIX))
        return None if interval is None else cls(interval)

    def next_fire(self, state: TaskState, *, running: bool) -> Instant | None:
        return None if running else state.cursor + self.interval

    @property
    def gap_after_run_ms(self) -> Millis:
        return self.interval

    @property
    def needs_fleet_state(self) -> bool:
        return True

    def on_run_end(self, state: TaskState, run: Run) -> bool:
        if not run.ended_at:
            return False
        state.cursor = max(state.cursor, run.ended_at)
        return True
