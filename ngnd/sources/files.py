"""Reading files that somebody else may have turned into anything."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import stat
from collections.abc import Callable, Iterator

from ngnd.core.problem import InvalidError
from ngnd.system.paths import Step, walk_path

MAX_FILE = 4 << 20

_READ = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY  # or opening a FIFO would hang

Probe = Callable[[str, os.stat_result, int], None]  # is given a file's path, status and descriptor


def read_file(
    path: str, probe: Probe | None = None, flags: int = 0
) -> tuple[bytes, os.stat_result]:
    fd = os.open(path, _READ | flags)
    try:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            raise InvalidError("is not an ordinary file")
        if probe:
            probe(path, status, fd)
        if status.st_size > MAX_FILE:
            raise InvalidError(f"is over {MAX_FILE >> 20}M; split it")
        return os.read(fd, status.st_size), status
    finally:
        os.close(fd)


def is_open_for_writing(file: str | int) -> bool:
    """The kernel grants no read lease on such a file. False if it will not say."""
    try:
        fd = file if isinstance(file, int) else os.open(file, _READ)
    except OSError:
        return False
    try:
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)  # a broken lease would send a fatal SIGIO
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        if fd is not file:
            os.close(fd)
    return False


def why_unreadable(error: Exception) -> str:
    if isinstance(error, InvalidError):
        return str(error)
    if isinstance(error, OSError):
        return f"cannot be read: {error.strerror or type(error).__name__}"
    return f"cannot be read, because of a fault in ngnd ({type(error).__name__}); please report it"


@contextlib.contextmanager
def owned_file(path: str) -> Iterator[tuple[Step, os.stat_result]]:
    """The ordinary file that a path leads to, held, unless a third party's link chose it."""
    links: list[tuple[str, int]] = []
    with contextlib.closing(walk_path(path)) as steps:
        for step in steps:
            if not (status := step.status):
                break
            if step.is_link:
                links.append((step.path, status.st_uid))
            elif step.last:
                if link := next((at for at, uid in links if uid not in (0, status.st_uid)), None):
                    message = "is one user's link to another's file; name the file itself"
                    raise InvalidError(f"{link} {message}")
                if not stat.S_ISREG(status.st_mode):
                    raise InvalidError("is not an ordinary file")
                yield step, status
                return
    os.stat(path)
    raise InvalidError("changed while it was being read")
