"""Waking a thread that is blocked in poll(2)."""

from __future__ import annotations

import contextlib
import os
import threading


class Wakeup:
    """A descriptor for one thread to poll. Other threads use it to wake that one, or to stop it."""

    def __init__(self) -> None:
        self.fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self.is_stopped = False
        self._lock = threading.Lock()  # so that nothing writes to a closed descriptor

    def wake(self, *, stop: bool = False) -> None:
        """Make `fd` readable. After a stop, this does nothing."""
        with self._lock:
            if not self.is_stopped:
                self.is_stopped = stop
                os.eventfd_write(self.fd, 1)

    def clear(self) -> None:
        """The thread calls this before it looks for work, so that it misses no wake-up."""
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self.fd)

    def close(self) -> None:
        with self._lock:
            self.is_stopped = True
            os.close(self.fd)
