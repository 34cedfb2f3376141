"""The ledger: open runs, task states and pauses. Only the scheduler reads it.

It is separate from the history, and has disk space reserved, so that a locked history or a full
disk stops no job. A run stays here from its claim until the history has its outcome.

The table names and the keys of `facts` are a released format, as are the keys in `records.py`.
"""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ngnd.core.problem import RefusedError
from ngnd.core.run import Pause, Run, TaskState
from ngnd.store.records import (
    LedgerRun,
    StoredPause,
    StoredTaskState,
    decode_pause,
    decode_run,
    decode_task_state,
)
from ngnd.system.sqlite import open_readonly, open_writable

VERSION = 1
_RESERVED_BYTES = 6 << 20  # enough for some 10,000 runs
_MAX_RESULT_CHARS = 1000  # a longer result is recovered from the run's spool
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE runs (id INTEGER PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE standings (id TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
    CREATE TABLE pauses (id TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
    CREATE TABLE facts (id TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
    CREATE TABLE reserve AS SELECT zeroblob({_RESERVED_BYTES});
    DROP TABLE reserve;  -- its pages stay in the file, free
    PRAGMA user_version = {VERSION};
    COMMIT;
"""


@dataclass(slots=True)
class RecoveredState:
    """What the previous scheduler left in the ledger."""

    runs: list[Run] = field(default_factory=list)
    task_states: dict[str, TaskState] = field(default_factory=dict)
    pauses: dict[str, Pause] = field(default_factory=dict)
    last_id: int = 0  # the highest run id used
    boot: str = ""  # the id of the boot in which it ran


@dataclass(slots=True)
class LedgerBatch:
    """Changes to write in one transaction. In the mappings, None deletes the record."""

    runs: dict[int, LedgerRun | None] = field(default_factory=dict)
    task_states: dict[str, StoredTaskState | None] = field(default_factory=dict)
    pauses: dict[str, StoredPause | None] = field(default_factory=dict)
    last_id: int | None = None  # None if unchanged
    boot: str | None = None  # None if unchanged
    durable: bool = False  # whether it must survive a power cut, which costs an fsync

    def merge(self, later: LedgerBatch) -> LedgerBatch:
        self.runs |= later.runs
        self.task_states |= later.task_states
        self.pauses |= later.pauses
        self.last_id = later.last_id or self.last_id
        self.boot = later.boot or self.boot
        self.durable |= later.durable
        return self


class Ledger:
    """The ledger's SQLite file. It is read once, when opened, and after that only written."""

    def __init__(self, path: str) -> None:
        self._durable: bool | None = None  # what `PRAGMA synchronous` is set for
        try:
            self._db = open_writable(path, 0o600, timeout=1)
            version = self._db.execute("PRAGMA user_version").fetchone()[0]
            if version > VERSION:
                raise RefusedError(f"{path} is from a newer release; upgrade ngnd")
            self._db.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 200;"
                "PRAGMA cache_size = -256; PRAGMA secure_delete = OFF;"
            )
            if version == 0:
                self._db.executescript(_SCHEMA)
            # SQLite deletes the WAL file, and so frees its disk space, when the last connection
            # closes, unless that one is read-only.
            self._wal_keeper = open_readonly(path)
            self._wal_keeper.execute("SELECT 1 FROM facts").fetchall()
            self.recovered = self._read()
        except (sqlite3.Error, ValueError, KeyError, TypeError) as error:
            fix = "if it is damaged, move it away (pauses will be forgotten)"
            if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_FULL", "SQLITE_IOERR")):
                fix = f"it needs {2 * _RESERVED_BYTES >> 20} MB on its disk"
            raise RefusedError(f"{path}: {error}; {fix}") from None

    def write(self, batch: LedgerBatch) -> None:
        rows = list(_rows(batch))
        if not rows:
            return
        db = self._db
        if batch.durable is not self._durable:
            db.execute(f"PRAGMA synchronous = {'FULL' if batch.durable else 'NORMAL'}")
            self._durable = batch.durable
        with db:
            db.execute("BEGIN IMMEDIATE")
            for table, key, value in rows:
                if value is None:
                    db.execute(f"DELETE FROM {table} WHERE id = ?", (key,))
                else:
                    db.execute(f"REPLACE INTO {table} VALUES (?, ?)", (key, _to_json(value)))

    def close(self) -> None:
        self._db.close()
        self._wal_keeper.close()

    def _read(self) -> RecoveredState:
        facts = dict(self._read_table("facts"))
        return RecoveredState(
            runs=[decode_run(stored) for _, stored in self._read_table("runs")],
            task_states={
                key: decode_task_state(stored) for key, stored in self._read_table("standings")
            },
            pauses={key: decode_pause(stored) for key, stored in self._read_table("pauses")},
            last_id=facts.get("last_id", 0),
            boot=facts.get("boot", ""),
        )

    def _read_table(self, table: str) -> Iterator[tuple[Any, Any]]:
        for key, text in self._db.execute(f"SELECT id, value FROM {table} ORDER BY id"):
            yield key, json.loads(text)


def _rows(batch: LedgerBatch) -> Iterator[tuple[str, int | str, object]]:
    """Each change as a table, an id and a value."""
    tables: dict[str, Mapping[Any, object]] = {
        "runs": batch.runs,
        "standings": batch.task_states,
        "pauses": batch.pauses,
    }
    for table, changes in tables.items():
        for key, value in changes.items():
            yield table, key, value
    if batch.last_id is not None:
        yield "facts", "last_id", batch.last_id
    if batch.boot is not None:
        yield "facts", "boot", batch.boot


def _to_json(value: object) -> str:
    if isinstance(value, dict):
        value = {name: item for name, item in value.items() if item is not None}
        if len(value.get("result", "")) > _MAX_RESULT_CHARS:
            del value["result"]
    return json.dumps(value)
