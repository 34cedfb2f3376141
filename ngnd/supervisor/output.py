"""A run's log: its head and tail for the history, and a copy for the journal."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from ngnd.supervisor.journal_output import JournalOutput
from ngnd.supervisor.lines import MAX_ROW_BYTES, character_boundary
from ngnd.supervisor.mask import Masker
from ngnd.system import clock

if TYPE_CHECKING:
    from ngnd.core.messages import Message

_MAX_SINGLE_LINE_ROWS = 2000  # after this many, lines that arrive together share a row
_MIN_CHUNK_COST_BYTES = 16  # the least that a chunk counts for, which bounds the number of rows
_MAX_WARNINGS = 100
_MAX_RECENT_CHARS = 1100 << 10  # enough for all that the default `limits.output` keeps
_FIRST_BYTES = 1000

# Stream, status, time of arrival, whole lines, and the step that wrote them.
_Chunk = tuple[str, str, int, bytes, str | None]


class OutputStream:
    """Masks the secrets in one pipe's output, and passes it to the log in whole lines."""

    def __init__(self, name: str, status: str, log: RunLog) -> None:
        self.first_bytes = b""  # these may say why the job could not be started
        self._name = name
        self._status = status
        self._log = log
        self._possible_secret = b""  # held back until more data shows what it is
        self._partial_line = b""

    def feed(self, data: bytes) -> None:
        masked, self._possible_secret = self._log.masker.mask_stream(self._possible_secret + data)
        self.first_bytes += masked[: _FIRST_BYTES - len(self.first_bytes)]
        data = self._partial_line + masked
        cut = data.rfind(b"\n") + 1
        if len(data) - cut > MAX_ROW_BYTES:
            cut = character_boundary(data, len(data) - 1)
        self._partial_line = data[cut:]
        if cut:
            self._log.add(self._name, self._status, data[:cut])

    def close(self) -> None:
        if rest := self._partial_line + self._log.masker.mask_bytes(self._possible_secret):
            self._log.add(self._name, self._status, rest)
        self._possible_secret = self._partial_line = b""


