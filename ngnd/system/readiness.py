"""Whether units are active and paths are mount points. Looking starts and mounts nothing."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection, Sequence

from ngnd.core.requirements import Unmet, is_path
from ngnd.system.programs import run_systemd_program

_ACTIVE_STATES = ("active", "reloading", "refreshing")
_MOUNT_POINT_COLUMN = 4


def find_unmet(requirements: Collection[str]) -> dict[str, Unmet]:
    """Those that are not met now. This blocks while systemd answers."""
    unmet = _inactive_units([name for name in requirements if not is_path(name)])
    if paths := set(filter(is_path, requirements)):
        for path in paths - _mount_points():
            unmet[path] = Unmet(f"{path} is not a mount point")
    return unmet


def _mount_points() -> set[str]:
    """From the kernel's table, since a `stat` of a dead network mount would hang."""
    with open("/proc/self/mountinfo", "rb") as table:
        escaped = [line.split(b" ")[_MOUNT_POINT_COLUMN] for line in table]
    return {os.fsdecode(re.sub(rb"\\([0-7]{3})", _octal_byte, path)) for path in escaped}


def _octal_byte(escape: re.Match[bytes]) -> bytes:
    return bytes([int(escape[1], 8)])


def _inactive_units(units: Sequence[str]) -> dict[str, Unmet]:
    """A name that the system does not have may be one of the user's own units."""
    try:
        states = _show(units, "--system")
    except OSError as error:
        return {unit: Unmet(f"systemd does not say if {unit} is active: {error}") for unit in units}
    unknown = [unit for unit, state in states.items() if _is_unknown(state)]
    if os.getuid() != 0:
        with contextlib.suppress(OSError):  # the user may have no manager
            states |= _show(unknown, "--user")
    unmet = {}
    for unit, state in states.items():
        if _is_unknown(state):
            unmet[unit] = Unmet(f"{unit} does not exist")
        elif state["ActiveState"] not in _ACTIVE_STATES:
            problem = f"{unit} is not active ({state['ActiveState']})"
            unmet[unit] = Unmet(problem, is_starting=bool(state.get("Job")))
    return unmet


def _is_unknown(state: dict[str, str]) -> bool:
    return state["LoadState"] == "not-found" and state["ActiveState"] not in _ACTIVE_STATES


def _show(units: Sequence[str], manager: str) -> dict[str, dict[str, str]]:
    """Asks through systemctl, so that it works without PyGObject too. Raises OSError."""
    if not units:
        return {}
    argv = ["systemctl", manager, "show", "--property=LoadState,ActiveState,Job", "--", *units]
    blocks = run_systemd_program(argv).strip().split("\n\n")
    return {
        unit: dict(line.split("=", 1) for line in block.splitlines())
        for unit, block in zip(units, blocks, strict=True)
    }
