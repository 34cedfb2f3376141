"""Running SQL that a person typed, so that it can only read."""

from __future__ import annotations

import sqlite3
import time
from typing import Any, NamedTuple

# Given an argument, any other pragma sets something.
_ASKING_PRAGMAS = frozenset(
    ("table_info", "table_xinfo", "table_list", "index_list", "index_info", "index_xinfo")
) | {"foreign_key_list", "foreign_key_check", "integrity_check", "quick_check"}
_REFUSALS = ("SQLITE_AUTH", "SQLITE_READONLY")


class Result(NamedTuple):
    columns: list[str]
    rows: list[tuple[Any, ...]]
    truncated: bool


def only_read(db: sqlite3.Connection) -> None:
    """Close the gaps in a read-only connection: it can still attach, and so create, other files."""
    db.execute("PRAGMA query_only = ON")
    db.set_authorizer(_authorize)


def _authorize(action: int, name: str | None, argument: str | None, *_: object) -> int:
    if action == sqlite3.SQLITE_PRAGMA and name:
        name = name.lower()
        refused = name == "wal_checkpoint" or not (argument is None or name in _ASKING_PRAGMAS)
    else:
        refused = action == sqlite3.SQLITE_ATTACH  # VACUUM INTO attaches too
    return sqlite3.SQLITE_DENY if refused else sqlite3.SQLITE_OK


def tried_to_write(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorname", None) in _REFUSALS


def query(db: sqlite3.Connection, sql: str, *, rows: int, size: int, seconds: float) -> Result:
    """Run one statement within limits, on a read-only connection that is closed afterwards.

    Past `rows`, or about `size` bytes in all, the result is truncated. Raises sqlite3.Error for a
    bad statement, a write, one value over `size`, or running out of time.
    """
    only_read(db)
    db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, size)
    deadline = time.monotonic() + seconds
    db.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
    found: list[tuple[Any, ...]] = []
    try:
        cursor = db.execute(sql)
        columns = [column[0] for column in cursor.description or ()]
        for row in cursor:
            size -= sum(len(value) if isinstance(value, str | bytes) else 8 for value in row)
            if len(found) == rows or size < 0:
                return Result(columns, found, True)
            found.append(row)
    except sqlite3.Error as error:
        if time.monotonic() > deadline:
            raise sqlite3.OperationalError(f"stopped after {seconds:g} seconds") from None
        if tried_to_write(error):
            raise sqlite3.OperationalError("only reading is allowed here") from None
        raise
    return Result(columns, found, False)
