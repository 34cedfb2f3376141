"""The ledger: open runs, each task's standing, and pauses. Only the scheduler reads it.

It is apart from the history, and has room set aside, so that a locked history or a full disk stops
no job. A run stays here from its claim until the history has its outcome.
"""

from __future__ import annotations

import json
import sqlite3
from dataclasses import dataclass, field
from typing import Any

from ngnd.core.problem import RefusedError
from ngnd.core.run import Pause, Run, TaskState
from ngnd.store.records import decode_pause, decode_run, decode_task_state
from ngnd.system.sqlite import open_readonly, open_writable

VERSION = 1
RESERVE = 6 << 20  # bytes: some 10,000 runs
LARGE_RESULT = 1000  # a longer one is left to the run's spool
SCHEMA = f"""
    BEGIN;
    CREATE TABLE runs (id INTEGER PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE standings (id TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
    CREATE TABLE pauses (id TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
    CREATE TABLE facts (id TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
    CREATE TABLE reserve AS SELECT zeroblob({RESERVE});
    DROP TABLE reserve;
    PRAGMA user_version = {VERSION};
    COMMIT;
"""

Changes = dict[tuple[str, int | str], Any]  # by table and id; None deletes


@dataclass(slots=True)
class RecoveredState:
    """What the last scheduler left."""

    runs: list[Run] = field(default_factory=list)
    task_states: dict[str, TaskState] = field(default_factory=dict)
    pauses: dict[str, Pause] = field(default_factory=dict)
    last_id: int = 0
    boot: str = ""


class Ledger:
    def __init__(self, path: str) -> None:
        self._durable: bool | None = None
        try:
            self._db = open_writable(path, 0o600, timeout=1)
            version = self._db.execute("PRAGMA user_version").fetchone()[0]
            if version > VERSION:
                raise RefusedError(f"{path} is from a newer release; upgrade ngnd")
            self._db.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 200;"
                "PRAGMA cache_size = -256; PRAGMA secure_delete = OFF;" + SCHEMA * (version == 0)
            )
            # Closed last, this keeps SQLite from deleting the log, and with it the log's room.
            self._keeper = open_readonly(path)
            self._keeper.execute("SELECT 1 FROM facts").fetchall()
            self.memory = self._read()
        except (sqlite3.Error, ValueError, KeyError, TypeError) as error:
            fix = "if it is damaged, move it away (pauses will be forgotten)"
            if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_FULL", "SQLITE_IOERR")):
                fix = f"it needs {2 * RESERVE >> 20} MB on its disk"
            raise RefusedError(f"{path}: {error}; {fix}") from None

    def _read(self) -> RecoveredState:
        facts = self._read_table("facts")
        task_states, pauses = self._read_table("standings"), self._read_table("pauses")
        return RecoveredState(
            runs=[decode_run(stored) for stored in self._read_table("runs").values()],
            task_states={key: decode_task_state(stored) for key, stored in task_states.items()},
            pauses={key: decode_pause(stored) for key, stored in pauses.items()},
            last_id=facts.get("last_id", 0),
            boot=facts.get("boot", ""),
        )

    def _read_table(self, table: str) -> dict[Any, Any]:
        rows = self._db.execute(f"SELECT id, value FROM {table} ORDER BY id")
        return {key: json.loads(text) for key, text in rows}

    def write(self, changes: Changes, *, durable: bool) -> None:
        db = self._db
        if durable is not self._durable:
            db.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._durable = durable
        with db:
            db.execute("BEGIN IMMEDIATE")
            for (table, name), value in changes.items():
                if value is None:
                    db.execute(f"DELETE FROM {table} WHERE id = ?", (name,))
                else:
                    db.execute(f"REPLACE INTO {table} VALUES (?, ?)", (name, _text(value)))

    def close(self) -> None:
        self._db.close()
        self._keeper.close()


def _text(value: Any) -> str:
    if isinstance(value, dict):
        value = {name: item for name, item in value.items() if item is not None}
        if len(value.get("result", "")) > LARGE_RESULT:
            del value["result"]
    return json.dumps(value)
