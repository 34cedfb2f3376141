"""The kernel's session keyring, which a process shares with all that it starts. See keyrings(7)."""

from __future__ import annotations

import errno

from ngnd.system.libc import syscall, syscall_number

_KEYCTL = syscall_number(
    {"x86_64": 250, "i386": 288, "arm": 311, "powerpc": 271, "s390": 280, "mips64": 5241},
    generic=219,
)
_JOIN_SESSION_KEYRING = 1


def join_new_session_keyring() -> None:
    """Give the calling thread an empty one. Where keyrings cannot be used, do nothing."""
    try:
        syscall(_KEYCTL, _JOIN_SESSION_KEYRING, None)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EPERM):  # as containers answer
            raise
