"""Structured entries for the journal, by its native protocol, without ever blocking."""

from __future__ import annotations

import os
import socket
import struct
import time
from collections import deque

SOCKET = "/run/systemd/journal/socket"
ERROR, WARNING, NOTICE, INFO = 3, 4, 5, 6
MAX_WAITING = 100_000  # entries; the oldest go if the journal stays deaf
MAX_FIELD = 32 << 10


def available() -> bool:
    return os.path.exists(SOCKET)


def fields(**values: object) -> bytes:
    """Fields as sent. Each has its length in front, so no value can pose as another field."""
    parts = []
    for name, value in values.items():
        if value is not None:
            data = value if isinstance(value, bytes) else str(value).encode(errors="replace")
            data = data[:MAX_FIELD]
            parts.append(b"%s\n%s%s\n" % (name.encode(), struct.pack("<Q", len(data)), data))
    return b"".join(parts)


def run_fields(key: str, run_id: int, unit: str | None) -> bytes:
    # The journal cannot name the unit of a process that has exited, so each entry says it.
    kind = "OBJECT_SYSTEMD_UNIT" if os.getuid() == 0 else "OBJECT_SYSTEMD_USER_UNIT"
    return fields(SYSLOG_IDENTIFIER=key, NGN_TASK=key, NGN_RUN_ID=run_id, **{kind: unit})


class Journal:
    """While `waiting` is not empty, the journal is busy: call `flush` again soon."""

    def __init__(self) -> None:
        self.waiting: deque[bytes] = deque(maxlen=MAX_WAITING)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)

    def flush(self) -> None:
        try:
            while self.waiting:
                self._socket.sendto(self.waiting[0], SOCKET)
                self.waiting.popleft()
        except (BlockingIOError, ConnectionError, FileNotFoundError):
            pass  # busy, or restarting
        except OSError:
            self.waiting.popleft()

    def close(self, seconds: float) -> None:
        """First wait for the journal to take everything, but not for longer than this."""
        deadline = time.monotonic() + seconds
        self.flush()
        while self.waiting and time.monotonic() < deadline:
            time.sleep(0.002)
            self.flush()
        self.waiting.clear()
        self._socket.close()
