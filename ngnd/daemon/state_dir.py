"""Setting up a scheduler's folders, and making sure that it is the only one there."""

from __future__ import annotations

import contextlib
import fcntl
import grp
import os
import time
from collections.abc import Callable

from ngnd.core.locations import SERVICE_DATA
from ngnd.core.problem import RefusedError
from ngnd.core.settings import Settings
from ngnd.core.text import printable
from ngnd.executor.specs import ExecutorConfig
from ngnd.store.history import HistoryFile
from ngnd.system import control, journal
from ngnd.system.sqlite import MEMORY

READERS = "adm"
HAND_OVER = 30  # seconds for an on-demand scheduler to make way


def lock_state_dir(settings: Settings, *, on_demand: bool) -> int:
    """Make the folders and lock them. The lock lasts until the returned descriptor is closed."""
    locations = settings.locations
    if locations.root is None:
        if os.getuid() != 0:
            raise RefusedError("the service runs as root; for a project, give --root DIR")
        for folder in (os.path.dirname(locations.state), locations.runtime, SERVICE_DATA):
            os.makedirs(folder, 0o755, exist_ok=True)
    elif not os.path.isdir(locations.root):
        raise RefusedError(f"there is no folder {locations.root}")
    for folder in (locations.state, _spools(settings)):
        os.makedirs(folder, 0o700, exist_ok=True)
    if settings.db_path != MEMORY:
        os.makedirs(os.path.dirname(settings.db_path), 0o755, exist_ok=True)
    lock = os.open(locations.state, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    if os.fstat(lock).st_uid != os.getuid():
        raise RefusedError(f"{locations.state} is another user's; run the scheduler as that user")
    os.fchmod(lock, 0o700)
    deadline = time.monotonic() + HAND_OVER
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return lock
        try:
            other = control.ask(locations.socket, {"op": "status"}, timeout=5)
            if on_demand or other["schedule"] is not False:
                raise RefusedError(f"a scheduler is already running here, as pid {other['pid']}")
            control.ask(locations.socket, {"op": "hand_over"}, timeout=5)
        except control.DaemonDownError:  # it is starting or stopping
            if time.monotonic() > deadline:
                raise RefusedError(f"another scheduler holds {locations.state}") from None
        time.sleep(0.05)


def posting(settings: Settings, health_errors: Callable[[], list[str]]) -> Callable[[], list[str]]:
    """`troubles`, which now also leaves its answer for readers who may not use the socket."""
    posted: list[str] | None = None

    def post() -> list[str]:
        nonlocal posted
        if (lines := health_errors()) != posted:
            with contextlib.suppress(OSError), open(settings.locations.health_errors, "w") as file:
                file.write(printable("\n".join(lines)))
                posted = lines
        return lines

    return health_errors if settings.locations.root else post  # a project has no other readers


def _spools(settings: Settings) -> str:
    return os.path.join(settings.locations.state, "spool")


def history_file(settings: Settings, host: str, executor: str) -> HistoryFile:
    group = None
    if settings.locations.root is None:
        with contextlib.suppress(KeyError):
            group = grp.getgrnam(READERS).gr_gid
    return HistoryFile(path=settings.db_path, host=host, executor=executor, group=group)


def executor_config(settings: Settings) -> ExecutorConfig:
    locations = settings.locations
    service = locations.root is None
    return ExecutorConfig(
        spools=_spools(settings),
        journal=journal.available(),
        inherit_env=not service,
        env_file=settings.env_file,
        definitions=locations.definitions,
        data_root=SERVICE_DATA if service else None,
        hidden=(os.path.dirname(locations.state), SERVICE_DATA) if service else (locations.state,),
        handlers=(settings.handlers, locations.root or locations.definitions)
        if settings.handlers
        else None,
    )
