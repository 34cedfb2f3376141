"""From the daemon's settings to its folders, its lock on them and its parts' configuration."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator

from ngnd.api.client import ControlClient, DaemonDownError
from ngnd.api.messages import HandOverRequest, StatusRequest
from ngnd.core.locations import SERVICE_DATA
from ngnd.core.problem import InvalidError, RefusedError
from ngnd.core.settings import Settings
from ngnd.executor.specs import ExecutorConfig
from ngnd.scheduler.config import StorageConfig
from ngnd.scheduler.state_dir import StateDir
from ngnd.system import journal
from ngnd.system.accounts import find_group
from ngnd.system.sqlite import MEMORY

HISTORY_READERS_GROUP = "adm"
HAND_OVER_TIMEOUT_S = 30  # for another scheduler to finish starting or stopping
_REQUEST_TIMEOUT_S = 5
_LOCK_RETRY_INTERVAL_S = 0.05


def open_state_dir(settings: Settings) -> StateDir:
    """Create the folders that the daemon writes to."""
    locations = settings.locations
    if locations.root is None:
        if os.getuid() != 0:
            raise RefusedError("the service runs as root; for a project, give --root DIR")
        for folder in (os.path.dirname(locations.state), locations.runtime, SERVICE_DATA):
            os.makedirs(folder, 0o755, exist_ok=True)
    elif not os.path.isdir(locations.root):
        raise RefusedError(f"there is no folder {locations.root}")
    state_dir = StateDir(locations.state, spools=_spool_dir(settings), enforce_private=True)
    if settings.db_path != MEMORY:
        os.makedirs(os.path.dirname(settings.db_path), 0o755, exist_ok=True)
    return state_dir


def lock_state_dir(state_dir: StateDir, socket_path: str, *, on_demand: bool) -> None:
    """Become the only scheduler here. An on-demand one is asked to hand over to a regular one."""
    deadline = time.monotonic() + HAND_OVER_TIMEOUT_S
    client = ControlClient(socket_path)
    while not state_dir.try_lock():
        try:
            other = client.send(StatusRequest(), _REQUEST_TIMEOUT_S)
            if on_demand or other.schedule is not False:
                raise RefusedError(f"a scheduler is already running here, as pid {other.pid}")
            client.send(HandOverRequest(), _REQUEST_TIMEOUT_S)
        except DaemonDownError:  # it is starting or stopping
            if time.monotonic() > deadline:
                raise RefusedError(f"another scheduler holds {state_dir.path}") from None
        time.sleep(_LOCK_RETRY_INTERVAL_S)


@contextlib.contextmanager
def history_link(settings: Settings) -> Iterator[None]:
    """Show commands where the history is, whatever becomes of the settings file meanwhile."""
    link = settings.locations.history_link
    with contextlib.suppress(OSError):
        os.unlink(link)
    if settings.db_path != settings.locations.history:
        with contextlib.suppress(OSError):  # as on a full disk; commands then read the settings
            os.symlink(settings.db_path, link)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.unlink(link)


def storage_config(settings: Settings, state_dir: StateDir, executor_name: str) -> StorageConfig:
    reader_gid = None
    if settings.locations.root is None:
        with contextlib.suppress(InvalidError):
            reader_gid = find_group(HISTORY_READERS_GROUP).gr_gid
    return StorageConfig(
        state_dir=state_dir,
        history_path=settings.db_path,
        executor_name=executor_name,
        reader_gid=reader_gid,
    )


def executor_config(settings: Settings) -> ExecutorConfig:
    locations = settings.locations
    is_service = locations.root is None
    hidden = (os.path.dirname(locations.state), SERVICE_DATA) if is_service else (locations.state,)
    handlers = None
    if settings.handlers:
        handlers = (settings.handlers, locations.root or locations.definitions)
    return ExecutorConfig(
        spools=_spool_dir(settings),
        journal=journal.available(),
        inherit_env=not is_service,
        env_file=settings.env_file,
        definitions=locations.definitions,
        project=locations.root,
        data_root=SERVICE_DATA if is_service else None,
        hidden=hidden,
        handlers=handlers,
    )


def _spool_dir(settings: Settings) -> str:
    return os.path.join(settings.locations.state, "spool")
