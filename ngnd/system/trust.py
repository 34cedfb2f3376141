"""Who can change a path, and who can read it."""

from __future__ import annotations

import contextlib
import os
import stat

from ngnd.system.paths import walk_path

TYPE_CHECKING = False  # spares a job that imports a helper the import of typing
if TYPE_CHECKING:
    from ngnd.system.accounts import User


class Author:
    """An account that may change some files, as root may."""

    def __init__(self, name: str, uid: int, private_gid: int | None) -> None:
        self.name = name
        self.uid = uid
        self.private_gid = private_gid  # of a group that has no other member


def path_owner(path: str) -> int:
    """The first uid other than root's that owns something on the way to a path, or else 0."""
    with contextlib.suppress(OSError):
        for step in walk_path(path):
            if step.status and step.status.st_uid != 0:
                return step.status.st_uid
    return 0


def only_root_can_change(path: str, root: int = 0, *, author: Author | None = None) -> str | None:
    """None if so; otherwise why not, with the fix. Raises OSError if the path leads nowhere.

    Every folder and link on the way counts, since whoever can change one can swap what follows.
    `root` is root's uid in this user namespace.
    If that is not 0, root's group cannot be told from others.
    """
    if reason := others_can_change("/", os.stat("/"), root, is_ancestor=True):
        return reason
    for step in walk_path(path if os.path.isabs(path) else os.path.join(os.getcwd(), path)):
        if step.status is None:
            break
        reason = others_can_change(
            step.path, step.status, root, is_ancestor=not step.is_last, author=author
        )
        if reason or step.is_last:
            return reason
    os.stat(path)
    return f"{path} could not be followed to its end"


def others_can_change(
    path: str,
    status: os.stat_result,
    root: int = 0,
    *,
    is_ancestor: bool = False,
    author: Author | None = None,
) -> str | None:
    """The same check for one file or folder. `is_ancestor` marks a folder on the way to it."""
    if author and status.st_uid not in (root, author.uid):
        fix = _command("chown", "-h", author.name, path)
        return f"{path} is not owned by root or {author.name}; run: {fix}"
    if not author and status.st_uid != root:
        return f"{path} is not owned by root; run: {_command('chown', '-h', 'root', path)}"
    mode = status.st_mode
    if stat.S_ISLNK(mode) or (is_ancestor and mode & stat.S_ISVTX):
        return None  # in a sticky folder, nobody else can replace what root owns
    is_trusted_group = root == 0 and status.st_gid in (0, author and author.private_gid)
    by_group = mode & stat.S_IWGRP and (not is_trusted_group or _has_acl(path))
    if by_group or mode & stat.S_IWOTH:
        trusted = f"root and {author.name}" if author else "root"
        fix = _command("chmod", "go-w", path)
        return f"{path} can be changed by others than {trusted}; run: {fix}"
    return None


def _command(*words: str) -> str:
    """Root may paste it into a shell, and another user may have chosen the path."""
    from shlex import join  # not at the top: jobs import this module

    return join(words)


def is_barred(user: User, path: str, wanted: int = os.R_OK) -> bool:
    """Whether the modes along a path plainly deny the user all of `wanted`.

    It stops at the first closed folder, so it tells nothing about what lies inside.
    """
    for step in walk_path(path):
        if user.uid == 0 or not (status := step.status):
            break
        if step.is_link:
            continue
        needed = wanted if step.is_last else os.X_OK
        if not _permission_bits(user, status) & needed:
            return not _has_acl(step.path)
    return False


def _permission_bits(user: User, status: os.stat_result) -> int:
    """The three mode bits that apply to the user: the owner's, the group's or the others'."""
    if status.st_uid == user.uid:
        return (status.st_mode & stat.S_IRWXU) >> 6
    if status.st_gid in user.groups:
        return (status.st_mode & stat.S_IRWXG) >> 3
    return status.st_mode & stat.S_IRWXO


def _has_acl(path: str) -> bool:
    try:
        return "system.posix_acl_access" in os.listxattr(path)
    except OSError:
        return False
