"""Acting as another user, and the marks that a process passes on to its children."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import socket
import struct
import time
from collections.abc import Iterator

from ngnd.core.problem import InvalidError
from ngnd.system.accounts import find_group, find_user, own_user

PR_SET_NAME, PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 15, 36, 38
ACCOUNT_FILES = [path for path in ("/etc/passwd", "/etc/group") if os.path.exists(path)]

_prctl = ctypes.CDLL(None, use_errno=True).prctl
_prctl.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_ulong, ctypes.c_ulong, ctypes.c_ulong)


def prctl(option: int, value: int | bytes) -> None:
    if _prctl(option, value, 0, 0, 0):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def peer_uid(link: socket.socket) -> int:
    uid: int = struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1]
    return uid


def account(user: str | None, group: str | None) -> Account:
    """Remembered until the local files change, or for a minute: a look-up may ask a server."""
    files = [os.stat(path).st_ctime_ns for path in ACCOUNT_FILES]
    return _account(user, group, (*files, time.monotonic() // 60))


@functools.lru_cache(16)
def _account(user: str | None, group: str | None, era: object) -> Account:
    return Account(user, group)


class Account:
    """Whom a job runs as. Raises LookupError for a name that this host does not know."""

    def __init__(self, user: str | None, group: str | None) -> None:
        field = "user"
        try:
            found = own_user() if user is None else find_user(user)
            field, gid = "group", os.getgid() if user is None else found.gid
            self.gid = gid if group is None else find_group(group).gr_gid
        except InvalidError as error:
            raise LookupError(f"{field}: {error}") from None
        self.name, self.uid, self.home = found.name, found.uid, found.home
        self._groups: tuple[int, ...] | None = None  # None: stay who we are
        if os.getuid() == 0 and (user or group):
            self._groups = found.groups
        elif self.uid != os.getuid() or (group and self.gid != os.getgid()):
            raise LookupError("user: only root can run a job as another user or group")

    @contextlib.contextmanager
    def acting(self, *, wholly: bool = False) -> Iterator[None]:
        """Touch files as this user. `wholly` is for starting a program, which keeps no root."""
        if self._groups is None:
            yield
            return
        gids, groups = os.getresgid(), os.getgroups()
        os.setgroups(self._groups)
        os.setresgid(self.gid if wholly else -1, self.gid, -1)
        os.setresuid(self.uid if wholly else -1, self.uid, 0)  # exec overwrites the saved id
        try:
            yield
        finally:
            os.setresuid(0, 0, 0)
            os.setresgid(*gids)
            os.setgroups(groups)
