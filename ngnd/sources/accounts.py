"""The host's users, and what they may read."""

from __future__ import annotations

import grp
import os
import pwd
import stat
from typing import NamedTuple

from ngnd.core.problem import InvalidError
from ngnd.sources.files import trail


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str


def find_user(name: str) -> Account:
    try:
        user = pwd.getpwuid(int(name)) if name.isdecimal() else pwd.getpwnam(name)
    except (KeyError, OverflowError):
        raise InvalidError(f"there is no user {name[:40]}; add it, then `ngn reload`") from None
    groups = tuple(os.getgrouplist(user.pw_name, user.pw_gid))
    return Account(user.pw_name, user.pw_uid, user.pw_gid, groups, user.pw_dir)


def find_group(name: str) -> grp.struct_group:
    try:
        return grp.getgrgid(int(name)) if name.isdecimal() else grp.getgrnam(name)
    except (KeyError, OverflowError):
        raise InvalidError(f"there is no group {name[:40]}; add it, then `ngn reload`") from None


def is_barred(account: Account, path: str, wanted: int = os.R_OK) -> bool:
    """Whether the modes along a path plainly deny the user all of `wanted`.

    It stops at the first closed folder, so it tells nothing about what lies inside.
    """
    for folder, name, status, last in trail(path):
        if account.uid == 0 or status is None:
            break
        if stat.S_ISLNK(status.st_mode):
            continue
        shift = 6 if status.st_uid == account.uid else 3 if status.st_gid in account.groups else 0
        if not status.st_mode >> shift & (wanted if last else os.X_OK):
            return not _has_acl(os.path.join(folder, name))
    return False


def _has_acl(path: str) -> bool:
    try:
        return "system.posix_acl_access" in os.listxattr(path)
    except OSError:
        return False
