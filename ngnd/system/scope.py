"""Transient scopes, through pydbus. All D-Bus work is done on one thread, off the tick's path."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ngnd.system import cgroup

SLICE = "ngn.slice"
SYSTEMD = "org.freedesktop.systemd1"
MANAGER = ("/org/freedesktop/systemd1", f"{SYSTEMD}.Manager")
PATIENCE = 20  # seconds for a reply, and again for the job
PATROL = 3000  # ms
LONGEST_NAME = 200


class Refusal(NamedTuple):
    name: str  # the last word of D-Bus's name for it, or empty if nobody answered
    message: str


Done = Callable[[Refusal | None], None]
Property = int | str | list[str] | list[int]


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


class Manager:
    """The system's systemd for root, else the user's own. Raises OSError if it does not answer."""

    def __init__(self) -> None:
        try:
            import pydbus
            from gi.repository import Gio, GLib
        except ImportError:
            raise OSError("PyGObject is missing; install python3-gi or ngnd[scope]") from None
        self._pydbus, self._gio, self._glib = pydbus, Gio, GLib
        self._context = GLib.MainContext.new()
        self._bus: Any = None
        self._queue: deque[tuple[str, str, str | None, Done]] = deque()
        self._jobs: dict[str, tuple[float, Done]] = {}
        self._patrol: Any = None
        self._subscription: int | None = None
        self._busy = self._closed = False
        self._context.push_thread_default()
        try:
            question = GLib.Variant("(ss)", (MANAGER[1], "ControlGroup"))
            properties = (MANAGER[0], "org.freedesktop.DBus.Properties", "Get")
            answer = self._connection().call_sync(SYSTEMD, *properties, question, None, 0, 25_000)
            self.cgroup: str = answer.unpack()[0]
        except GLib.Error as error:
            raise OSError(f"systemd does not answer on D-Bus: {error.message}") from None
        finally:
            self._context.pop_thread_default()
        threading.Thread(target=self._serve, name="ngn-dbus", daemon=True).start()

    def start_scope(self, unit: str, properties: Mapping[str, Property], done: Done) -> None:
        """`done` is called, on the D-Bus thread, once the processes have been moved."""
        # As text, which GLib parses many times faster than PyGObject packs values.
        pairs = ", ".join(f'("{name}", {_variant(value)})' for name, value in properties.items())
        arguments = f'({json.dumps(unit)}, "fail", [{pairs}], @a(sa(sv)) [])'
        self._ask("StartTransientUnit", arguments, unit, done)

    def kill(self, unit: str, done: Done) -> None:
        self._ask("KillUnit", f'({json.dumps(unit)}, "all", 9)', None, done)

    def stop(self, unit: str) -> None:
        self._ask("StopUnit", f'({json.dumps(unit)}, "replace")', None, lambda _: None)

    def empty_scopes(self) -> set[str]:
        """Ours that have no process. One whose only process died on its way in stays for ever."""
        folder, found = f"{cgroup.ROOT}{self.cgroup}/{SLICE}", set()
        for name in glob.glob("ngn-*.scope", root_dir=folder):
            with contextlib.suppress(OSError):
                if not cgroup.counter(f"{folder}/{name}", "cgroup.events", "populated"):
                    found.add(name)
        return found

    def close(self) -> None:
        self._closed = True
        self._context.wakeup()

    def _ask(self, method: str, arguments: str, job: str | None, done: Done) -> None:
        self._queue.append((method, arguments, job, done))
        self._context.wakeup()

    def _connection(self) -> Any:
        if self._bus is None or self._bus.con.is_closed():
            # Not the shared SystemBus(), which ends the process when the bus restarts.
            self._bus = self._pydbus.connect(_address())
            self._subscription = None
        return self._bus.con

    def _listen(self) -> None:
        """Only while scopes are being made, or every job on the host would wake us."""
        self._busy, connection = True, self._connection()
        if self._subscription is None:
            self._subscription = connection.signal_subscribe(
                SYSTEMD, MANAGER[1], "JobRemoved", MANAGER[0], None, 0, self._job_removed
            )
        if self._patrol is None:
            self._patrol = self._glib.timeout_source_new(PATROL)
            self._patrol.set_callback(self._give_up)
            self._patrol.attach(self._context)

    def _serve(self) -> None:
        self._context.push_thread_default()
        while not self._closed:
            if self._queue:
                self._call(*self._queue.popleft())
            while self._context.iteration(not (self._queue or self._closed)) and not self._closed:
                pass
        if not self._bus.con.is_closed():
            self._bus.con.close()

    def _call(self, method: str, arguments: str, job: str | None, done: Done) -> None:
        """One at a time: PyGObject 3.42 leaks a little for each asynchronous call."""
        try:
            parsed = self._glib.Variant.parse(None, arguments, None, None)
            self._listen()
            self._bus.con.call_sync(SYSTEMD, *MANAGER, method, parsed, None, 0, PATIENCE * 1000)
        except self._glib.Error as error:
            done(self._refusal(error))
            return
        if job is None:
            done(None)
        else:  # the reply comes before the move
            self._jobs[job] = (time.monotonic() + PATIENCE, done)

    def _refusal(self, error: Any) -> Refusal:
        name = self._gio.DBusError.get_remote_error(error) or ""
        return Refusal(name.rpartition(".")[2], error.message.split(f"{name}: ", 1)[-1])

    def _job_removed(self, *signal: Any) -> None:
        details = signal[5]
        unit, result = (details.get_child_value(index).get_string() for index in (2, 3))
        if waiting := self._jobs.pop(unit, None):
            waiting[1](None if result == "done" else Refusal(result, f"its job ended: {result}"))

    def _give_up(self, *_: object) -> bool:
        """A restart of the bus or of systemd may swallow a signal."""
        now, cut_off = time.monotonic(), self._bus.con.is_closed()
        for unit in [unit for unit, (until, _) in self._jobs.items() if cut_off or until < now]:
            self._jobs.pop(unit)[1](Refusal("", "systemd did not report back"))
        busy, self._busy = self._busy or bool(self._jobs), False
        if not busy:
            if self._subscription is not None:
                self._bus.con.signal_unsubscribe(self._subscription)
            self._patrol = self._subscription = None
        return busy


def _address() -> str:
    if os.getuid() == 0:
        return os.environ.get("DBUS_SYSTEM_BUS_ADDRESS", "unix:path=/run/dbus/system_bus_socket")
    return f"unix:path={os.environ.get('XDG_RUNTIME_DIR', f'/run/user/{os.getuid()}')}/bus"
