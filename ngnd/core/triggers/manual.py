"""`schedule: "@manual"`: never fires by itself."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ngnd.core.triggers.base import Trigger
from ngnd.core.triggers.cron import SCHEDULE_FIELD, is_only

_LABEL = "@manual"


class ManualTrigger(Trigger):
    """Never fires: the task runs only when somebody asks for it."""

    __slots__ = ()
    can_be_given_params = True
    field = SCHEDULE_FIELD

    @classmethod
    def from_field(cls, value: tuple[str, ...], fields: Mapping[str, Any]) -> Trigger | None:
        return cls() if is_only(_LABEL, value) else None

    @property
    def label(self) -> str:
        return _LABEL

    @classmethod
    def from_label(cls, label: str, timezone: str) -> Trigger | None:
        return cls() if label == _LABEL else None

    def describe(self) -> str:
        return "only when triggered"
