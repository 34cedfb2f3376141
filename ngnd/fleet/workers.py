"""Telling that a process of this machine has died, and with it the handlers that ran inside it."""

from __future__ import annotations

import fcntl
import os
import random
from functools import cached_property

from ngnd.system.identity import boot_id, process_identity

_MAX_LOCK_OFFSET = (1 << 31) - 2  # so that it fits a 32-bit `off_t`

# By path. They are never closed, since closing any descriptor of a file drops a process's locks.
_lock_files: dict[str, int] = {}


class WorkerLiveness:
    """Names this process for `ngn_fires.worker`, and judges the names of others.

    A process is looked up by its pid. With `lock_path`, each also locks a byte of that file, which
    shows its death to other containers and later boots too. The names are a stored format.
    """

    def __init__(self, lock_path: str | None) -> None:
        self._lock_path = lock_path
        self._process = f"{_pid_namespace()} {os.getpid()} {process_identity(os.getpid())}"

    @cached_property
    def own_name(self) -> str:
        offset = random.SystemRandom().randrange(_MAX_LOCK_OFFSET)
        try:
            if (descriptor := self._open_lock_file()) is None:
                return self._process
            fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, offset)
            return f"{self._process} {os.fstat(descriptor).st_ino} {offset}"
        except OSError:
            return self._process

    def is_known_dead(self, name: str) -> bool:
        """False if it is alive, or out of sight."""
        namespace, pid, identity, *lock = name.split(" ")
        if identity.startswith(boot_id()) and namespace == _pid_namespace():
            return _has_died(int(pid), identity)
        return bool(lock) and self._is_unlocked(*map(int, lock))

    def _is_unlocked(self, inode: int, offset: int) -> bool:
        try:
            descriptor = self._open_lock_file()
            if descriptor is None or os.fstat(descriptor).st_ino != inode:
                return False
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
            fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, offset)
        except OSError:
            return False
        return True

    def _open_lock_file(self) -> int | None:
        if (path := self._lock_path) is None:
            return None
        if path not in _lock_files:
            _lock_files[path] = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        return _lock_files[path]


def _has_died(pid: int, identity: str) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    except PermissionError:  # it is another user's, and /proc may hide it
        return process_identity(pid) not in (None, identity)
    return process_identity(pid) != identity


def _pid_namespace() -> str:
    return str(os.stat("/proc/self/ns/pid").st_ino)
