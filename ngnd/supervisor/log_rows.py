"""Turning a run's cleaned output into the records that add and change rows of `logs`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from ngnd.core.terminal_text import open_colour_codes, without_colours
from ngnd.supervisor.lines import MAX_ROW_BYTES, character_boundary

if TYPE_CHECKING:
    from ngnd.core.messages import Message

_MAX_SINGLE_LINE_ROWS = 2000  # after this many, lines that arrive together share a row


class Chunk(NamedTuple):
    """Output that arrived together. No secret runs over either of its ends."""

    stream: str
    status: str
    at: int
    data: bytes
    step: str | None
    is_clean: bool  # whether it has been through `Masker.clean_output`


class SentRow(NamedTuple):
    """A row's record, and how many bytes of the output it holds."""

    record: Message
    size_bytes: int


class RowWriter:
    """Passes records to `emit`, which gives each its `seq`."""

    def __init__(self, emit: Callable[[Message], None]) -> None:
        self._emit = emit
        self._row_count = 0
        self._open_codes: dict[str, str] = {}  # by stream: the colours that its next row starts in
        self._previews: dict[str, Message] = {}  # by stream

    def add(self, chunk: Chunk, shared_row_bytes: int = MAX_ROW_BYTES) -> list[SentRow]:
        """Add rows, in place of the stream's preview. Lines share up to `shared_row_bytes`."""
        rows = []
        data, start = chunk.data, 0
        while start < len(data):
            is_single = self._row_count < _MAX_SINGLE_LINE_ROWS and chunk.stream != "log"
            stop = _row_end(data, start, 0 if is_single else shared_row_bytes)
            record = self._record("log", chunk._replace(data=data[start:stop]))
            if styled := record.get("styled"):
                self._open_codes[chunk.stream] = open_colour_codes(styled)
            self._emit(record)
            self._row_count += 1
            rows.append(SentRow(record, stop - start))
            start = stop
        if rows:
            self._replace_preview(chunk.stream, None)
        return rows

    def preview(self, chunk: Chunk) -> None:
        """Show an unfinished line, until the stream's next row or preview."""
        record = self._record("log_preview", chunk._replace(data=chunk.data + b"\n"))
        shown = self._previews.get(chunk.stream)
        if record["value"] and not (shown and shown["value"] == record["value"]):
            self._emit(record)
            self._replace_preview(chunk.stream, record)

    def remove_previews(self) -> None:
        for stream in list(self._previews):
            self._replace_preview(stream, None)

    def _replace_preview(self, stream: str, record: Message | None) -> None:
        if shown := self._previews.pop(stream, None):
            self.cut(shown["seq"], shown["seq"])
        if record:
            self._previews[stream] = record

    def cut(self, first_seq: int, last_seq: int) -> None:
        self._emit({"op": "log_cut", "first": first_seq, "last": last_seq})

    def add_gap(self, left_out_bytes: int, at: int, in_place_of: int | None) -> Message:
        """Say how much is left out, in a new row or in the one with the seq `in_place_of`."""
        notice = f"{left_out_bytes} bytes of output left out here (limits.output)\n"
        record = self._record("log", Chunk("ngn", "warning", at, notice.encode(), None, True))
        record["left_out"] = left_out_bytes
        if in_place_of is not None:
            record |= {"op": "log_rewrite", "row": in_place_of}
        self._emit(record)
        return record

    def _record(self, op: str, chunk: Chunk) -> Message:
        text = chunk.data.removesuffix(b"\n").decode(errors="replace").replace("\0", "\ufffd")
        styled = self._open_codes.get(chunk.stream, "") + text
        record: Message = {
            "op": op,
            "status": chunk.status,
            "stream": chunk.stream,
            "value": without_colours(text),
            "at": chunk.at,
            "continued": not chunk.data.endswith(b"\n"),
        }
        if styled != record["value"]:
            record["styled"] = styled
        if chunk.step:
            record["step"] = chunk.step
        return record


def _row_end(data: bytes, start: int, shared_row_bytes: int) -> int:
    """After as many lines as fit in `shared_row_bytes`, or one, or as much of one as fits a row."""
    limit = start + MAX_ROW_BYTES
    return (
        data.rfind(b"\n", start, start + shared_row_bytes) + 1
        or data.find(b"\n", start, limit) + 1
        or character_boundary(data, limit)
    )
