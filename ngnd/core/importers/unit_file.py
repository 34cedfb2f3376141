"""A systemd unit: which settings its files have, and the values that systemd made of them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

_TRUE = ("1", "yes", "y", "true", "t", "on")
_FALSE = ("0", "no", "n", "false", "f", "off")
INFINITY = (1 << 64) - 1  # as a property's value


class UnitSetting(NamedTuple):
    """One `Name=value` line, as it is written."""

    name: str
    value: str
    file: str
    line: int

    @property
    def is_on(self) -> bool:
        return self.value.lower() in _TRUE

    @property
    def is_off(self) -> bool:
        return self.value.lower() in _FALSE


class Unit(NamedTuple):
    """A loaded unit. Its properties have drop-ins, specifiers, quotes and escapes resolved."""

    name: str
    settings: Mapping[str, list[UnitSetting]]  # by name, each in the order in which it applies
    properties: Mapping[str, Any]  # see org.freedesktop.systemd1(5)

    def last(self, name: str) -> UnitSetting | None:
        return self.settings[name][-1] if name in self.settings else None


def read_settings(files: Mapping[str, str]) -> dict[str, list[UnitSetting]]:
    """The settings of a unit's file and drop-ins, given as the text of each path."""
    settings: dict[str, list[UnitSetting]] = {}
    for path, text in files.items():
        section = ""
        for number, line in _joined_lines(text):
            name, equals, value = (part.strip() for part in line.partition("="))
            if line.startswith("["):
                section = line.strip("[]")
            elif not equals or section not in ("Unit", "Timer", "Service") or name.startswith("X-"):
                continue
            elif value:
                settings.setdefault(name, []).append(UnitSetting(name, value, path, number))
            else:  # an empty value resets the setting
                settings.pop(name, None)
    return settings


def _joined_lines(text: str) -> Iterator[tuple[int, str]]:
    """Each line but comments, with those that continue it, and the number of the first."""
    first, parts = 0, []
    for number, line in enumerate([*re.split(r"\r\n|\r|\n", text), ""], 1):
        line = line.strip()
        if line.startswith(("#", ";")):
            continue
        first = first or number
        is_continued = (len(line) - len(line.rstrip("\\"))) % 2 == 1
        parts.append(line[:-1] if is_continued else line)
        if not is_continued:
            yield first, " ".join(parts)
            first, parts = 0, []
