"""A run's log: its head and tail for the history, and a copy for the journal.

Output is never cut inside a secret, so each chunk is masked by itself, and only if it is kept.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from ngnd.supervisor.journal_output import JournalOutput
from ngnd.supervisor.lines import MAX_ROW_BYTES, character_boundary
from ngnd.supervisor.log_rows import Chunk, RowWriter
from ngnd.supervisor.log_tail import LogTail, cost
from ngnd.supervisor.mask import Masker
from ngnd.system import clock

if TYPE_CHECKING:
    from ngnd.core.messages import Message

_MAX_WARNINGS = 100
_MAX_RECENT_CHARS = 1100 << 10  # enough for all that the default `limits.output` keeps
_FIRST_BYTES = 1000
_MAX_SEQUENCE_BYTES = 4096  # of an escape sequence, such as a link, that is never cut in two

# While a run goes on, its tail and its unfinished lines are sent this often, or less in a flood.
_FLUSH_DELAY_S = 0.25
_MAX_FLUSH_DELAY_S = 5
_FLUSHED_BYTES_PER_S = 512 << 10


class OutputStream:
    """Passes one pipe's output to the log in whole lines, or in pieces of a very long one."""

    def __init__(self, name: str, status: str, log: RunLog) -> None:
        self._name = name
        self._status = status
        self._log = log
        self._first_bytes = b""
        self._held = b""  # an unfinished line, after any lines that may begin a secret
        self._is_in_line = False  # the last piece that was passed on did not end its line

    @property
    def first_bytes(self) -> bytes:
        """These may say why the job could not be started."""
        data = self._first_bytes
        return self._log.masker.clean_output(data)[:_FIRST_BYTES] if data else b""

    def feed(self, data: bytes) -> None:
        data = self._held + data
        cut = data.rfind(b"\n") + 1
        if len(data) - cut > MAX_ROW_BYTES + self._margin_bytes:
            data, cut = self._cut_long_line(data, cut)
        elif cut and self._log.masker.longest_form_bytes:
            data, cut = self._cut_before_possible_secret(data, cut)
        self._held = data[cut:]
        self._pass_on(data[:cut])
        if self._held:
            self._log.unfinished_streams.add(self)

    def close(self) -> None:
        rest, self._held = self._held, b""
        if (rest or self._is_in_line) and not rest.endswith(b"\n"):
            rest += b"\n"
        self._pass_on(rest)

    def preview(self) -> None:
        """Have the log show the unfinished line as it stands."""
        line, masker = self._held, self._log.masker
        if b"\n" in line:
            return
        if masker.longest_form_bytes:  # what follows the last redraw may be the start of a secret
            line = line[: line.rfind(b"\r") + 1]
            if masker.may_continue(line):
                return
        line = masker.clean_output(line)
        self._log.preview(self._name, self._status, line[: character_boundary(line, MAX_ROW_BYTES)])

    def _pass_on(self, data: bytes) -> None:
        if data:
            if len(self._first_bytes) < _FIRST_BYTES:
                self._first_bytes += data
            self._is_in_line = not data.endswith(b"\n")
            self._log.add(self._name, self._status, data)

    @property
    def _margin_bytes(self) -> int:
        return max(self._log.masker.longest_form_bytes, _MAX_SEQUENCE_BYTES)

    def _cut_before_possible_secret(self, data: bytes, cut: int) -> tuple[bytes, int]:
        """Hold back the last whole lines if a secret may run on from them."""
        masker, end = self._log.masker, cut
        while cut:
            start = data.rfind(b"\n", 0, cut - 1) + 1
            if not masker.may_continue(data[start : cut - 1]):
                break
            if end - cut > MAX_ROW_BYTES + self._margin_bytes:
                return self._cut_anywhere(data)
            cut = start
        return data, cut

    def _cut_long_line(self, data: bytes, line_start: int) -> tuple[bytes, int]:
        # A progress bar can be redrawn for hours. Its older states are of no use.
        last_redraw = data.rfind(b"\r", line_start, len(data) - self._margin_bytes)
        if last_redraw > line_start:
            data = data[:line_start] + data[last_redraw:]
            return self._cut_before_possible_secret(data, line_start)
        return self._cut_anywhere(data)

    def _cut_anywhere(self, data: bytes) -> tuple[bytes, int]:
        """Hold back enough for an unfinished secret. A whole one near the cut is masked first."""
        masker, margin = self._log.masker, self._margin_bytes
        reach = masker.longest_form_bytes
        near_cut = data[max(0, len(data) - margin - reach) : len(data) - margin + reach]
        if b"\x1b" in data[-2 * margin :] or (reach and masker.has_secret(near_cut)):
            data = masker.clean_output(data)
        return data, character_boundary(data, max(0, len(data) - margin))


