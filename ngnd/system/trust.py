"""Who can change a path, and who can read it."""

from __future__ import annotations

import os
import stat

from ngnd.system.paths import walk_path

TYPE_CHECKING = False  # spares a job that imports a helper the import of typing
if TYPE_CHECKING:
    from ngnd.system.accounts import User


def only_root_can_change(path: str, root: int = 0) -> str | None:
    """None if so; otherwise why not, with the fix. Raises OSError if the path leads nowhere.

    Every folder and link on the way counts, since whoever can change one can swap what follows.
    `root` is its number here. If that is not 0, root's group cannot be told from others.
    """
    if reason := others_can_change("/", os.stat("/"), root, passing=True):
        return reason
    for step in walk_path(path if os.path.isabs(path) else os.path.join(os.getcwd(), path)):
        if step.status is None:
            break
        reason = others_can_change(step.path, step.status, root, passing=not step.last)
        if reason or step.last:
            return reason
    os.stat(path)
    return f"{path} could not be followed to its end"


def others_can_change(
    path: str, status: os.stat_result, root: int = 0, *, passing: bool = False
) -> str | None:
    """The same for one file or folder alone. `passing` is for a folder on the way to another."""
    if status.st_uid != root:
        return f"{path} is not owned by root; run: chown -h root {path}"
    mode = status.st_mode
    if stat.S_ISLNK(mode) or (passing and mode & stat.S_ISVTX):
        return None  # in a sticky folder, nobody else can replace what root owns
    by_group = mode & stat.S_IWGRP and (root != 0 or status.st_gid != 0 or _has_acl(path))
    if by_group or mode & stat.S_IWOTH:
        return f"{path} can be changed by others than root; run: chmod go-w {path}"
    return None


def is_barred(user: User, path: str, wanted: int = os.R_OK) -> bool:
    """Whether the modes along a path plainly deny the user all of `wanted`.

    It stops at the first closed folder, so it tells nothing about what lies inside.
    """
    for step in walk_path(path):
        if user.uid == 0 or not (status := step.status):
            break
        if step.is_link:
            continue
        shift = 6 if status.st_uid == user.uid else 3 if status.st_gid in user.groups else 0
        if not status.st_mode >> shift & (wanted if step.last else os.X_OK):
            return not _has_acl(step.path)
    return False


def _has_acl(path: str) -> bool:
    try:
        return "system.posix_acl_access" in os.listxattr(path)
    except OSError:
        return False
