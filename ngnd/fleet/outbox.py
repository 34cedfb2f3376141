"""The file of updates that the coordinator has yet to get.

Its format is released. Each line is the JSON `[KIND, UPDATE]`:

- `end`: a fire's outcome, as the object that `encode_end` makes.
- `pause`: a pause or a resume, as the object that `encode_pause` makes.
- `ack`: an acknowledgement of one fault, as the object that `encode_ack` makes.
- `offer`: a fire for other hosts, as the object that `offers.encode_offer` makes. Without a
  `request`, it withdraws the offer.
- `pass`: a `SkippedRange`, as the list that `_encode_range` makes.

The objects go to the database as they are, so their keys are also named in `statements.py`.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
import os
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from ngnd.core.drops import is_dropped
from ngnd.core.faults import Fault
from ngnd.core.run import Pause, Run
from ngnd.core.timing import Instant
from ngnd.fleet.connections import Row
from ngnd.fleet.skipped_ranges import SkippedRange

log = logging.getLogger("ngnd")

_MAX_TEXT_CHARS = 1000
_MAX_OUTPUT_CHARS = 8000
_REWRITE_SLACK_LINES = 1000
_LONG_LINE_BYTES = 4096  # a longer line counts as several


class FleetOutbox:
    """Unsent updates, by number and oldest first. With no `path`, they are only in memory.

    The file is appended to, and rewritten now and then: sending an update twice does no harm.
    It is not synced, since after a power cut a run is `lost` in any case.
    """

    def __init__(self, path: str | None) -> None:
        self.ends: dict[int, Row] = {}
        self.pauses: dict[int, Row] = {}
        self.acks: dict[int, Row] = {}
        self.offers: dict[int, Row] = {}
        self.skipped: dict[int, SkippedRange] = {}
        self._objects = {
            "end": self.ends,
            "pause": self.pauses,
            "ack": self.acks,
            "offer": self.offers,
        }
        self._numbers = itertools.count()
        self._path = path
        self._fd: int | None = None
        self._lines_in_file = 0
        if path:
            self._load(path)
            self._rewrite(path)

    def __len__(self) -> int:
        return sum(map(len, self._objects.values())) + len(self.skipped)

    def add(self, kind: str, update: Row) -> None:
        """Add an update of any kind but `pass`."""
        self._objects[kind][next(self._numbers)] = update
        self._append(kind, update)

    def add_skipped(self, skipped: SkippedRange) -> int:
        """Returns its number."""
        number = next(self._numbers)
        self.skipped[number] = skipped
        self._append("pass", _encode_range(skipped))
        return number

    def remove(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            for updates in self._objects.values():
                updates.pop(number, None)
            self.skipped.pop(number, None)
        if self._path and self._lines_in_file > 2 * len(self) + _REWRITE_SLACK_LINES:
            self._rewrite(self._path)

    def close(self) -> None:
        if self._path:
            self._rewrite(self._path)
        self._close_file()
        self._path = None

    def _load(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            for line in file:
                try:
                    kind, update = json.loads(line)
                except ValueError:  # empty, or cut short by a crash or a full disk
                    continue
                if kind in self._objects:
                    self.add(kind, update)
                elif kind == "pass":
                    self.add_skipped(_decode_range(update))

    def _append(self, kind: str, update: object) -> None:
        if self._fd is not None:
            line = _line(kind, update)
            self._lines_in_file += 1 + len(line) // _LONG_LINE_BYTES
            with contextlib.suppress(OSError):  # it is still in memory
                os.write(self._fd, line)

    def _rewrite(self, path: str) -> None:
        lines = [_line("end", end) for end in self.ends.values()]
        lines += [_line("pass", _encode_range(skipped)) for skipped in self.skipped.values()]
        for kind in ("pause", "ack", "offer"):
            lines += [_line(kind, update) for update in self._objects[kind].values()]
        self._lines_in_file = len(lines)
        try:
            with open(path + ".new", "wb", opener=partial(os.open, mode=0o600)) as file:
                file.writelines(lines)
            os.replace(path + ".new", path)
            self._close_file()
            self._fd = os.open(path, os.O_WRONLY | os.O_APPEND)
        except OSError as error:
            log.warning("cannot save the updates that wait for the coordinator: %s", error)

    def _close_file(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
        self._fd = None


def encode_end(run: Run, output: str) -> Row:
    report = _encode_report(run, output)
    end = {
        "key": run.task,
        "at": run.scheduled_for,
        "run_id": run.fire_id,
        "status": run.status,
        "reason": run.reason,
        "detail": truncate(run.detail),
        "skip_reason": truncate(run.skip_reason),
        "attempt": run.attempt,
        "started_at": run.started_at,
        "ended_at": run.ended_at,
        "exit_code": run.exit_code,
        "signal": run.signal,
        "report": report,
        "report_bytes": len(report),
        "drop_cause": encode_drop_cause(run),
    }
    return {name: value for name, value in end.items() if value is not None}


def _encode_report(run: Run, output: str) -> str:
    """The JSON of `ngn_fires.report`: the rest of what commands show of a fire's last attempt."""
    report = {
        "id": run.id if run.retry_of else None,
        "due_at": run.due_at if run.due_at != run.scheduled_for else None,
        "result": run.result,
        "output": output[-_MAX_OUTPUT_CHARS:] or None,
        "unit": run.unit,
        "executor": run.executor,
        "cpu_ms": run.cpu_ms,
        "memory_peak": run.memory_peak,
    }
    return json.dumps({name: value for name, value in report.items() if value is not None})


def encode_drop_cause(run: Run) -> str | None:
    """The JSON of `ngn_fires.drop_cause`, or None unless the run is a dropped fire."""
    if run.request.is_side_run or not is_dropped(run):
        return None
    if blocker := run.request.blocked_by:
        return json.dumps({"upstream": blocker.task, "upstream_skip_reason": blocker.skip_reason})
    return "{}"


def encode_ack(key: str, fault: Fault) -> Row:
    return {"key": key, "kind": fault.kind, "at": fault.acked_at, "reason": fault.ack_reason}


def encode_pause(key: str, pause: Pause | None, changed_at: Instant) -> Row:
    row: Row = {"key": key, "at": changed_at}
    if pause:
        row |= {"since": pause.since, "until": pause.until, "reason": pause.reason}
    return row


def truncate(text: str | None) -> str | None:
    return text and text[:_MAX_TEXT_CHARS]


def _encode_range(skipped: SkippedRange) -> list[object]:
    optional = [skipped.blackout, skipped.drop_cause, skipped.one_off_until]
    return [
        skipped.key,
        skipped.first,
        skipped.last,
        skipped.fires,
        skipped.trigger,
        skipped.skip_reason,
        skipped.detail,
        skipped.schedule,
        skipped.timezone,
        skipped.settle_ms,
        *(optional if any(optional) else ()),
    ]


def _decode_range(stored: Sequence[Any]) -> SkippedRange:
    return SkippedRange(
        key=stored[0],
        first=stored[1],
        last=stored[2],
        fires=stored[3],
        trigger=stored[4],
        skip_reason=stored[5],
        detail=stored[6],
        schedule=stored[7],
        timezone=stored[8],
        settle_ms=stored[9],
        blackout=stored[10] if len(stored) > 10 else None,
        drop_cause=stored[11] if len(stored) > 11 else None,
        one_off_until=stored[12] if len(stored) > 12 else None,
    )


def _line(kind: str, update: object) -> bytes:
    # The line break comes first, so that a line that was cut short does not spoil the next.
    return b"\n" + json.dumps([kind, update]).encode()
