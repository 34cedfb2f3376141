"""Reading a history that no scheduler of this release has migrated yet."""

from __future__ import annotations

import contextlib
import re
import sqlite3
from typing import Any

from ngnd.store import schema
from ngnd.system.sqlite import MEMORY, open_readonly, open_writable

_INDEX_HINT = re.compile(r"\bINDEXED BY \w+")


class ConnectionWithoutHints(sqlite3.Connection):
    """Drops `INDEXED BY` from each query, since SQLite refuses it for a view."""

    def execute(self, sql: str, parameters: Any = (), /) -> sqlite3.Cursor:
        return super().execute(_INDEX_HINT.sub("", sql), parameters)


def open_older_history(path: str) -> sqlite3.Connection:
    """A read-only connection that has today's tables and columns. The file is not changed.

    A temporary view hides each table that lacks columns, and gives those their defaults.
    """
    db = open_readonly(path, factory=ConnectionWithoutHints)
    db.execute("PRAGMA temp_store = MEMORY")
    with contextlib.closing(open_writable(MEMORY, 0, 0)) as current:
        schema.migrate(current, MEMORY)
        tables = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
        for (table,) in current.execute(tables).fetchall():
            present = _column_defaults(db, table)
            added = [
                f'{default or "NULL"} AS "{name}"'
                for name, default in _column_defaults(current, table).items()
                if name not in present
            ]
            if added and present:
                query = f"SELECT *, {', '.join(added)} FROM main.{table}"
                db.execute(f"CREATE TEMP VIEW {table} AS {query}")
            elif added:
                db.execute(f"CREATE TEMP VIEW {table} AS SELECT {', '.join(added)} WHERE false")
    return db


def _column_defaults(db: sqlite3.Connection, table: str) -> dict[str, str | None]:
    """Each column's default, as SQL. Empty if there is no such table."""
    return dict(db.execute("SELECT name, dflt_value FROM pragma_table_info(?)", [table]))
