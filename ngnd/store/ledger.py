"""The ledger: open runs, task states and pauses, and the values that the history has yet to store.

It is separate from the history, and has disk space reserved, so that a locked history or a full
disk stops no job. A run stays here from its claim until the history has its outcome.

The keys of `facts` are a released format, as are the keys in `records.py`.
"""

from __future__ import annotations

import contextlib
import json
import os
import sqlite3
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ngnd.core.problem import RefusedError
from ngnd.core.run import Pause, Run, TaskState
from ngnd.core.text import storable
from ngnd.core.timing import Instant
from ngnd.store.keys import KeyName, KeyWrite
from ngnd.store.ledger_file import RESERVED_BYTES, LedgerFile, remove_files
from ngnd.store.records import (
    LedgerRun,
    StoredPause,
    StoredRun,
    StoredTaskState,
    decode_pause,
    decode_run,
    decode_task_state,
    encode_run,
    without_nulls,
)
from ngnd.system import disk
from ngnd.system.sqlite import has_code, is_damage, open_readonly

# A longer result goes in a table of its own, which is not read into memory at start-up.
MAX_INLINE_RESULT_CHARS = 1000
_KEPT_FOR_CLAIMS_BYTES = 5 << 20  # of the reserve, on a full disk; values may use the rest
_DISK_MARGIN_BYTES = 4 << 20
_TRANSACTION_OVERHEAD_BYTES = 12_000  # in the WAL, which holds whole pages
_READ_RUN = "SELECT runs.value, results.value FROM runs LEFT JOIN results USING (id) WHERE id = ?"


@dataclass(slots=True)
class RecoveredState:
    """What the previous scheduler left in the ledger."""

    runs: list[Run] = field(default_factory=list)
    task_states: dict[str, TaskState] = field(default_factory=dict)
    pauses: dict[str, Pause] = field(default_factory=dict)
    last_id: int = 0  # the highest run id used
    boot: str = ""  # the id of the boot in which it ran
    keys: dict[KeyName, KeyWrite] = field(default_factory=dict)
    large_result_ids: set[int] = field(default_factory=set)  # these runs lack their results here
    is_incomplete: bool = False  # the file is new or a copy, so more may have happened
    fault: str | None = None  # what was wrong with the file, such as "was damaged"
    unknown_until: Instant = 0  # a fire up to this time may have run without leaving a record


@dataclass(slots=True)
class LedgerBatch:
    """Changes to write in one transaction. In the mappings, None deletes the record."""

    runs: dict[int, LedgerRun | None] = field(default_factory=dict)
    task_states: dict[str, StoredTaskState | None] = field(default_factory=dict)
    pauses: dict[str, StoredPause | None] = field(default_factory=dict)
    keys: dict[KeyName, KeyWrite | None] = field(default_factory=dict)
    last_id: int | None = None  # None if unchanged
    boot: str | None = None  # None if unchanged
    durable: bool = False  # whether it must survive a power cut, which costs an fsync
    reserved_bytes: int = 0  # what `Ledger.reserve` has granted for its values
    clears: bool = False  # it first deletes all that the ledger holds
    completes: bool = False  # with it, the ledger holds all that the scheduler knows

    def merge(self, later: LedgerBatch) -> LedgerBatch:
        self.runs |= later.runs
        self.task_states |= later.task_states
        self.pauses |= later.pauses
        self.keys |= later.keys
        self.last_id = later.last_id or self.last_id
        self.boot = later.boot or self.boot
        self.durable |= later.durable
        self.reserved_bytes += later.reserved_bytes
        self.clears |= later.clears
        self.completes |= later.completes
        return self