class RunLog:
    """Keeps `limit_bytes` of a run's output, half from its start and half from its end.

    The head is passed to `emit` as it arrives. The tail is buffered until `close`.
    """

    def __init__(
        self, limit_bytes: int, emit: Callable[[Message], None], journal: JournalOutput | None
    ) -> None:
        self.masker = Masker()
        self.journal_output = journal
        self._emit = emit
        self._step: str | None = None
        self._head_bytes_left = limit_bytes // 2
        self._tail: deque[_Chunk] = deque()
        self._tail_bytes = 0
        self._tail_limit_bytes = limit_bytes - limit_bytes // 2
        self._dropped_bytes = 0
        self._row_count = self._warning_count = 0
        self._recent_rows: deque[str] = deque()  # for alerts
        self._recent_chars = 0

    def set_step(self, name: str | None) -> None:
        """Name the step to which the lines from now on belong."""
        self._step = name
        if self.journal_output:
            self.journal_output.set_step(name)

    def add(self, stream: str, status: str, data: bytes) -> None:
        """Add whole lines that are already masked."""
        now = clock.now()
        if self.journal_output:
            self.journal_output.add_lines(stream, status, data)
        if self._head_bytes_left > 0:
            cut = self._take_head_room(data)
            self._emit_rows(stream, status, now, data[:cut], self._step)
            data = data[cut:]
        if data:
            self._tail.append((stream, status, now, data, self._step))
            self._tail_bytes += _cost(data)
            self._drop_oldest_chunks()

    def _take_head_room(self, data: bytes) -> int:
        """How many bytes of `data` belong to the head."""
        room = self._head_bytes_left
        self._head_bytes_left -= _cost(data)
        if len(data) <= room:
            return len(data)
        cut = data.rfind(b"\n", 0, room) + 1
        if not cut and data.find(b"\n", 0, MAX_ROW_BYTES) < 0:  # only a long line is split
            cut = character_boundary(data, room)
        self._tail_limit_bytes += room - cut  # the tail gets what the head could not use
        return cut

    def _drop_oldest_chunks(self) -> None:
        """Drop whole chunks for as long as the others still fill the tail."""
        while self._tail:
            oldest = self._tail[0][3]
            if self._tail_bytes - _cost(oldest) < self._tail_limit_bytes:
                return
            self._tail.popleft()
            self._tail_bytes -= _cost(oldest)
            self._dropped_bytes += len(oldest)

    def warn(self, text: str) -> None:
        """Add a warning of the supervisor's own. It does not count against the job's limit."""
        if self._warning_count >= _MAX_WARNINGS:
            return
        self._warning_count += 1
        line = self.masker.mask_text(text).encode()
        if self.journal_output:
            self.journal_output.add_entry("ngn", "warning", line)
        data = line + b"\n"
        if self._head_bytes_left > 0:
            self._emit_rows("ngn", "warning", clock.now(), data, self._step)
        else:
            self._tail.append(("ngn", "warning", clock.now(), data, self._step))
            self._tail_bytes += _cost(data)
            self._tail_limit_bytes += len(data)

    def latest_text(self, max_rows: int) -> str:
        """The last rows that have been emitted, the newest first."""
        return "\n".join(itertools.islice(reversed(self._recent_rows), max_rows))

    def close(self, last_chars: int) -> str:
        """Emit the tail, and return the last characters of all that was kept."""
        self._trim_oldest_chunk()
        if self._dropped_bytes:
            notice = f"{self._dropped_bytes} bytes of output left out here (limits.output)"
            at = self._tail[0][2] if self._tail else 0
            self._emit_rows("ngn", "warning", at, notice.encode(), None)
        for chunk in self._tail:
            self._emit_rows(*chunk)
        if self.journal_output:
            self.journal_output.close()
        return "\n".join(self._recent_rows)[-last_chars:]

    def _trim_oldest_chunk(self) -> None:
        """Cut the tail down to its limit, at the end of a line if one is near."""
        excess = self._tail_bytes - self._tail_limit_bytes
        if not self._tail or excess <= 0:
            return
        stream, status, at, data, step = self._tail.popleft()
        line_end = data.find(b"\n", excess - 1, excess + MAX_ROW_BYTES) + 1
        cut = line_end if 0 < line_end < len(data) else character_boundary(data, excess)
        self._tail.appendleft((stream, status, at, data[cut:], step))
        self._dropped_bytes += cut

    def _emit_rows(self, stream: str, status: str, at: int, data: bytes, step: str | None) -> None:
        start = 0
        while start < len(data):
            single_line = self._row_count < _MAX_SINGLE_LINE_ROWS and stream != "log"
            stop = _row_end(data, start, single_line=single_line)
            row = data[start:stop].removesuffix(b"\n").decode(errors="replace")
            row = row.replace("\0", "\ufffd")
            self._remember(row)
            record = {"op": "log", "status": status, "stream": stream, "value": row, "at": at}
            self._emit(record | {"step": step} if step else record)
            self._row_count += 1
            start = stop

    def _remember(self, row: str) -> None:
        self._recent_rows.append(row)
        self._recent_chars += len(row) + 1
        while self._recent_chars - len(self._recent_rows[0]) > _MAX_RECENT_CHARS:
            self._recent_chars -= len(self._recent_rows.popleft()) + 1


def _cost(chunk: bytes) -> int:
    return max(len(chunk), _MIN_CHUNK_COST_BYTES)


def _row_end(data: bytes, start: int, *, single_line: bool) -> int:
    """Where the row that begins at `start` ends: after one line, or as many as fit."""
    limit = start + MAX_ROW_BYTES
    if single_line:
        after_newline = data.find(b"\n", start, limit) + 1
    elif limit >= len(data):
        return len(data)
    else:
        after_newline = data.rfind(b"\n", start, limit) + 1
    return after_newline or character_boundary(data, limit)
