"""The table `task_definitions` as a schedule writes it, and the two tables that go with it.

`ngn_task_changes` lists the keys that were written, so that other instances read only those rows.
`ngn_task_claims` says which instance has each time of a one-off row. Both are stored formats.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from ngnd.core.problem import RefusedError
from ngnd.core.units import DAY_MS
from ngnd.fleet.connections import (
    CoordinatorError,
    DatabaseConnection,
    PostgresConnection,
    Row,
    SqliteConnection,
)
from ngnd.sources.postgres import PostgresSource
from ngnd.sources.rows import COLUMNS
from ngnd.sources.sqlite import CREATE_TABLE, SqliteSource
from ngnd.system.sqlite import open_writable

TIMEOUT_S = 10.0
_CHANGES_KEPT_MS = 600_000  # an instance that is further behind reads the whole table
_CLAIMS_KEPT_MS = DAY_MS  # after its row has gone, so that a repeated `add` does not run it again
_PRUNE_INTERVAL_S = 60.0

ROW_COLUMNS = ", ".join(f"d.{name}" for name in COLUMNS)
_CREATE_CHANGES = """CREATE TABLE IF NOT EXISTS ngn_task_changes (
    id BIGINT PRIMARY KEY, key TEXT NOT NULL, changed_at BIGINT NOT NULL)"""
_CREATE_CLAIMS = """CREATE TABLE IF NOT EXISTS ngn_task_claims (
    key TEXT NOT NULL, scheduled_for BIGINT NOT NULL, holder TEXT NOT NULL,
    seen_at BIGINT NOT NULL, finished INTEGER NOT NULL, PRIMARY KEY (key, scheduled_for))"""
# Every write takes this first, so that changes commit in the order of their ids.
_LOCK = "{schema_lock}"
LAST_CHANGE = "(SELECT coalesce(max(id), 0) FROM ngn_task_changes)"
_LOG_CHANGE = f"INSERT INTO ngn_task_changes VALUES ({LAST_CHANGE} + 1, :key, {{now}})"
# Not an upsert, since a program's own table may have no unique index, or more columns.
_PUT = [
    f"""UPDATE task_definitions SET {", ".join(f"{name} = :{name}" for name in COLUMNS[1:])}
    WHERE key = :key""",
    f"""INSERT INTO task_definitions ({", ".join(COLUMNS)})
    SELECT {", ".join(f":{name}" for name in COLUMNS)}
    WHERE NOT EXISTS (SELECT 1 FROM task_definitions WHERE key = :key)""",
    _LOG_CHANGE,
]
_PRUNE = [
    f"""DELETE FROM ngn_task_changes
    WHERE changed_at < {{now}} - {_CHANGES_KEPT_MS} AND id < {LAST_CHANGE}""",
    f"""DELETE FROM ngn_task_claims AS c WHERE seen_at < {{now}} - {_CLAIMS_KEPT_MS}
    AND NOT EXISTS (SELECT 1 FROM task_definitions d WHERE d.key = c.key)""",
]
_CHANGES = f"""SELECT c.id AS change_id, c.key AS changed_key, {ROW_COLUMNS}
FROM ngn_task_changes c LEFT JOIN task_definitions d ON d.key = c.key
WHERE c.id > :after ORDER BY c.id"""

_open_tables: weakref.WeakSet[DefinitionTable] = weakref.WeakSet()


class DefinitionTable:
    """Reads and writes the tables of one source. Calls block, and any thread may make them."""

    def __init__(self, source: SqliteSource | PostgresSource) -> None:
        self.source = source
        self._path = source.path if isinstance(source, SqliteSource) else None
        self._connection: DatabaseConnection | None = None
        self._lock = threading.RLock()
        self._has_tables = False
        self._prune_at = 0.0  # by time.monotonic
        _open_tables.add(self)

    def put(self, row: Row) -> None:
        """Add a row, or replace the one that has its key."""
        # As text, which PostgreSQL takes for a boolean column as well as for an integer one.
        self.write(_PUT, [], row | {"enabled": str(row["enabled"])})

    def delete(self, key: str) -> bool:
        """Returns whether there was such a row."""
        find = "SELECT 1 AS found FROM task_definitions WHERE key = :key"
        [found] = self.write([], [find], {"key": key})
        self.write(["DELETE FROM task_definitions WHERE key = :key", _LOG_CHANGE], [], {"key": key})
        return bool(found)

    def write(
        self, writes: Sequence[str], reads: Sequence[str], values: Mapping[str, Any]
    ) -> list[list[Row]]:
        """Commit `writes`, which must be safe to repeat, and return each read's rows."""
        with self._lock:
            if writes and time.monotonic() >= self._prune_at:
                self._prune_at = time.monotonic() + _PRUNE_INTERVAL_S
                writes = [*writes, *_PRUNE]
            is_retry = self._connection is None
            while True:
                try:
                    self._create_if_missing()
                    return self._exchange([_LOCK, *writes] if writes else [], reads, values)
                except (CoordinatorError, sqlite3.Error, OSError) as error:
                    self.close()
                    if is_retry:
                        raise RefusedError(f"the source cannot be written: {error}") from None
                    is_retry = True  # the server may have restarted since the last call

    def last_change(self) -> int:
        """The id of the latest change. Like `changes_after`, it raises CoordinatorError."""
        with self._lock:
            if not self.has_table("ngn_task_changes"):
                return 0
            [[row]] = self._exchange([], [f"SELECT {LAST_CHANGE} AS id"], {})
            return int(row["id"])

    def changes_after(self, change_id: int) -> list[Row]:
        """The later changes, each with the row as it is now. A deleted row has no `key`."""
        with self._lock:
            if not (change_id or self.has_table("ngn_task_changes")):
                return []
            return self._exchange([], [_CHANGES], {"after": change_id})[0]

    def has_table(self, name: str) -> bool:
        if self._path is None:
            query = "SELECT 1 AS found WHERE to_regclass(:name) IS NOT NULL"
        elif os.path.exists(self._path):
            query = "SELECT 1 AS found FROM sqlite_master WHERE name = :name"
        else:
            return False
        with self._lock:
            return bool(self._exchange([], [query], {"name": name})[0])

    def close(self) -> None:
        """Disconnect. The next call connects again."""
        with self._lock:
            if self._connection:
                self._connection.close()
            self._connection, self._has_tables = None, False

    def _create_if_missing(self) -> None:
        if self._has_tables:
            return
        if self._path and not os.path.exists(self._path):
            # Only a new file: the journal mode of a program's own database is its own choice.
            new_file = contextlib.closing(open_writable(self._path, 0o600, TIMEOUT_S))
            # Workers that start together may find it locked, and then one of them sets the mode.
            with new_file as db, contextlib.suppress(sqlite3.OperationalError):
                db.execute("PRAGMA journal_mode = WAL")
        suffix = " WITHOUT ROWID" if self._path else ""
        tables = {
            "task_definitions": CREATE_TABLE,
            "ngn_task_changes": _CREATE_CHANGES + suffix,
            "ngn_task_claims": _CREATE_CLAIMS + suffix,
        }
        # PostgreSQL wants the right to create a table even if it exists.
        if missing := [create for name, create in tables.items() if not self.has_table(name)]:
            self._exchange([_LOCK, *missing], [], {})
        self._has_tables = True

    def _exchange(
        self, writes: Sequence[str], reads: Sequence[str], values: Mapping[str, Any]
    ) -> list[list[Row]]:
        if self._connection is None:
            source = self.source
            if isinstance(source, SqliteSource):
                self._connection = SqliteConnection(source.path, TIMEOUT_S, set_wal=False)
            else:
                self._connection = PostgresConnection(source.url, TIMEOUT_S)
        return self._connection.exchange(writes, reads, values)


def _disconnect_before_fork() -> None:
    """A child must neither use nor close its parent's connection."""
    for table in list(_open_tables):
        table.close()


os.register_at_fork(before=_disconnect_before_fork)
