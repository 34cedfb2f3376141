"""A run's log: its head and tail for the history, and a copy for the journal."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from ngnd.supervisor.mask import Masker
from ngnd.system import clock, journal

if TYPE_CHECKING:
    from ngnd.core.messages import Message

LONGEST_ROW = 16 << 10
SINGLE_ROWS = 2000  # after this many, lines that come together share a row
ROW_COST = 16  # the least that a row counts for, which bounds their number
MAX_REMARKS = 100
LONGEST_TAIL = 1100 << 10  # all that the default limit keeps
# Per half minute. journald's own limit is higher, and drops entries without a word.
JOURNAL_LINES, JOURNAL_BYTES, JOURNAL_WINDOW = 5000, 2 << 20, 30
PRIORITIES = {"info": journal.INFO, "warning": journal.WARNING, "error": journal.ERROR}


class Stream:
    """Cuts one pipe's bytes into whole lines, with the secrets masked."""

    def __init__(self, name: str, status: str, output: Output) -> None:
        self.name, self._status, self._output = name, status, output
        self.opening = b""  # its first bytes, which may be a launcher's complaint
        self._held = self._partial = b""

    def feed(self, data: bytes) -> None:
        safe, self._held = self._output.masker.stream(self._held + data if self._held else data)
        self.opening = self.opening or safe[:1000]
        data = self._partial + safe if self._partial else safe
        cut = data.rfind(b"\n") + 1
        if len(data) - cut > LONGEST_ROW:
            cut = _boundary(data, len(data) - 1)
        self._partial = data[cut:]
        if cut:
            self._output.add(self.name, self._status, data[:cut])

    def close(self) -> None:
        if rest := self._partial + self._output.masker.whole(self._held):
            self._output.add(self.name, self._status, rest)
        self._held = self._partial = b""


class Output:
    def __init__(self, limit: int, record: Callable[[Message], None], tags: bytes | None) -> None:
        self.masker = Masker()
        self.journal: journal.Journal | None = None
        self._record, self._tags = record, tags
        self._head_left, self._tail_room = limit // 2, limit - limit // 2
        self._tail: deque[tuple[str, str, int, bytes]] = deque()
        self._tail_size = self._left_out = self._rows = self._remarks = 0
        self._kept: deque[str] = deque()  # the last rows, for alerts
        self._kept_size = 0
        self._window_end, self._lines_left, self._bytes_left = 0.0, 0, 0

    def add(self, stream: str, status: str, data: bytes) -> None:
        """Whole lines, already masked."""
        now = clock.now()
        if self._tags:
            self._to_journal(stream, status, data)
        if self._head_left > 0:
            cut = len(data)
            if cut > self._head_left:
                cut = data.rfind(b"\n", 0, self._head_left) + 1
                if not cut and data.find(b"\n", 0, LONGEST_ROW) < 0:  # only a long line is split
                    cut = _boundary(data, self._head_left)
                self._tail_room += self._head_left - cut
            self._head_left -= max(len(data), ROW_COST)
            self._keep(stream, status, now, data[:cut])
            data = data[cut:]
        if data:
            self._tail.append((stream, status, now, data))
            self._tail_size += max(len(data), ROW_COST)
            while self._tail_size - max(len(self._tail[0][3]), ROW_COST) >= self._tail_room:
                dropped = len(self._tail.popleft()[3])
                self._tail_size -= max(dropped, ROW_COST)
                self._left_out += dropped
                if not self._tail:
                    break

    def remark(self, status: str, text: str) -> None:
        """Something of our own to say. It is kept even when the job has used up its room."""
        if (count := self._remarks + 1) > MAX_REMARKS:
            return
        self._remarks, data = count, self.masker.text(text).encode() + b"\n"
        if self._tags:
            self._entry("ngn", status, data[:-1])
        if self._head_left > 0:
            self._keep("ngn", status, clock.now(), data)
        else:
            self._tail.append(("ngn", status, clock.now(), data))
            self._tail_size += max(len(data), ROW_COST)
            self._tail_room += len(data)

    def close(self, characters: int) -> str:
        """Keep the tail, and return the end of all that was kept."""
        if self._tail and (over := self._tail_size - self._tail_room) > 0:
            stream, status, at, data = self._tail.popleft()
            line_end = data.find(b"\n", over - 1, over + LONGEST_ROW) + 1
            cut = line_end if 0 < line_end < len(data) else _boundary(data, over)
            self._tail.appendleft((stream, status, at, data[cut:]))
            self._left_out += cut
        if self._left_out:
            gap = f"{self._left_out} bytes of output left out here (limits.output)"
            self._keep("ngn", "warning", self._tail[0][2] if self._tail else 0, gap.encode())
        for piece in self._tail:
            self._keep(*piece)
        if self.journal:
            self.journal.close(2)
        return "\n".join(self._kept)[-characters:]

    def _keep(self, stream: str, status: str, at: int, data: bytes) -> None:
        start = 0
        while start < len(data):
            end = start + LONGEST_ROW
            single = self._rows < SINGLE_ROWS and stream != "log"
            stop = (data.find if single else data.rfind)(b"\n", start, end) + 1
            if end >= len(data) and not (single and stop):
                stop = len(data)
            stop = stop or _boundary(data, end)
            line = data[start:stop].removesuffix(b"\n").decode(errors="replace")
            self._kept.append(line := line.replace("\0", "\ufffd"))
            self._kept_size += len(line) + 1
            while self._kept_size - len(self._kept[0]) > LONGEST_TAIL:
                self._kept_size -= len(self._kept.popleft()) + 1
            self._record({"op": "log", "status": status, "stream": stream, "value": line, "at": at})
            self._rows += 1
            start = stop

    def _to_journal(self, stream: str, status: str, data: bytes) -> None:
        if (now := time.monotonic()) > self._window_end:
            self._window_end = now + JOURNAL_WINDOW
            self._lines_left, self._bytes_left = JOURNAL_LINES, JOURNAL_BYTES
        start = 0
        while start < len(data) and self._lines_left >= 0:
            self._lines_left -= 1
            if self._lines_left < 0 or self._bytes_left < 0:
                self._lines_left = -1
                note = f"too much output: no more of it goes to the journal for {JOURNAL_WINDOW}s"
                self._entry("ngn", "warning", note.encode())
                break
            end = start + LONGEST_ROW
            stop = data.find(b"\n", start, end) + 1 or _boundary(data, end)
            self._entry(stream, status, data[start:stop].removesuffix(b"\n"))
            self._bytes_left -= stop - start
            start = stop

    def _entry(self, stream: str, status: str, line: bytes) -> None:
        assert self._tags
        self.journal = self.journal or journal.Journal()
        entry = journal.fields(MESSAGE=line, PRIORITY=PRIORITIES[status], NGN_STREAM=stream)
        self.journal.waiting.append(self._tags + entry)


def _boundary(data: bytes, at: int) -> int:
    """A place at or just before `at` that does not cut a UTF-8 character in two."""
    if at >= len(data):
        return len(data)
    return next((cut for cut in range(at, max(at - 4, 0), -1) if data[cut] & 0xC0 != 0x80), at)
