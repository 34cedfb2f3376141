"""Whether units are active and paths are mount points. Looking starts and mounts nothing."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
from collections.abc import Collection, Sequence

from ngnd.core.requirements import Unmet, is_path

_ACTIVE_STATES = ("active", "reloading", "refreshing")
_SYSTEMCTL_TIMEOUT_S = 20
_MOUNT_POINT_COLUMN = 4
_BUS_VARIABLES = ("XDG_RUNTIME_DIR", "DBUS_SYSTEM_BUS_ADDRESS", "DBUS_SESSION_BUS_ADDRESS")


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
    # Not NOTIFY_SOCKET, to which systemctl would report its exit status as the daemon's.
    env = {name: os.environ[name] for name in _BUS_VARIABLES if name in os.environ}
    try:
        done = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            env=env,
            timeout=_SYSTEMCTL_TIMEOUT_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise OSError(f"no answer in {_SYSTEMCTL_TIMEOUT_S}s") from None
    blocks = done.stdout.strip().split("\n\n")
    if done.returncode or len(blocks) != len(units):
        raise OSError(done.stderr.partition("\n")[0])
    return {
        unit: dict(line.split("=", 1) for line in block.splitlines())
        for unit, block in zip(units, blocks, strict=True)
    }
