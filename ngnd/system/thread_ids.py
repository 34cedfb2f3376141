"""The user and groups of one thread.

The kernel keeps them for each thread. The C library's functions, and so those of `os`, apply a
change to every thread: they signal each of the others, and wait until it has been scheduled.
"""

from __future__ import annotations

import errno
import os
import struct
from collections.abc import Sequence

from ngnd.system.libc import syscall, syscall_number

# On 32-bit architectures, these are the calls that take 32-bit ids.
_SETGROUPS = syscall_number(
    {"x86_64": 116, "i386": 206, "arm": 206, "powerpc": 81, "s390": 206}
    | {"mips64": 5114, "mipsel": 4081},
    generic=159,
)
_SETRESGID = syscall_number(
    {"x86_64": 119, "i386": 210, "arm": 210, "powerpc": 169, "s390": 210}
    | {"mips64": 5117, "mipsel": 4190},
    generic=149,
)
_SETRESUID = syscall_number(
    {"x86_64": 117, "i386": 208, "arm": 208, "powerpc": 164, "s390": 208}
    | {"mips64": 5115, "mipsel": 4185},
    generic=147,
)


def set_groups(groups: Sequence[int]) -> None:
    syscall(_SETGROUPS, len(groups), struct.pack(f"{len(groups)}I", *groups))
    _confirm(set(os.getgroups()) == set(groups))


def set_gids(real: int, effective: int, saved: int) -> None:
    syscall(_SETRESGID, real, effective, saved)
    _confirm(os.getresgid() == (real, effective, saved))


def set_uids(real: int, effective: int, saved: int) -> None:
    syscall(_SETRESUID, real, effective, saved)
    _confirm(os.getresuid() == (real, effective, saved))


def _confirm(has_changed: bool) -> None:
    """On an architecture that is not listed here, the number may be another call's."""
    if not has_changed:
        raise OSError(errno.ENOSYS, f"cannot act as another user on {os.uname().machine}")
