"""A timer's definition while it is being built, and which of the units' settings it has used."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ngnd.core.importers.remarks import ImportRemark
from ngnd.core.importers.unit_file import Unit, UnitSetting
from ngnd.core.units import format_duration


class TimerHost(NamedTuple):
    """What the import of a timer needs to know of this machine."""

    unit_properties: Callable[[str], Mapping[str, Any]]
    read_variables: Callable[[str], Mapping[str, str]]  # of a file; raises InvalidError
    path_exists: Callable[[str], bool]
    is_user: Callable[[str], bool]


class TaskDraft:
    """The fields made so far from a timer and its service, and the remarks on them."""

    def __init__(self, timer: Unit, service: Unit, host: TimerHost) -> None:
        self.timer, self.service, self.host = timer, service, host
        self.fields: dict[str, Any] = {}
        self.remarks: list[ImportRemark] = []
        self.left_out: list[UnitSetting] = []
        self.lost_protections: list[UnitSetting] = []  # which are left out too
        self._used: set[tuple[str, str]] = set()

    def use(self, name: str, unit: Unit | None = None) -> UnitSetting | None:
        """The last line with this name, by default of the service. It now counts as dealt with."""
        unit = unit or self.service
        self._used.add((unit.name, name))
        return unit.last(name)

    def value(self, name: str, property_name: str | None = None) -> Any:
        """What systemd made of a setting of the service, or None if its files do not have it."""
        return self.service.properties.get(property_name or name) if self.use(name) else None

    def unused(self) -> Iterator[UnitSetting]:
        for unit in (self.timer, self.service):
            for name, lines in unit.settings.items():
                if (unit.name, name) not in self._used:
                    yield lines[-1]

    def remark(self, setting: UnitSetting, text: str) -> None:
        self.remarks.append(ImportRemark(setting.file, setting.line, f"{setting.name}: {text}"))

    def leave_out(self, setting: UnitSetting, advice: str = "") -> None:
        self.left_out.append(setting)
        self.remark(setting, f"not carried over; {advice}" if advice else "not carried over")

    def lose_protection(self, setting: UnitSetting) -> None:
        self.left_out.append(setting)
        self.lost_protections.append(setting)
        self.remark(setting, "not carried over, and the job may depend on it or be confined by it")


def duration(microseconds: int) -> str:
    return format_duration(max(1, microseconds // 1000))
