"""Transient scopes, through pydbus. Only the methods that say so wait for systemd."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
from collections.abc import Mapping
from typing import Any

from ngnd.core.requirements import MAX_UNIT_CHARS
from ngnd.system import cgroup

SLICE = "ngn.slice"
ROOT_SLICE = "-.slice"
_SYSTEMD_OBJECT = ("org.freedesktop.systemd1", "/org/freedesktop/systemd1")
_MANAGER_INTERFACE = "org.freedesktop.systemd1.Manager"
_PROPERTIES_INTERFACE = "org.freedesktop.DBus.Properties"
_REPLY_TIMEOUT_MS = 20_000
_MAX_KEY_CHARS = 200  # of the escaped key in a unit's name
# The names of a BusError which mean that systemd was not reached, so that a retry may work.
UNREACHABLE_ERRORS = (
    "",
    "NoReply",
    "ServiceUnknown",
    "NameHasNoOwner",
    "Disconnected",
    "LimitsExceeded",
    "TimedOut",
    "Timeout",
)

Property = int | str | list[str] | list[int]


class BusError(Exception):
    """A D-Bus call failed."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name  # the last word of D-Bus's name for it, or empty if nobody answered


def unit_name(key: str, *numbers: int) -> str:
    """`ngn-<key>-<run id>.scope`, with the key as systemd-escape would have it."""
    escaped = _escape(key)
    escaped = re.sub(r"\\x?.?$", "", escaped[:_MAX_KEY_CHARS])  # drop an escape that was cut in two
    return "-".join(("ngn", escaped, *map(str, numbers))) + ".scope"


def mount_unit_name(path: str) -> str | None:
    """The unit of a mount point. None if the name would be longer than systemd allows."""
    name = f"{_escape(path.lstrip('/') or '/')}.mount"
    return name if len(name) <= MAX_UNIT_CHARS else None


def _escape(text: str) -> str:
    return re.sub(rb"^\.|[^\w:./]", _hex_escape, text.encode()).decode().replace("/", "-")


def _hex_escape(match: re.Match[bytes]) -> bytes:
    return b"\\x%02x" % ord(match[0])


def _variant(value: Property) -> str:
    """A value in GVariant's text format."""
    if isinstance(value, int):
        return f"<uint64 {min(value, 1 << 62)}>"
    if isinstance(value, list) and isinstance(value[0], int):
        return f"<@au {json.dumps(value)}>"
    return f"<{json.dumps(value, ensure_ascii=False)}>"


def _start_unit_arguments(unit: str, properties: Mapping[str, Property]) -> str:
    pairs = ", ".join(f'("{name}", {_variant(value)})' for name, value in properties.items())
    return f'({json.dumps(unit)}, "fail", [{pairs}], @a(sa(sv)) [])'


class SystemdManager:
    """A D-Bus client of the system's systemd for root, and otherwise of the user's own.

    Creating one raises OSError if systemd does not answer.
    """

    def __init__(self) -> None:
        try:
            import pydbus
            from gi.repository import Gio, GLib
        except ImportError:
            raise OSError("PyGObject is missing; install python3-gi or ngnd[scope]") from None
        self._pydbus, self._gio, self._glib = pydbus, Gio, GLib
        self._bus: Any = None
        try:
            reply = self._call(
                "Get", f'("{_MANAGER_INTERFACE}", "ControlGroup")', _PROPERTIES_INTERFACE
            )
        except BusError as error:
            raise OSError(f"systemd does not answer on D-Bus: {error}") from None
        self.cgroup: str = reply.unpack()[0]
        root = cgroup.ROOT + self.cgroup
        self._slice_folders = {SLICE: f"{root}/{SLICE}", ROOT_SLICE: root}

    def request_scope(self, unit: str, properties: Mapping[str, Property]) -> None:
        """Errors are not reported: use `scope_contains` to see whether it worked."""
        self._send("StartTransientUnit", _start_unit_arguments(unit, properties))

    def scope_contains(self, unit: str, pid: int, slice_name: str = SLICE) -> bool:
        folder = f"{self._slice_folders[slice_name]}/{unit}"
        try:
            return str(pid) in cgroup.read(folder, "cgroup.procs").split()
        except OSError:
            return False

    def start_scope(self, unit: str, properties: Mapping[str, Property]) -> None:
        """Waits until systemd accepts the request, which is before it moves the process."""
        self._call("StartTransientUnit", _start_unit_arguments(unit, properties))

    def units_with_jobs(self) -> set[str]:
        """Waits for the reply, by which time systemd has read all earlier requests."""
        return {job[1] for job in self._call("ListJobs", "()").unpack()[0]}

    def kill(self, unit: str) -> None:
        """Sends KILL to all of a unit's processes, and waits for the reply."""
        self._call("KillUnit", f'({json.dumps(unit)}, "all", 9)')

    def stop(self, unit: str) -> None:
        self._send("StopUnit", f'({json.dumps(unit)}, "replace")')

    def empty_scopes(self) -> set[str]:
        """Our scopes with no process. systemd keeps one whose process died before the move."""
        found = set()
        for folder in self._slice_folders.values():
            for name in glob.glob("ngn-*.scope", root_dir=folder):
                with contextlib.suppress(OSError):
                    if not cgroup.read_counter(f"{folder}/{name}", "cgroup.events", "populated"):
                        found.add(name)
        return found

    def close(self) -> None:
        self._bus.con.close(None, None)

    def _send(self, method: str, arguments: str) -> None:
        """Call a method without asking for a reply."""
        # The callback is an explicit None. PyGObject 3.42 leaks a little for each real one, and
        # 3.50 for each that is omitted.
        parsed = self._parse(arguments)
        self._bus.con.call(
            *_SYSTEMD_OBJECT, _MANAGER_INTERFACE, method, parsed, None, 0, -1, None, None
        )

    def _call(self, method: str, arguments: str, interface: str = _MANAGER_INTERFACE) -> Any:
        try:
            if self._bus is None or self._bus.con.is_closed():
                self._connect()
            parsed = self._parse(arguments)
            return self._bus.con.call_sync(
                *_SYSTEMD_OBJECT, interface, method, parsed, None, 0, _REPLY_TIMEOUT_MS
            )
        except self._glib.Error as error:
            name = self._gio.DBusError.get_remote_error(error) or ""
            message = error.message.split(f"{name}: ", 1)[-1]
            raise BusError(name.rpartition(".")[2], message) from None

    def _connect(self) -> None:
        if self._bus:  # with no GLib loop to let go of it, its socket would stay open
            with contextlib.suppress(self._glib.Error):
                self._bus.con.get_stream().close()
        # Not the shared SystemBus(), which ends the process when the bus restarts.
        self._bus = self._pydbus.connect(_bus_address())

    def _parse(self, arguments: str) -> Any:
        """GLib parses text many times faster than PyGObject packs values."""
        return self._glib.Variant.parse(None, arguments, None, None)


def _bus_address() -> str:
    if os.getuid() == 0:
        return os.environ.get("DBUS_SYSTEM_BUS_ADDRESS", "unix:path=/run/dbus/system_bus_socket")
    return f"unix:path={os.environ.get('XDG_RUNTIME_DIR', f'/run/user/{os.getuid()}')}/bus"
