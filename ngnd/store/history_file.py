"""Opening and closing the history's file for writing, and explaining why that fails."""

from __future__ import annotations

import contextlib
import os
import sqlite3
from dataclasses import dataclass

from ngnd.store import schema
from ngnd.system.sqlite import MEMORY, open_readonly, open_writable

_BUSY_TIMEOUT_S = 0.25


@dataclass(frozen=True, slots=True, kw_only=True)
class HistoryFile:
    """Where the history is, and what it records about the scheduler that writes it."""

    path: str
    host: str
    executor: str
    group: int | None = None  # the id of a group that may read it


def open_history(file: HistoryFile) -> sqlite3.Connection:
    """Open the file for writing, creating or migrating it if necessary."""
    is_new = not inode_of(file.path)
    db = open_writable(file.path, 0o600 if file.group is None else 0o640, _BUSY_TIMEOUT_S)
    try:
        if is_new and file.group is not None:
            os.chown(file.path, -1, file.group)
            os.chmod(file.path, 0o640)
        schema.migrate(db, file.path)
        db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;"
            "PRAGMA journal_size_limit = 8000000; PRAGMA cache_size = -1000"
        )
    except BaseException:
        db.close()
        raise
    return db


def close_history(db: sqlite3.Connection, path: str) -> None:
    """Record that the scheduler has stopped, and leave the file readable without write access.

    Such a reader cannot open a database in WAL mode whose WAL file is gone.
    """
    try:
        db.execute("DELETE FROM daemon")
        db.execute("PRAGMA journal_mode = DELETE")
    except sqlite3.Error:
        # It stays in WAL mode. SQLite keeps the WAL file if a read-only connection closes last.
        with contextlib.suppress(sqlite3.Error), contextlib.closing(open_readonly(path)) as reader:
            reader.execute("SELECT 1 FROM daemon").fetchall()
            db.close()
    db.close()


def inode_of(path: str) -> int:
    """0 if there is no such file."""
    if path != MEMORY:
        with contextlib.suppress(FileNotFoundError):
            return os.stat(path).st_ino
    return 0


def is_locked(error: Exception) -> bool:
    return _has_code(error, "SQLITE_BUSY")


def describe_error(error: Exception, path: str) -> str:
    """Why the history cannot be written, and the fix."""
    if is_locked(error):
        why = "is locked by another program; end its transaction"
    elif _has_code(error, "SQLITE_FULL") or _is_disk_full(path):
        why = "cannot be written: its disk is full; make room"
    elif _has_code(error, "SQLITE_CORRUPT", "SQLITE_NOTADB"):
        why = f"is damaged ({error}); move it away, and a new one is made"
    else:
        why = f"cannot be written: {getattr(error, 'strerror', None) or error}"
    return f"the history {path} {why}"


def _has_code(error: Exception, *prefixes: str) -> bool:
    return str(getattr(error, "sqlite_errorname", "")).startswith(prefixes)


def _is_disk_full(path: str) -> bool:
    with contextlib.suppress(OSError):
        return os.statvfs(os.path.dirname(path)).f_bavail == 0
    return False
