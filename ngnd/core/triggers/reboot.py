"""`schedule: "@reboot"`: fires once per boot."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from ngnd.core.triggers.base import Trigger
from ngnd.core.triggers.cron import SCHEDULE_FIELD, is_only

if TYPE_CHECKING:
    from ngnd.core.run import RunCause, TaskState

_LABEL = "@reboot"


class RebootTrigger(Trigger):
    """Fires once per boot. A task that is added later first fires at the next boot."""

    __slots__ = ()
    field = SCHEDULE_FIELD
    implied_fields: ClassVar[Mapping[str, object]] = {"each_host": True}
    must_remember = "the last boot"

    @classmethod
    def from_field(cls, value: tuple[str, ...], fields: Mapping[str, Any]) -> Trigger | None:
        return cls() if is_only(_LABEL, value) else None

    def why_ineffective(self, name: str, value: Any) -> str | None:
        if name == "each_host" and not value:
            return "is always true for @reboot; leave it out"
        return None

    @property
    def label(self) -> str:
        return _LABEL

    @classmethod
    def from_label(cls, label: str, timezone: str) -> Trigger | None:
        return cls() if label == _LABEL else None

    def describe(self) -> str:
        return "once per boot"

    def on_load(self, state: TaskState, boot: str, *, new_boot: bool) -> RunCause | None:
        last_boot, state.boot = state.boot, boot
        if last_boot != boot and (last_boot or new_boot):
            return "reboot"
        return None
