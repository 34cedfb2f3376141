"""`after: [a, b]`: fires when other tasks have succeeded."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ngnd.core.definitions import values as v
from ngnd.core.definitions.keys import KEY
from ngnd.core.triggers.base import Trigger, TriggerField

_LABEL_PREFIX = "after "


class AfterTrigger(Trigger):
    """Fires once every upstream task has succeeded in one round: see core/rounds.py."""

    __slots__ = ("keys",)
    can_be_given_params = True
    field = TriggerField(
        "after",
        v.one_or_many(KEY).then(v.not_empty),
        "Tasks that must all succeed first, in place of a schedule",
    )

    def __init__(self, keys: tuple[str, ...]) -> None:
        self.keys = keys

    @classmethod
    def from_field(cls, value: tuple[str, ...], fields: Mapping[str, Any]) -> Trigger:
        return cls(value)

    @property
    def label(self) -> str:
        return _LABEL_PREFIX + ", ".join(self.keys)

    @classmethod
    def from_label(cls, label: str, timezone: str) -> Trigger | None:
        """A key that itself has ", " in it comes back as two, which gives the same words."""
        if not label.startswith(_LABEL_PREFIX):
            return None
        return cls(tuple(label.removeprefix(_LABEL_PREFIX).split(", ")))

    @property
    def upstream(self) -> tuple[str, ...]:
        return self.keys

    @property
    def needs_fleet_state(self) -> bool:
        return len(self.keys) > 1

    def _identity(self) -> object:
        return self.keys
