"""The kernel's session keyring, which a process shares with all that it starts. See keyrings(7)."""

from __future__ import annotations

import errno
import sys

from ngnd.system.libc import syscall

# The number of keyctl(2), by the start of the interpreter's platform triplet.
_KEYCTL_NUMBERS = {
    "x86_64": 250,
    "i386": 288,
    "arm": 311,
    "powerpc": 271,
    "s390": 280,
    "mips64": 5241,
}
_GENERIC_KEYCTL_NUMBER = 219  # AArch64, RISC-V, LoongArch and every later architecture
_JOIN_SESSION_KEYRING = 1

_TRIPLET: str = getattr(sys.implementation, "_multiarch", "")
_KEYCTL = next(
    (number for prefix, number in _KEYCTL_NUMBERS.items() if _TRIPLET.startswith(prefix)),
    _GENERIC_KEYCTL_NUMBER,
)


def join_new_session_keyring() -> None:
    """Give the calling thread an empty one. Where keyrings cannot be used, do nothing."""
    try:
        syscall(_KEYCTL, _JOIN_SESSION_KEYRING, None)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EPERM):  # as containers answer
            raise
