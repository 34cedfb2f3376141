"""Taking a step's `output` from its stdout."""

from __future__ import annotations

import os

from ngnd.supervisor.output import OutputStream, RunLog

MAX_OUTPUT_BYTES = 4 << 10
_KEPT_BYTES = MAX_OUTPUT_BYTES + 2  # the longest line, with the line ends before and after it


class CapturedStdout(OutputStream):
    """A step's stdout, which goes to the log as usual, and whose last line is also kept."""

    def __init__(self, log: RunLog) -> None:
        super().__init__("stdout", "info", log)
        self._last_bytes = b""

    def feed(self, data: bytes) -> None:
        self._last_bytes = (self._last_bytes + data[-_KEPT_BYTES:])[-_KEPT_BYTES:]
        super().feed(data)

    def last_line(self) -> str:
        """Without its newline. Raises ValueError if it cannot be passed on as a variable."""
        line = self._last_bytes.removesuffix(b"\n").rpartition(b"\n")[2]
        if len(line) > MAX_OUTPUT_BYTES:
            raise ValueError(f"is over {MAX_OUTPUT_BYTES >> 10}K; pass on a file's name instead")
        if b"\0" in line:
            raise ValueError("has a NUL byte, which no variable can hold")
        if self._log.masker.has_secret(line):
            raise ValueError("has a secret, which the history must not hold")
        return os.fsdecode(line)
