"""Asking this host's systemd about its timers and their services."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from ngnd.core.importers.unit_file import Unit, read_settings
from ngnd.core.problem import InvalidError, RefusedError
from ngnd.system.programs import run_systemd_program

_UNIT_PATH = "/org/freedesktop/systemd1/unit/"
_GET_ALL = ("org.freedesktop.DBus.Properties", "GetAll", "s", "")
_UNIT_NAME = re.compile(r"[\w:.\\@-]{1,250}\.[a-z]+", re.ASCII)


def timers_in_use() -> list[str]:
    """The timers that are running, or that will be after the next boot."""
    listing = ["list-units", "--all", "--plain", "--full", "--no-legend", "--type=timer"]
    names = [line.split()[0] for line in _ask("systemctl", *listing).splitlines() if line]
    files = _ask("systemctl", "list-unit-files", "--full", "--no-legend", "--type=timer")
    names += [line.split()[0] for line in files.splitlines() if line.split()[1:2] == ["enabled"]]
    instances = {name for name in names if name.endswith(".timer") and "@." not in name}
    return sorted(name for name in instances if is_in_use(properties_of(name)))


def is_in_use(timer: Mapping[str, Any]) -> bool:
    return bool(timer["ActiveState"] == "active" or timer["UnitFileState"] == "enabled")


@cache
def properties_of(name: str) -> dict[str, Any]:
    """Asking makes systemd read the unit if it has not, but starts nothing."""
    escaped = re.sub(r"^[0-9]|[^A-Za-z0-9]", lambda found: f"_{ord(found[0]):02x}", name)
    call = ("call", "org.freedesktop.systemd1", _UNIT_PATH + escaped, *_GET_ALL)
    reply = json.loads(_ask("busctl", "--json=short", *call))
    return {key: variant["data"] for key, variant in reply["data"][0].items()}


def load_unit(name: str) -> Unit:
    """Raises InvalidError if systemd could not run it as its files now stand."""
    if not _UNIT_NAME.fullmatch(name):
        raise InvalidError("this is not a unit's name; `systemctl list-timers --all` has those")
    if "@." in name:
        raise InvalidError(f"this is a template; name an instance: {name.replace('@.', '@NAME.')}")
    properties = properties_of(name)
    if properties["LoadState"] == "not-found":
        raise InvalidError(f"there is no {name}; see `systemctl list-timers --all`")
    if properties["LoadState"] != "loaded":
        raise InvalidError(f"{name} is {properties['LoadState']}; see `systemctl status {name}`")
    if properties["NeedDaemonReload"]:
        raise InvalidError(f"the files of {name} have changed; run `systemctl daemon-reload`")
    files = {}
    for path in (properties["FragmentPath"], *properties["DropInPaths"]):
        try:
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                files[path] = file.read()
        except OSError as error:
            raise InvalidError(f"{path}: {error.strerror}") from None
    return Unit(properties["Id"], read_settings(files), properties)


def _ask(*argv: str) -> str:
    try:
        return run_systemd_program(argv)
    except OSError as error:
        raise RefusedError(f"cannot ask systemd about its timers: {error}") from None
