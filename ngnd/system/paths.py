"""Following a path as the kernel does, one name at a time."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Generator

MAX_LINKS = 40
MAX_STEPS = 256  # each holds a descriptor


class Step:
    """`folder` has no link in it. Without a `status`, the way ends here."""

    def __init__(self, folder: str, name: str, fd: int | None, final: bool) -> None:
        self.folder, self.name = folder, name
        self.path = os.path.normpath(os.path.join(folder, name))
        self.held = f"/proc/self/fd/{fd}"  # this very file, for as long as the walk lasts
        self.status = None if fd is None else os.fstat(fd)
        self.is_link = self.status is not None and stat.S_ISLNK(self.status.st_mode)
        self.last = final and not self.is_link


def walk_path(path: str) -> Generator[Step, None, None]:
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
            yield (step := Step(here, name, fd, not ahead))
            if not step.is_link:
                here, folder = step.path, fd
                continue
            links += 1
            target = os.readlink("", dir_fd=fd)
            if target.startswith("/"):
                here, folder = "/", top
            ahead += [name for name in reversed(target.split("/")) if name]
