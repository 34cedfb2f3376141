"""Structured entries for the journal, by its native protocol, without ever blocking."""

from __future__ import annotations

import os
import socket
import struct
import time
from collections import deque

SOCKET = "/run/systemd/journal/socket"
ERROR, WARNING, NOTICE, INFO = 3, 4, 5, 6
MAX_WAITING_ENTRIES = 100_000  # beyond this, the oldest are dropped
_MAX_FIELD_BYTES = 32 << 10
_CLOSE_RETRY_S = 0.002


def available() -> bool:
    return os.path.exists(SOCKET)


def fields(**values: object) -> bytes:
    """Encode an entry's fields. Each is prefixed with its length, so none can pose as another."""
    parts = []
    for name, value in values.items():
        if value is not None:
            data = value if isinstance(value, bytes) else str(value).encode(errors="replace")
            data = data[:_MAX_FIELD_BYTES]
            parts.append(b"%s\n%s%s\n" % (name.encode(), struct.pack("<Q", len(data)), data))
    return b"".join(parts)


def run_fields(key: str, run_id: int, unit: str | None) -> bytes:
    """The fields that every entry about a run has."""
    # The journal cannot name the unit of a process that has exited, so each entry says it.
    unit_field = "OBJECT_SYSTEMD_UNIT" if os.getuid() == 0 else "OBJECT_SYSTEMD_USER_UNIT"
    return fields(SYSLOG_IDENTIFIER=key, NGN_TASK=key, NGN_RUN_ID=run_id, **{unit_field: unit})


class Journal:
    """A queue of entries for journald. Append to `waiting`, and `flush` until it is empty."""

    def __init__(self) -> None:
        self.waiting: deque[bytes] = deque(maxlen=MAX_WAITING_ENTRIES)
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

    def close(self, timeout_s: float) -> None:
        """Send the remaining entries for up to `timeout_s`, then drop what is left."""
        deadline = time.monotonic() + timeout_s
        self.flush()
        while self.waiting and time.monotonic() < deadline:
            time.sleep(_CLOSE_RETRY_S)
            self.flush()
        self.waiting.clear()
        self._socket.close()
