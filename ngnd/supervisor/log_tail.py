"""The end of a run's log, whose oldest rows make room for new ones."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from ngnd.supervisor.lines import MAX_ROW_BYTES, character_boundary
from ngnd.supervisor.log_rows import Chunk, RowWriter, SentRow

_MIN_CHUNK_COST_BYTES = 16  # the least that a chunk counts for, which bounds the number of rows
_MIN_ROWS = 16  # rows are dropped whole, so one must not be a large part of a small tail


def cost(data: bytes) -> int:
    return max(len(data), _MIN_CHUNK_COST_BYTES)


class LogTail:
    """Keeps the newest `limit_bytes` of what it is given, after a row that says what is missing.

    Chunks wait until `flush`. Most of a flood is dropped by then, and so is never cleaned or sent.
    """

    def __init__(
        self, limit_bytes: int, writer: RowWriter, clean: Callable[[Chunk], Chunk]
    ) -> None:
        self.limit_bytes = limit_bytes
        self.waiting_bytes = 0
        self.gap_text: str | None = None
        self._writer = writer
        self._clean = clean
        self._waiting: deque[Chunk] = deque()
        self._rows: deque[tuple[SentRow, int]] = deque()  # each with its cost
        self._row_bytes = 0
        self._first_seq: int | None = None  # where the part of the log that is replaced begins
        self._left_out_bytes = self._reported_bytes = 0

    @property
    def rows(self) -> list[SentRow]:
        return [row for row, _ in self._rows]

    def add(self, chunk: Chunk) -> None:
        """Drops whole chunks for as long as the others still fill the tail."""
        self._waiting.append(chunk)
        self.waiting_bytes += cost(chunk.data)
        while self._waiting and self._excess_bytes >= cost(self._waiting[0].data):
            oldest = self._waiting.popleft()
            self.waiting_bytes -= cost(oldest.data)
            self._left_out_bytes += len(oldest.data)

    @property
    def _excess_bytes(self) -> int:
        return self.waiting_bytes - self.limit_bytes

    def flush(self, now: int) -> None:
        chunks, self._waiting = [self._clean(chunk) for chunk in self._waiting], deque()
        self.waiting_bytes = 0
        for chunk in chunks:  # again, since cleaning changes their sizes
            self.add(chunk)
        self._trim_oldest_chunk()
        if self._left_out_bytes > self._reported_bytes:
            # Some output was never sent, so the gap is a new row, which those who follow will see.
            self._drop_rows(0)
            self._write_gap(self._waiting[0].at if self._waiting else now, None)
        elif dropped := self._drop_rows(max(0, -self._excess_bytes)):
            self._write_gap(dropped.record["at"], dropped.record["seq"])
        shared_row_bytes = min(MAX_ROW_BYTES, self.limit_bytes // _MIN_ROWS)
        for chunk in self._waiting:
            extra_bytes = cost(chunk.data) - len(chunk.data)
            for row in self._writer.add(chunk, shared_row_bytes):
                self._first_seq = self._first_seq or row.record["seq"]
                self._rows.append((row, row.size_bytes + extra_bytes))
                self._row_bytes += row.size_bytes + extra_bytes
                extra_bytes = 0
        self._waiting.clear()
        self.waiting_bytes = 0

    def _trim_oldest_chunk(self) -> None:
        """Cut what waits down to the limit, at the end of a line if one is near."""
        excess = self._excess_bytes
        if not self._waiting or excess <= 0:
            return
        data = self._waiting[0].data
        line_end = data.find(b"\n", excess - 1, excess + MAX_ROW_BYTES) + 1
        cut = line_end if 0 < line_end < len(data) else character_boundary(data, excess)
        self._waiting[0] = self._waiting[0]._replace(data=data[cut:])
        self._left_out_bytes += cut

    def _drop_rows(self, room_bytes: int) -> SentRow | None:
        """Forget the oldest rows until the others fit. Returns the last that was dropped."""
        row = None
        while self._row_bytes > room_bytes:
            row, row_cost = self._rows.popleft()
            self._row_bytes -= row_cost
            self._left_out_bytes += row.size_bytes
        return row

    def _write_gap(self, at: int, in_place_of: int | None) -> None:
        record = self._writer.add_gap(self._left_out_bytes, at, in_place_of)
        self.gap_text, self._reported_bytes = record["value"], self._left_out_bytes
        gap_seq = in_place_of or record["seq"]
        if self._first_seq is not None and self._first_seq < gap_seq:
            self._writer.cut(self._first_seq, gap_seq - 1)
        self._first_seq = gap_seq
