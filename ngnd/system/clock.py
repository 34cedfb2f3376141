"""The wall clock, and an alarm on it that also rings when the clock is set or the host wakes."""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
import time

ABSOLUTE, CANCEL_ON_SET = 1, 2
FAR = 1 << 62  # ns: an alarm must be armed to hear of clock steps

_libc = ctypes.CDLL(None, use_errno=True)
_TIMER = struct.Struct("4l")


def now() -> int:
    return time.time_ns() // 1_000_000


def offset() -> int:
    """The wall clock less the monotonic one, in ms. Only a step or a suspend changes it."""
    return (time.time_ns() - time.monotonic_ns()) // 1_000_000


class Alarm:
    def __init__(self) -> None:
        self.fd: int = _libc.timerfd_create(time.CLOCK_REALTIME, os.O_NONBLOCK | os.O_CLOEXEC)
        if self.fd < 0:
            raise OSError(ctypes.get_errno(), "timerfd_create")

    def set(self, at_ns: int | None) -> None:
        when = _TIMER.pack(0, 0, *divmod(FAR if at_ns is None else max(1, min(at_ns, FAR)), 10**9))
        # This fails with ECANCELED after an unheard step, yet arms all the same.
        _libc.timerfd_settime(self.fd, ABSOLUTE | CANCEL_ON_SET, when, None)

    def clear(self) -> None:
        with contextlib.suppress(OSError):  # ECANCELED: the clock was set
            os.read(self.fd, 8)

    def close(self) -> None:
        os.close(self.fd)