class Ledger:
    """Reads the ledger when it is opened, and then writes batches to it, from one thread.

    If the file is damaged, deleted or overwritten, an empty one takes its place, and `on_replaced`
    is called in that thread.
    """

    def __init__(self, path: str) -> None:
        self.on_replaced: Callable[[], None] = lambda: None
        self._path = path
        self._durable: bool | None = None  # what `PRAGMA synchronous` is set for
        self._needs_new_file = False
        # Two totals, so that each has only one thread that changes it.
        self._reserved_bytes = self._written_reserved_bytes = 0
        try:
            self.recovered = self._open()
        except (sqlite3.Error, OSError) as error:
            fix = ""
            if has_code(error, "SQLITE_FULL", "SQLITE_IOERR"):
                fix = f"; it needs {2 * RESERVED_BYTES >> 20} MB on its disk"
            raise RefusedError(f"{path}: {error}{fix}") from None
        self._ids_with_env = {run.id for run in self.recovered.runs if run.request.env}

    def _open(self) -> RecoveredState:
        try:
            with contextlib.ExitStack() as on_error:
                self._file = LedgerFile(self._path)
                on_error.callback(self._file.close)
                recovered = _read(self._file.db)
                on_error.pop_all()
                return recovered
        except (sqlite3.Error, ValueError, KeyError, TypeError, AttributeError) as error:
            if isinstance(error, sqlite3.Error) and not _is_unusable(error):
                raise
        os.replace(self._path, f"{self._path}.damaged")
        remove_files(self._path)
        self._file = LedgerFile(self._path)
        return RecoveredState(is_incomplete=True, fault="was damaged")

    def close(self) -> None:
        self._file.close()

    # For any thread

    def is_lost(self) -> bool:
        """Whether the next write will replace the file. During a write, this can be wrong."""
        return self._needs_new_file or self._file.was_changed_by_others()

    def read_run(self, run_id: int) -> StoredRun | None:
        with contextlib.closing(open_readonly(self._path)) as db:
            row = db.execute(_READ_RUN, (run_id,)).fetchone()
        if row is None:
            return None
        run = decode_run(json.loads(row[0]))
        run.result = run.result or row[1]
        return encode_run(run)

    # For the thread that makes the batches

    def reserve(self, size_bytes: int) -> bool:
        """Set room aside for a result or a key's value, unless that could keep claims out."""
        needed = self._reserved_bytes - self._written_reserved_bytes + size_bytes
        spare = min(self._file.free_bytes, RESERVED_BYTES) - _KEPT_FOR_CLAIMS_BYTES
        # Twice, since it passes through the WAL.
        if needed > spare and disk.free_bytes(self._path) < 2 * needed + _DISK_MARGIN_BYTES:
            return False
        self._reserved_bytes += size_bytes
        return True

    # For the thread that writes

    def write(self, batch: LedgerBatch) -> None:
        if self.is_lost():
            self._replace_file()
        if not (statements := list(_statements(batch))):
            return
        db = self._file.db
        try:
            if batch.durable is not self._durable:
                db.execute(f"PRAGMA synchronous = {'FULL' if batch.durable else 'NORMAL'}")
                self._durable = batch.durable
            with db:
                db.execute("BEGIN IMMEDIATE")
                for sql, values in statements:
                    db.execute(sql, values)
        except sqlite3.Error as error:
            self._needs_new_file = is_damage(error)
            raise
        finally:
            texts = (text for _, values in statements for text in values if isinstance(text, str))
            self._file.note_written(sum(map(len, texts)) + _TRANSACTION_OVERHEAD_BYTES)
        self._written_reserved_bytes += batch.reserved_bytes
        self._note_callers_variables(batch)

    def tidy(self) -> None:
        """Do what is due after a write, and that nobody should wait for."""
        if not self._needs_new_file:
            self._file.tidy()

    def _note_callers_variables(self, written: LedgerBatch) -> None:
        for run_id, run in written.runs.items():
            if run and run.get("env"):
                self._ids_with_env.add(run_id)
            elif run_id in self._ids_with_env:
                self._ids_with_env.remove(run_id)
                self._file.has_stale_secrets = True

    def _replace_file(self) -> None:
        self._needs_new_file = True
        self._file.close()
        with contextlib.suppress(FileExistsError):
            os.mkdir(os.path.dirname(self._path), 0o700)
        remove_files(self._path)
        self._file = LedgerFile(self._path)
        self._needs_new_file, self._durable = False, None
        self.on_replaced()


def mark_as_copy(db: sqlite3.Connection) -> None:
    """Tell whoever starts on this copy that more may have happened since, and drop its secrets."""
    db.executescript(
        """
        REPLACE INTO facts VALUES ('incomplete', 'true');
        UPDATE runs SET value = json_remove(value, '$.env');
        VACUUM;
        """
    )


def _is_unusable(error: sqlite3.Error) -> bool:
    """A plain SQLITE_ERROR means that the tables are not a ledger's."""
    return is_damage(error) or getattr(error, "sqlite_errorname", None) in ("SQLITE_ERROR", None)


def _read(db: sqlite3.Connection) -> RecoveredState:
    def table(name: str) -> Iterator[tuple[Any, Any]]:
        for key, text in db.execute(f"SELECT id, value FROM {name} ORDER BY id"):
            yield key, json.loads(text)

    facts = dict(table("facts"))
    return RecoveredState(
        runs=[decode_run(stored) for _, stored in table("runs")],
        task_states={key: decode_task_state(stored) for key, stored in table("standings")},
        pauses={key: decode_pause(stored) for key, stored in table("pauses")},
        last_id=facts.get("last_id", 0),
        boot=facts.get("boot", ""),
        keys={(task, key): KeyWrite(*rest) for task, key, *rest in db.execute("SELECT * FROM kvs")},
        large_result_ids={run_id for (run_id,) in db.execute("SELECT id FROM results")},
        is_incomplete=facts.get("incomplete", False),
    )


def _statements(batch: LedgerBatch) -> Iterator[tuple[str, tuple[object, ...]]]:
    if batch.clears:
        for table in ("runs", "standings", "pauses", "kvs"):
            yield f"DELETE FROM {table}", ()
    facts: dict[str, object] = {"last_id": batch.last_id, "boot": batch.boot}
    facts = without_nulls(facts)
    if batch.completes:
        facts["incomplete"] = None
    tables: dict[str, Mapping[Any, object]] = {
        "runs": batch.runs,
        "standings": batch.task_states,
        "pauses": batch.pauses,
        "facts": facts,
    }
    for table, changes in tables.items():
        for key, value in changes.items():
            if value is None:
                yield f"DELETE FROM {table} WHERE id = ?", (key,)
            else:
                yield f"REPLACE INTO {table} VALUES (?, ?)", (key, _to_json(value))
    for run_id, run in batch.runs.items():
        if run is None:
            yield "DELETE FROM results WHERE id = ?", (run_id,)
        elif len(result := run["result"] or "") > MAX_INLINE_RESULT_CHARS:
            yield "REPLACE INTO results VALUES (?, ?)", (run_id, storable(result))
    if batch.clears:
        yield "DELETE FROM results WHERE id NOT IN (SELECT id FROM runs)", ()
    for name, write in batch.keys.items():
        if write is None:
            yield "DELETE FROM kvs WHERE task = ? AND key = ?", name
        else:
            yield "REPLACE INTO kvs VALUES (?, ?, ?, ?, ?)", (*name, *write)


def _to_json(value: object) -> str:
    if isinstance(value, dict):
        value = without_nulls(value)
        if len(value.get("result", "")) > MAX_INLINE_RESULT_CHARS:
            del value["result"]
    return json.dumps(value)
