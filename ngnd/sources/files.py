"""Reading files that somebody else may have turned into anything."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import stat
from collections.abc import Iterator
from typing import NamedTuple

from ngnd.core.problem import InvalidError
from ngnd.system.trust import MAX_LINKS

MAX_FILE = 4 << 20

_READ = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY  # or opening a FIFO would hang


def read_file(path: str) -> tuple[bytes, os.stat_result]:
    fd = os.open(path, _READ)
    try:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            raise InvalidError("is not an ordinary file")
        if status.st_size > MAX_FILE:
            raise InvalidError(f"is over {MAX_FILE >> 20}M; split it")
        return os.read(fd, status.st_size), status
    finally:
        os.close(fd)


def is_open_for_writing(path: str) -> bool:
    """The kernel grants no read lease on such a file. False if it will not say."""
    try:
        fd = os.open(path, _READ)
    except OSError:
        return False
    try:
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)  # a broken lease would send a fatal SIGIO
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    finally:
        os.close(fd)
    return False


def why_unreadable(error: Exception) -> str:
    if isinstance(error, InvalidError):
        return str(error)
    if isinstance(error, OSError):
        return f"cannot be read: {error.strerror or type(error).__name__}"
    return f"cannot be read, because of a fault in ngnd ({type(error).__name__}); please report it"


MAX_STEPS = 256  # each holds a descriptor


class Step(NamedTuple):
    folder: str  # with no link in it
    name: str
    status: os.stat_result | None  # None: the way ends here
    last: bool


def trail(path: str) -> Iterator[Step]:
    """Each name that is looked up on the way to a full path, through all links.

    It holds each folder open, so that none can be swapped for a link along the way.
    """
    here, links = "/", 0
    ahead = [name for name in reversed(path.split("/")) if name]
    with contextlib.ExitStack() as opened:

        def look_up(name: str, folder: int | None) -> int:
            fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
            opened.callback(os.close, fd)
            return fd

        top = folder = look_up("/", None)
        for _ in range(MAX_STEPS):
            if not ahead or links > MAX_LINKS:
                return
            name = ahead.pop()
            try:
                fd = look_up(name, folder)
            except OSError:
                yield Step(here, name, None, not ahead)
                return
            status = os.fstat(fd)
            is_link = stat.S_ISLNK(status.st_mode)
            yield Step(here, name, status, not ahead and not is_link)
            if not is_link:
                here, folder = os.path.normpath(os.path.join(here, name)), fd
                continue
            links += 1
            target = os.readlink("", dir_fd=fd)
            if target.startswith("/"):
                here, folder = "/", top
            ahead += [name for name in reversed(target.split("/")) if name]


def owned_file(path: str) -> tuple[str, os.stat_result]:
    """A file's real path and status, unless a third party's link chose it."""
    steps = list(trail(path))
    end = steps[-1]
    if end.status is None or not end.last:
        os.stat(path)
        raise InvalidError("changed while it was being read")
    for folder, name, status, _ in steps:
        if status and stat.S_ISLNK(status.st_mode) and status.st_uid not in (0, end.status.st_uid):
            link = os.path.join(folder, name)
            raise InvalidError(f"{link} is one user's link to another's file; name the file itself")
    return os.path.join(end.folder, end.name), end.status
