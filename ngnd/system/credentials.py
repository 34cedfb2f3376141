"""Process credentials: acting as another user, and the user at a socket's far end."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import struct
import time
from collections.abc import Iterator

from ngnd.core.problem import InvalidError
from ngnd.system import thread_ids
from ngnd.system.accounts import find_group, find_user, own_user

_ACCOUNT_FILES = [path for path in ("/etc/passwd", "/etc/group") if os.path.exists(path)]
_CACHE_S = 60
_UCRED = struct.Struct("iII")
_SO_PEERGROUPS = 59
_MAX_PEER_GROUPS_BYTES = 1024  # the most that Python's getsockopt takes
_NO_LOGIN_UID = 0xFFFFFFFF


def peer_uid(link: socket.socket) -> int:
    return _peer_credentials(link)[1]


def peer_pid(link: socket.socket) -> int:
    """0 if the process is in a namespace that this one cannot see into."""
    return _peer_credentials(link)[0]


def peer_gids(link: socket.socket) -> tuple[int, ...]:
    """The groups that it had when it connected. Of over 256, only the main one is known."""
    gids = [_peer_credentials(link)[2]]
    with contextlib.suppress(OSError):
        packed = link.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, _MAX_PEER_GROUPS_BYTES)
        gids += memoryview(packed).cast("I")
    return tuple(gids)


def peer_login_uid(link: socket.socket) -> int | None:
    """The account that logged in, which sudo and su do not change. None if there is none."""
    pid, uid, _ = _peer_credentials(link)
    with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/loginuid") as file:
        is_same_process = os.fstat(file.fileno()).st_uid == uid  # its pid may have been reused
        if is_same_process and (login_uid := int(file.read())) != _NO_LOGIN_UID:
            return login_uid
    return None


def _peer_credentials(link: socket.socket) -> tuple[int, ...]:
    return _UCRED.unpack(link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size))


def find_credentials(user: str | None, group: str | None) -> Credentials:
    """Cached until the local files change, or for a minute: a look-up may ask a server."""
    change_times = [os.stat(path).st_ctime_ns for path in _ACCOUNT_FILES]
    return _cached_credentials(user, group, (*change_times, time.monotonic() // _CACHE_S))


@functools.lru_cache(16)
def _cached_credentials(user: str | None, group: str | None, cache_key: object) -> Credentials:
    return Credentials(user, group)


class Credentials:
    """The user and groups that a job runs as. Raises LookupError if they cannot be used."""

    def __init__(self, user: str | None, group: str | None) -> None:
        try:
            found = own_user() if user is None else find_user(user)
        except InvalidError as error:
            raise LookupError(f"user: {error}") from None
        default_gid = os.getgid() if user is None else found.gid
        try:
            self.gid = default_gid if group is None else find_group(group).gr_gid
        except InvalidError as error:
            raise LookupError(f"group: {error}") from None
        self.name, self.uid, self.home = found.name, found.uid, found.home
        self._groups: tuple[int, ...] | None = None  # None: no change of user is needed
        if os.getuid() == 0 and (user or group):
            self._groups = found.groups
        elif self.uid != os.getuid() or (group and self.gid != os.getgid()):
            raise LookupError("user: only root can run a job as another user or group")

    @property
    def switches_user(self) -> bool:
        return self._groups is not None

    @property
    def ids(self) -> tuple[int, int, tuple[int, ...]] | None:
        """The user, group and other groups to change to, if a change is needed."""
        return None if self._groups is None else (self.uid, self.gid, tuple(self._groups))

    @contextlib.contextmanager
    def assume(self, *, real_ids: bool = False) -> Iterator[None]:
        """Have the calling thread act as this user.

        With `real_ids`, a program that it starts meanwhile cannot regain root.
        """
        if self._groups is None:
            yield
            return
        (real_gid, effective_gid, saved_gid), groups = os.getresgid(), os.getgroups()
        thread_ids.set_groups(self._groups)
        thread_ids.set_gids(self.gid if real_ids else real_gid, self.gid, saved_gid)
        # The saved id lets this thread return to root. An exec overwrites it.
        thread_ids.set_uids(self.uid if real_ids else 0, self.uid, 0)
        try:
            yield
        finally:
            thread_ids.set_uids(0, 0, 0)
            thread_ids.set_gids(real_gid, effective_gid, saved_gid)
            thread_ids.set_groups(groups)
