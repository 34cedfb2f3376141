"""What waits to be written to the history, within a limit on its memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection
from typing import NamedTuple

from ngnd.core.timing import Instant
from ngnd.store.history_batch import HistoryBatch, RunRecords
from ngnd.store.keys import KeyName, KeyWrite
from ngnd.store.log_rows import LOG_OPS
from ngnd.store.records import StoredRun

# Together, the 64 MB that ngnd(8) promises.
MAX_BATCH_BYTES = 48 << 20
MAX_KEY_BYTES = 16 << 20

_BATCH_OVERHEAD_BYTES = 2000
_CALLBACK_OVERHEAD_BYTES = 2000  # each may keep a run's handle alive
_MAX_TRANSACTION_BYTES = 2 << 20  # this is how far the WAL can overshoot its limit
_OUTPUT_OPS = (*LOG_OPS, "timing")
_OUTPUT_DROPPED = {
    "op": "log",
    "stream": "ngn",
    "status": "warning",
    "value": "output left out: the history could not be written for too long",
}


class Transaction(NamedTuple):
    """The oldest part of the backlog."""

    batches: list[HistoryBatch]
    entry_count: int
    is_last: bool


class Backlog:
    """Batches, in order. Past its limit it drops output, and keeps only the id of a run.

    `read_run` gets such a run back from the ledger. So does it those of `large_result_ids`, whose
    results an earlier scheduler left there.
    """

    def __init__(
        self, read_run: Callable[[int], StoredRun | None], large_result_ids: Collection[int]
    ) -> None:
        self._read_run = read_run
        self._large_result_ids = frozenset(large_result_ids)
        self._entries: deque[HistoryBatch | int] = deque()
        self._size_bytes = 0
        self._defining_count = 0  # of entries that define tasks
        self._keys: dict[KeyName, KeyWrite] = {}
        self._first_dropped: dict[int, tuple[int, Instant]] = {}  # by run id: a seq and a time

    def __bool__(self) -> bool:
        return bool(self._entries or self._keys or self._first_dropped)

    def runs(self) -> dict[int, StoredRun]:
        """The latest version of each run that is held in memory. Any thread may call this."""
        batches = [entry for entry in self._entries.copy() if isinstance(entry, HistoryBatch)]
        return {run_id: run for batch in batches for run_id, run in batch.runs.items()}

    def add(self, batch: HistoryBatch, *, is_failing: bool) -> list[Callable[[], None]]:
        """Returns the callbacks to call now, since the ledger has all that is left to store."""
        self._keys |= batch.keys
        batch.keys = {}
        callbacks: list[Callable[[], None]] = []
        in_ledger = [run_id for run_id in batch.runs if run_id in self._large_result_ids]
        if is_failing and self._size_bytes + _memory_bytes(batch) > MAX_BATCH_BYTES:
            self._drop_output(batch)
            batch.events = []  # the journal has them
            if batch.is_in_ledger:
                in_ledger = list(batch.runs)
                callbacks, batch.callbacks = batch.callbacks, []
        for run_id in in_ledger:
            del batch.runs[run_id]
        if not batch.is_empty():
            self._entries.append(batch)
            self._size_bytes += _memory_bytes(batch)
            self._defining_count += bool(batch.tasks)
        self._entries.extend(in_ledger)
        return callbacks

    def _drop_output(self, batch: HistoryBatch) -> None:
        groups, batch.records = batch.records, []
        for group in groups:
            kept = []
            for record in group.records:
                if record["op"] in _OUTPUT_OPS:
                    self._first_dropped.setdefault(group.run_id, (record["seq"], batch.now))
                else:
                    kept.append(record)
            if kept:
                batch.records.append(group._replace(records=kept))

    def oldest(self) -> Transaction:
        """What to write next. It stays here until `remove`."""
        batches: list[HistoryBatch] = []
        size_bytes = 0
        for entry in self._entries:
            batches.append(entry if isinstance(entry, HistoryBatch) else self._load(entry))
            size_bytes += _memory_bytes(batches[-1])
            if size_bytes > _MAX_TRANSACTION_BYTES:
                break
        entry_count = len(batches)
        is_last = entry_count == len(self._entries)
        # Keys follow all definitions, since one from a new source deletes its task's keys.
        if self._keys and sum(bool(batch.tasks) for batch in batches) == self._defining_count:
            batches.append(HistoryBatch(keys=self._keys))
        if is_last and self._first_dropped:
            batches.append(HistoryBatch(records=self._warnings()))
        return Transaction(batches, entry_count, is_last)

    def _load(self, run_id: int) -> HistoryBatch:
        run = self._read_run(run_id)
        return HistoryBatch(runs={run_id: run} if run else {})

    def _warnings(self) -> list[RunRecords]:
        return [
            RunRecords(run_id, "", [_OUTPUT_DROPPED | {"seq": seq, "at": at}])
            for run_id, (seq, at) in self._first_dropped.items()
        ]

    def remove(self, written: Transaction) -> None:
        """Call this before the next `add`."""
        for _ in range(written.entry_count):
            if isinstance(entry := self._entries.popleft(), HistoryBatch):
                self._size_bytes -= _memory_bytes(entry)
                self._defining_count -= bool(entry.tasks)
        if self._defining_count == 0:
            self._keys = {}
        if written.is_last:
            self._first_dropped = {}


def _memory_bytes(batch: HistoryBatch) -> int:
    overhead = _BATCH_OVERHEAD_BYTES + _CALLBACK_OVERHEAD_BYTES * len(batch.callbacks)
    return batch.size_bytes() + overhead
