"""Copying a run's output to the journal."""

from __future__ import annotations

import time

from ngnd.core.terminal_text import without_colours
from ngnd.supervisor.lines import MAX_ROW_BYTES, character_boundary
from ngnd.system import journal

PRIORITIES = {"info": journal.INFO, "warning": journal.WARNING, "error": journal.ERROR}

# Below journald's own rate limit, which drops entries without saying so.
_WINDOW_S = 30
_MAX_LINES_PER_WINDOW = 5000
_MAX_BYTES_PER_WINDOW = 2 << 20
_CLOSE_TIMEOUT_S = 2


class JournalOutput:
    """Queues a journal entry for each line of a run's output, up to a rate limit."""

    def __init__(self, run_fields: bytes) -> None:
        self.journal: journal.Journal | None = None  # opened for the first entry
        self._run_fields = run_fields
        self._step_field = b""
        self._window_end = 0.0
        self._lines_left = self._bytes_left = 0
        self._suppressed = False

    def set_step(self, name: str | None) -> None:
        self._step_field = journal.fields(NGN_STEP=name) if name else b""

    def wants_lines(self) -> bool:
        """False while the rate limit holds. Call this before each `add_lines`."""
        if (now := time.monotonic()) > self._window_end:
            self._window_end = now + _WINDOW_S
            self._lines_left, self._bytes_left = _MAX_LINES_PER_WINDOW, _MAX_BYTES_PER_WINDOW
            self._suppressed = False
        return not self._suppressed

    def add_lines(self, stream: str, status: str, data: bytes) -> None:
        if b"\x1b" in data:
            plain = without_colours(data.decode(errors="surrogateescape"))
            data = plain.encode(errors="surrogateescape")
        start = 0
        while start < len(data) and not self._suppressed:
            if self._lines_left == 0 or self._bytes_left < 0:
                self._suppressed = True
                notice = f"too much output: no more of it goes to the journal for {_WINDOW_S}s"
                self.add_entry("ngn", "warning", notice.encode())
                return
            limit = start + MAX_ROW_BYTES
            stop = data.find(b"\n", start, limit) + 1 or character_boundary(data, limit)
            self.add_entry(stream, status, data[start:stop].removesuffix(b"\n"))
            self._lines_left -= 1
            self._bytes_left -= stop - start
            start = stop

    def add_entry(self, stream: str, status: str, line: bytes) -> None:
        """Queue one entry, whatever the rate."""
        self.journal = self.journal or journal.Journal()
        entry = journal.fields(MESSAGE=line, PRIORITY=PRIORITIES[status], NGN_STREAM=stream)
        self.journal.waiting.append(self._run_fields + self._step_field + entry)

    def close(self) -> None:
        if self.journal:
            self.journal.close(_CLOSE_TIMEOUT_S)
