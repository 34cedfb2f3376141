"""Whether a path is one that only root can change."""

from __future__ import annotations

import os
import stat

MAX_LINKS = 40


def only_root_can_change(path: str) -> str | None:
    """None if so; otherwise why not, with the fix. Raises OSError if the path leads nowhere.

    Every folder and link on the way counts, since whoever can change one can swap what follows.
    """
    here, links = "/", 0
    ahead = os.path.join(os.getcwd(), path).split("/")[::-1]
    while ahead:
        step = os.path.normpath(os.path.join(here, ahead.pop()))
        status = os.lstat(step)
        if reason := others_can_change(step, status, passing=any(ahead)):
            return reason
        if not stat.S_ISLNK(status.st_mode):
            here = step
        elif (links := links + 1) > MAX_LINKS:
            return f"{step} is a loop of links"
        else:
            target = os.readlink(step)
            here = "/" if target.startswith("/") else here
            ahead += target.split("/")[::-1]
    return None


def others_can_change(path: str, status: os.stat_result, *, passing: bool = False) -> str | None:
    """The same for one file or folder alone. `passing` is for a folder on the way to another."""
    if status.st_uid != 0:
        return f"{path} is not owned by root; run: chown -h root {path}"
    mode = status.st_mode
    if stat.S_ISLNK(mode) or (passing and mode & stat.S_ISVTX):
        return None  # in a sticky folder, nobody else can replace what root owns
    by_group = mode & stat.S_IWGRP and (
        status.st_gid != 0 or "system.posix_acl_access" in os.listxattr(path)
    )
    if by_group or mode & stat.S_IWOTH:
        return f"{path} can be changed by others than root; run: chmod go-w {path}"
    return None
