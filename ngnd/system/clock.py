"""The wall clock, and a timer on it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
import time

_TFD_TIMER_ABSTIME = 1
_TFD_TIMER_CANCEL_ON_SET = 2
_FAR_FUTURE_NS = 1 << 62  # only an armed timerfd reports that the clock was set

_libc = ctypes.CDLL(None, use_errno=True)
# Where `long` has 32 bits, the C library has a second function for times after January 2038.
if hasattr(_libc, "__timerfd_settime64"):
    _timerfd_settime, _ITIMERSPEC = _libc["__timerfd_settime64"], struct.Struct("4q")
else:
    _timerfd_settime, _ITIMERSPEC = _libc.timerfd_settime, struct.Struct("4l")
_BITS_IN_SECONDS = _ITIMERSPEC.size // 4 * 8
_MAX_SECONDS = (1 << (_BITS_IN_SECONDS - 1)) - 1


def now() -> int:
    """Milliseconds since the epoch."""
    return time.time_ns() // 1_000_000


def offset() -> int:
    """The wall clock less the monotonic one, in ms. Only a step or a suspend changes it."""
    return (time.time_ns() - time.monotonic_ns()) // 1_000_000


def time_suspended() -> int:
    """How long the host has been suspended since it booted, in ms."""
    return round((time.clock_gettime(time.CLOCK_BOOTTIME) - time.monotonic()) * 1000)


class Alarm:
    """A timerfd that becomes readable at a given time, on a clock step, and after a suspend."""

    def __init__(self) -> None:
        self.fd: int = _libc.timerfd_create(time.CLOCK_REALTIME, os.O_NONBLOCK | os.O_CLOEXEC)
        if self.fd < 0:
            raise OSError(ctypes.get_errno(), "timerfd_create")

    def set(self, at_ns: int | None) -> None:
        at_ns = _FAR_FUTURE_NS if at_ns is None else min(at_ns, _FAR_FUTURE_NS)
        seconds, nanoseconds = divmod(max(1, at_ns), 10**9)  # zero would disarm it
        when = _ITIMERSPEC.pack(0, 0, min(seconds, _MAX_SECONDS), nanoseconds)
        # This fails with ECANCELED after a clock step that has not been read, but still arms.
        _timerfd_settime(self.fd, _TFD_TIMER_ABSTIME | _TFD_TIMER_CANCEL_ON_SET, when, None)

    def clear(self) -> None:
        with contextlib.suppress(OSError):  # ECANCELED: the clock was set
            os.read(self.fd, 8)

    def close(self) -> None:
        os.close(self.fd)
