"""The host's users and groups, by name or number. Unknown ones raise InvalidError."""

from __future__ import annotations

import grp
import os
import pwd
from typing import NamedTuple

from ngnd.core.problem import InvalidError


class User(NamedTuple):
    """An account, with the ids of all its groups."""

    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str


def find_user(name: str) -> User:
    try:
        user = pwd.getpwuid(int(name)) if name.isdecimal() else pwd.getpwnam(name)
    except (KeyError, OverflowError):
        raise InvalidError(f"there is no user {name[:40]}; add it, then `ngn reload`") from None
    groups = tuple(os.getgrouplist(user.pw_name, user.pw_gid))
    return User(user.pw_name, user.pw_uid, user.pw_gid, groups, user.pw_dir)


def is_user(name: str) -> bool:
    """Whether an account has this name. A number is not a name."""
    try:
        return find_user(name).name == name
    except InvalidError:
        return False


def own_user() -> User:
    """The user that this process runs as. A container's user may have no account."""
    uid, gid = os.getuid(), os.getgid()
    try:
        return find_user(str(uid))
    except InvalidError:
        return User(str(uid), uid, gid, (gid,), os.environ.get("HOME", "/"))


def find_group(name: str) -> grp.struct_group:
    try:
        return grp.getgrgid(int(name)) if name.isdecimal() else grp.getgrnam(name)
    except (KeyError, OverflowError):
        raise InvalidError(f"there is no group {name[:40]}; add it, then `ngn reload`") from None
