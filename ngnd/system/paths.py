"""Following a path as the kernel does, one name at a time."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Generator

_MAX_LINKS = 40
_MAX_STEPS = 256  # each holds a descriptor


class PathStep:
    """One name that is looked up while a path is resolved.

    `folder` is a path without links. `status` is None if the look-up failed, which ends the walk.
    """

    def __init__(self, folder: str, name: str, fd: int | None, final: bool) -> None:
        self.folder, self.name = folder, name
        self.path = os.path.normpath(os.path.join(folder, name))
        self.fd_path = f"/proc/self/fd/{fd}"  # opens this same file, until the walk ends
        self.status = None if fd is None else os.fstat(fd)
        self.is_link = self.status is not None and stat.S_ISLNK(self.status.st_mode)
        self.is_last = final and not self.is_link


def walk_path(path: str) -> Generator[PathStep, None, None]:
    """Each name that is looked up on the way to a full path, through all links.

    It holds each folder open, so that none can be swapped for a link along the way.
    """
    folder_path, link_count = "/", 0
    names_left = [name for name in reversed(path.split("/")) if name]
    with contextlib.ExitStack() as opened:

        def look_up(name: str, folder_fd: int | None) -> int:
            fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder_fd)
            opened.callback(os.close, fd)
            return fd

        root_fd = folder_fd = look_up("/", None)
        for _ in range(_MAX_STEPS):
            if not names_left or link_count > _MAX_LINKS:
                return
            name = names_left.pop()
            try:
                fd = look_up(name, folder_fd)
            except OSError:
                yield PathStep(folder_path, name, None, not names_left)
                return
            step = PathStep(folder_path, name, fd, not names_left)
            yield step
            if not step.is_link:
                folder_path, folder_fd = step.path, fd
                continue
            link_count += 1
            target = os.readlink("", dir_fd=fd)
            if target.startswith("/"):
                folder_path, folder_fd = "/", root_fd
            names_left += [name for name in reversed(target.split("/")) if name]
