"""Transient scopes, through pydbus. Only the methods that say so wait for systemd."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
from collections.abc import Mapping
from typing import Any

from ngnd.system import cgroup

SLICE = "ngn.slice"
SYSTEMD = ("org.freedesktop.systemd1", "/org/freedesktop/systemd1")
MANAGER, PROPERTIES = "org.freedesktop.systemd1.Manager", "org.freedesktop.DBus.Properties"
PATIENCE = 20_000  # ms for a reply
LONGEST_NAME = 200
AWAY = ("", "NoReply", "ServiceUnknown", "NameHasNoOwner", "Disconnected", "LimitsExceeded",
        "TimedOut", "Timeout")  # fmt: skip

Property = int | str | list[str] | list[int]


class BusError(Exception):
    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name  # the last word of D-Bus's name for it, or empty if nobody answered


def unit_name(key: str, *numbers: int) -> str:
    """`ngn-<key>-<run id>.scope`, with the key as systemd-escape would have it."""
    escaped = re.sub(rb"^\.|[^\w:./]", lambda odd: b"\\x%02x" % odd[0][0], key.encode()).decode()
    escaped = re.sub(r"\\x?.?$", "", escaped.replace("/", "-")[:LONGEST_NAME])
    return "-".join(("ngn", escaped, *map(str, numbers))) + ".scope"


def _variant(value: Property) -> str:
    if isinstance(value, int):
        return f"<uint64 {min(value, 1 << 62)}>"
    numbers = isinstance(value, list) and isinstance(value[0], int)
    return f"<{'@au ' * numbers}{json.dumps(value, ensure_ascii=False)}>"


def _scope(unit: str, properties: Mapping[str, Property]) -> str:
    pairs = ", ".join(f'("{name}", {_variant(value)})' for name, value in properties.items())
    return f'({json.dumps(unit)}, "fail", [{pairs}], @a(sa(sv)) [])'


class Manager:
    """The system's systemd for root, else the user's own. Raises OSError if it does not answer."""

    def __init__(self) -> None:
        try:
            import pydbus
            from gi.repository import Gio, GLib
        except ImportError:
            raise OSError("PyGObject is missing; install python3-gi or ngnd[scope]") from None
        self._pydbus, self._gio, self._glib = pydbus, Gio, GLib
        self._bus: Any = None
        try:
            answer = self._call("Get", f'("{MANAGER}", "ControlGroup")', PROPERTIES)
        except BusError as error:
            raise OSError(f"systemd does not answer on D-Bus: {error}") from None
        self.cgroup: str = answer.unpack()[0]
        self._slice = f"{cgroup.ROOT}{self.cgroup}/{SLICE}"

    def ask_for_scope(self, unit: str, properties: Mapping[str, Property]) -> None:
        """A refusal goes unheard: see whether the scope `holds` its process."""
        self._tell("StartTransientUnit", _scope(unit, properties))

    def holds(self, unit: str, pid: int) -> bool:
        try:
            return str(pid) in cgroup.read(f"{self._slice}/{unit}", "cgroup.procs").split()
        except OSError:
            return False

    def start_scope(self, unit: str, properties: Mapping[str, Property]) -> None:
        """Waits for systemd's consent, which comes before the move."""
        self._call("StartTransientUnit", _scope(unit, properties))

    def busy_units(self) -> set[str]:
        """Waits, so systemd has by then read all that it was asked before."""
        return {job[1] for job in self._call("ListJobs", "()").unpack()[0]}

    def kill(self, unit: str) -> None:
        """Waits."""
        self._call("KillUnit", f'({json.dumps(unit)}, "all", 9)')

    def stop(self, unit: str) -> None:
        self._tell("StopUnit", f'({json.dumps(unit)}, "replace")')

    def empty_scopes(self) -> set[str]:
        """Ours that have no process. One whose only process died on its way in stays for ever."""
        found = set()
        for name in glob.glob("ngn-*.scope", root_dir=self._slice):
            with contextlib.suppress(OSError):
                if not cgroup.counter(f"{self._slice}/{name}", "cgroup.events", "populated"):
                    found.add(name)
        return found

    def close(self) -> None:
        self._bus.con.close(None, None)

    def _tell(self, method: str, arguments: str) -> None:
        # PyGObject leaks a little for each callback in 3.42, and for each left unsaid in 3.50.
        parsed = self._parse(arguments)
        self._bus.con.call(*SYSTEMD, MANAGER, method, parsed, None, 0, -1, None, None)

    def _call(self, method: str, arguments: str, interface: str = MANAGER) -> Any:
        try:
            if self._bus is None or self._bus.con.is_closed():
                self._connect()
            parsed = self._parse(arguments)
            return self._bus.con.call_sync(*SYSTEMD, interface, method, parsed, None, 0, PATIENCE)
        except self._glib.Error as error:
            name = self._gio.DBusError.get_remote_error(error) or ""
            message = error.message.split(f"{name}: ", 1)[-1]
            raise BusError(name.rpartition(".")[2], message) from None

    def _connect(self) -> None:
        if self._bus:  # with no GLib loop to let go of it, its socket would stay open
            with contextlib.suppress(self._glib.Error):
                self._bus.con.get_stream().close()
        # Not the shared SystemBus(), which ends the process when the bus restarts.
        self._bus = self._pydbus.connect(_address())

    def _parse(self, arguments: str) -> Any:
        """GLib parses text many times faster than PyGObject packs values."""
        return self._glib.Variant.parse(None, arguments, None, None)


def _address() -> str:
    if os.getuid() == 0:
        return os.environ.get("DBUS_SYSTEM_BUS_ADDRESS", "unix:path=/run/dbus/system_bus_socket")
    return f"unix:path={os.environ.get('XDG_RUNTIME_DIR', f'/run/user/{os.getuid()}')}/bus"
