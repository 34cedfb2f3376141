"""Reading untrusted paths, which may be FIFOs, huge files or links to other users' files."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import stat
from collections.abc import Callable, Iterator

from ngnd.core.problem import InvalidError
from ngnd.system.paths import PathStep, walk_path

MAX_FILE_BYTES = 4 << 20

_READ_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY  # without O_NONBLOCK, a FIFO would hang

# Called with a file's path, status and descriptor, just before the file is read.
FileProbe = Callable[[str, os.stat_result, int], None]


def read_file(
    path: str, probe: FileProbe | None = None, flags: int = 0
) -> tuple[bytes, os.stat_result]:
    fd = os.open(path, _READ_FLAGS | flags)
    try:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            raise InvalidError("is not an ordinary file")
        if probe:
            probe(path, status, fd)
        if status.st_size > MAX_FILE_BYTES:
            raise InvalidError(f"is over {MAX_FILE_BYTES >> 20}M; split it")
        return os.read(fd, status.st_size), status
    finally:
        os.close(fd)


def is_open_for_writing(file: str | int, flags: int = 0) -> bool:
    """Tested by asking for a read lease, which the kernel then refuses. False if unknown."""
    try:
        fd = file if isinstance(file, int) else os.open(file, _READ_FLAGS | flags)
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
def owned_file(path: str) -> Iterator[tuple[PathStep, os.stat_result]]:
    """Resolve a path to a regular file, and keep it open so that it cannot be swapped.

    Every link on the way must belong to root or to the file's owner.
    """
    links: list[tuple[str, int]] = []
    with contextlib.closing(walk_path(path)) as steps:
        for step in steps:
            if not (status := step.status):
                break
            if step.is_link:
                links.append((step.path, status.st_uid))
            elif step.is_last:
                for link, owner in links:
                    if owner not in (0, status.st_uid):
                        message = "is one user's link to another's file; name the file itself"
                        raise InvalidError(f"{link} {message}")
                if not stat.S_ISREG(status.st_mode):
                    raise InvalidError("is not an ordinary file")
                yield step, status
                return
    os.stat(path)  # raises the usual error if the file is missing
    raise InvalidError("changed while it was being read")
