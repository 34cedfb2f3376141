"""Running SQL that a person typed. Unless they ask to write, it can only read."""

from __future__ import annotations

import sqlite3
import time
from itertools import chain
from typing import Any, NamedTuple

from ngnd.core.suggest import did_you_mean
from ngnd.system.sqlite import open_readonly, open_writable

WRITE_TIMEOUT_S = 30  # to wait for the scheduler's own write
MAX_COLUMNS = 100  # with the limit on one value, this bounds the memory that a row can take

# Given an argument, any other pragma sets something.
_READ_ONLY_PRAGMAS = {
    "table_info",
    "table_xinfo",
    "table_list",
    "index_list",
    "index_info",
    "index_xinfo",
    "foreign_key_list",
    "foreign_key_check",
    "integrity_check",
    "quick_check",
}
_WRITE_ERRORS = ("SQLITE_AUTH", "SQLITE_READONLY")


class LimitedResult(NamedTuple):
    """The rows of a query, and whether a limit cut them short."""

    columns: list[str]
    rows: list[tuple[Any, ...]]
    truncated: bool


def connect(path: str, *, write: bool) -> sqlite3.Connection:
    """Open any SQLite file for a person's own statements."""
    if write:
        db = open_writable(path, 0o600, WRITE_TIMEOUT_S)
    else:
        db = open_readonly(path)
        _forbid_writes(db)
    db.text_factory = lambda raw: raw.decode(errors="backslashreplace")
    return db


def _forbid_writes(db: sqlite3.Connection) -> None:
    """Close the gaps in a read-only connection: it can still attach, and so create, other files."""
    db.execute("PRAGMA query_only = ON")
    db.set_authorizer(_authorize)


def _authorize(action: int, name: str | None, argument: str | None, *_: object) -> int:
    if action == sqlite3.SQLITE_PRAGMA and name:
        name = name.lower()
        sets_a_value = argument is not None and name not in _READ_ONLY_PRAGMAS
        refused = sets_a_value or name == "wal_checkpoint"
    else:
        refused = action == sqlite3.SQLITE_ATTACH  # VACUUM INTO attaches too
    return sqlite3.SQLITE_DENY if refused else sqlite3.SQLITE_OK


def tried_to_write(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorname", None) in _WRITE_ERRORS


def table_columns(db: sqlite3.Connection) -> dict[str, list[str]]:
    """Each table's columns, without internal tables."""
    sql = """SELECT t.name, c.name FROM sqlite_master AS t, pragma_table_info(t.name) AS c
        WHERE t.type = 'table' AND t.name NOT GLOB 'sqlite_*' AND t.name NOT GLOB '_*'
        ORDER BY t.rowid, c.cid"""
    columns: dict[str, list[str]] = {}
    for table, column in db.execute(sql):
        columns.setdefault(table, []).append(column)
    return columns


def describe_error(db: sqlite3.Connection, error: sqlite3.Error) -> str:
    """SQLite's message, with a suggestion for a mistyped table or column."""
    fault, _, name = str(error).partition(": ")
    if fault == "no such table":
        return f"{error}{did_you_mean(name, table_columns(db))}"
    if fault == "no such column":
        known = chain.from_iterable(table_columns(db).values())
        return f"{error}{did_you_mean(name.rpartition('.')[2], known)}"
    return str(error)


def limited_query(
    db: sqlite3.Connection, sql: str, *, max_rows: int, max_bytes: int, timeout_s: float
) -> LimitedResult:
    """Run one statement within limits. They stay on the connection, so close it afterwards.

    Past `max_rows`, or about `max_bytes` in all, the result is truncated. Raises sqlite3.Error for
    a bad statement, a write, one value over `max_bytes`, or running out of time.
    """
    _forbid_writes(db)
    db.setlimit(sqlite3.SQLITE_LIMIT_COLUMN, MAX_COLUMNS)
    db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, max_bytes)
    deadline = time.monotonic() + timeout_s
    db.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
    rows: list[tuple[Any, ...]] = []
    size = 0
    try:
        cursor = db.execute(sql)
        columns = [column[0] for column in cursor.description or ()]
        for row in cursor:
            size += sum(len(value) if isinstance(value, str | bytes) else 8 for value in row)
            if len(rows) == max_rows or size > max_bytes:
                return LimitedResult(columns, rows, truncated=True)
            rows.append(row)
    except sqlite3.Error as error:
        if time.monotonic() > deadline:
            raise sqlite3.OperationalError(f"stopped after {timeout_s:g} seconds") from None
        if tried_to_write(error):
            raise sqlite3.OperationalError("only reading is allowed here") from None
        raise
    return LimitedResult(columns, rows, truncated=False)
