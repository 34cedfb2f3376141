"""Giving one thread another user's access to files, while the rest of the process stays root."""

from __future__ import annotations

import ctypes
import errno
import os
import struct
from collections.abc import Callable
from typing import TypeVar

from ngnd.system import thread_ids
from ngnd.system.accounts import find_group, find_user

_CAPABILITY_VERSION = 0x20080522
# CAP_SETGID and CAP_SETUID, since the C library aborts if one thread cannot follow the others'
# change of ids, and CAP_LEASE, which tells whether a file is open for writing.
_KEPT_CAPABILITIES = 1 << 6 | 1 << 7 | 1 << 28
_CAPABILITY_SETS = struct.Struct("6I")  # effective, permitted and inheritable: low bits, then high

T = TypeVar("T")
_libc = ctypes.CDLL(None, use_errno=True)


def limit_this_thread(user: str | None, group: str | None) -> None:
    """From now on, this thread opens and lists only what a job of this user could.

    It must start no thread or process. Raises OSError or InvalidError if it cannot be done.
    """
    if os.geteuid() != 0 or user is None or (account := find_user(user)).uid == 0:
        return
    gid = account.gid if group is None else find_group(group).gr_gid
    thread_ids.set_groups(account.groups)
    for set_id, wanted in ((_libc.setfsgid, gid), (_libc.setfsuid, account.uid)):
        set_id.restype = ctypes.c_uint
        set_id(ctypes.c_uint(wanted))
        if set_id(ctypes.c_uint(wanted)) != wanted:  # it returns the previous id, never an error
            raise OSError(errno.EPERM, f"cannot read as {user}")
    _drop_effective_capabilities()


def _drop_effective_capabilities() -> None:
    """Or CAP_SYS_PTRACE would still open the way through other processes' links in /proc."""
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION, 0))
    sets = ctypes.create_string_buffer(_CAPABILITY_SETS.size)
    if _libc.capget(header, sets) == 0:
        values = list(_CAPABILITY_SETS.unpack(sets.raw))
        values[0] &= _KEPT_CAPABILITIES
        values[3] = 0
        if _libc.capset(header, _CAPABILITY_SETS.pack(*values)) == 0:
            return
    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def call_as(user: str, group: str | None, function: Callable[[], T]) -> T:
    """Call a function with that user's access to files, and wait for its result."""
    from concurrent.futures import ThreadPoolExecutor  # not at start-up: few schedulers need it

    def call() -> T:
        limit_this_thread(user, group)
        return function()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()