class RunLog:
    """Keeps `limit_bytes` of a run's output, half from its start and half from its end.

    The head is passed to `emit` as it arrives, and the tail at each `flush`.
    """

    def __init__(
        self, limit_bytes: int, emit: Callable[[Message], None], journal: JournalOutput | None
    ) -> None:
        self.masker = Masker()
        self.journal_output = journal
        self.unfinished_streams: set[OutputStream] = set()  # those that need a new preview
        self.flush_delay_s = _FLUSH_DELAY_S
        self._writer = RowWriter(emit)
        self._step: str | None = None
        self._head_bytes_left = limit_bytes // 2
        self._tail = LogTail(limit_bytes - limit_bytes // 2, self._writer, self._clean)
        self._needs_flush = False
        self._warning_count = 0
        self._recent_head: deque[str] = deque()  # for alerts
        self._recent_chars = 0

    def set_step(self, name: str | None) -> None:
        """Name the step to which the lines from now on belong."""
        self._step = name
        if self.journal_output:
            self.journal_output.set_step(name)

    def add(self, stream: str, status: str, data: bytes) -> None:
        """Add output that is not yet masked. No secret may run over either of its ends."""
        chunk = Chunk(stream, status, clock.now(), data, self._step, is_clean=False)
        if self.journal_output and self.journal_output.wants_lines():
            chunk = self._clean(chunk)
            self.journal_output.add_lines(stream, status, chunk.data)
        if self._head_bytes_left > 0:
            chunk = self._clean(chunk)
            cut = self._take_head_room(chunk.data)
            self._add_to_head(chunk._replace(data=chunk.data[:cut]))
            chunk = chunk._replace(data=chunk.data[cut:])
        if chunk.data:
            self._tail.add(chunk)
            self._needs_flush = True

    def preview(self, stream: str, status: str, line: bytes) -> None:
        """Show an unfinished line that is already masked. It does not count against the limit."""
        self._writer.preview(Chunk(stream, status, clock.now(), line, self._step, is_clean=True))

    def _clean(self, chunk: Chunk) -> Chunk:
        if chunk.is_clean:
            return chunk
        return chunk._replace(data=self.masker.clean_output(chunk.data), is_clean=True)

    def _take_head_room(self, data: bytes) -> int:
        """How many bytes of `data` belong to the head."""
        room = self._head_bytes_left
        self._head_bytes_left -= cost(data)
        if len(data) <= room:
            return len(data)
        cut = data.rfind(b"\n", 0, room) + 1
        if not cut and data.find(b"\n", 0, MAX_ROW_BYTES) < 0:  # only a long line is split
            cut = character_boundary(data, room)
        self._tail.limit_bytes += room - cut  # the tail gets what the head could not use
        return cut

    def _add_to_head(self, chunk: Chunk) -> None:
        for row in self._writer.add(chunk):
            self._recent_head.append(_text_of(row.record))
            self._recent_chars += len(self._recent_head[-1])
            while self._recent_chars - len(self._recent_head[0]) > _MAX_RECENT_CHARS:
                self._recent_chars -= len(self._recent_head.popleft())

    def warn(self, text: str) -> None:
        """Add a warning of the supervisor's own. It does not count against the job's limit."""
        if self._warning_count >= _MAX_WARNINGS:
            return
        self._warning_count += 1
        line = self.masker.mask_text(text).encode()
        if self.journal_output:
            self.journal_output.add_entry("ngn", "warning", line)
        chunk = Chunk("ngn", "warning", clock.now(), line + b"\n", self._step, is_clean=True)
        if self._head_bytes_left > 0:
            self._add_to_head(chunk)
        else:
            self._tail.limit_bytes += cost(chunk.data)
            self._tail.add(chunk)
            self._needs_flush = True

    @property
    def needs_flush(self) -> bool:
        return self._needs_flush or bool(self.unfinished_streams)

    def flush(self) -> None:
        """Emit what is new in the tail, and a preview of each unfinished line."""
        delay_s = self._tail.waiting_bytes / _FLUSHED_BYTES_PER_S
        self.flush_delay_s = min(max(delay_s, _FLUSH_DELAY_S), _MAX_FLUSH_DELAY_S)
        if self._needs_flush:
            self._needs_flush = False
            self._tail.flush(clock.now())
        while self.unfinished_streams:
            self.unfinished_streams.pop().preview()

    def latest_text(self, max_rows: int) -> str:
        """The last rows that are kept."""
        return "".join(self._kept_texts()[-max_rows:])

    def close(self, last_chars: int) -> str:
        """Emit the rest of the tail, and return the last characters of all that was kept."""
        kept = "".join(self._kept_texts()).removesuffix("\n")
        self._writer.remove_previews()
        if self.journal_output:
            self.journal_output.close()
        return kept[-min(last_chars, _MAX_RECENT_CHARS) :]

    def _kept_texts(self) -> list[str]:
        self.flush()
        texts = list(self._recent_head)
        if gap := self._tail.gap_text:
            is_in_line = texts and not texts[-1].endswith("\n")
            texts.append(f"\n{gap}\n" if is_in_line else f"{gap}\n")
        return texts + [_text_of(row.record) for row in self._tail.rows]


def _text_of(record: Message) -> str:
    text: str = record["value"]
    return text if record["continued"] else text + "\n"
