"""Following a path as the kernel does, one name at a time."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Generator
from typing import NamedTuple

MAX_LINKS = 40
MAX_STEPS = 256  # each holds a descriptor


class Step(NamedTuple):
    folder: str  # with no link in it
    name: str
    status: os.stat_result | None  # None: the way ends here
    last: bool
    held: str = ""  # a path to this very file, whatever becomes of its name, while the walk lasts

    @property
    def path(self) -> str:
        return os.path.normpath(os.path.join(self.folder, self.name))


def trail(path: str) -> Generator[Step, None, None]:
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
            yield (
                step := Step(here, name, status, not ahead and not is_link, f"/proc/self/fd/{fd}")
            )
            if not is_link:
                here, folder = step.path, fd
                continue
            links += 1
            target = os.readlink("", dir_fd=fd)
            if target.startswith("/"):
                here, folder = "/", top
            ahead += [name for name in reversed(target.split("/")) if name]
