"""Opening and closing the history's file for writing, and explaining why that fails."""

from __future__ import annotations

import contextlib
import os
import sqlite3
from dataclasses import dataclass

from ngnd.store import schema
from ngnd.system import disk
from ngnd.system.sqlite import MEMORY, has_code, is_damage, open_readonly, open_writable

_BUSY_TIMEOUT_S = 0.25
_KEPT_WAL_BYTES = 8_000_000  # SQLite cuts a longer WAL to this, once no reader needs it
_MAX_WAL_BYTES = 64 << 20
_MAX_WAL_PERCENT_OF_ROOM = 25  # a checkpoint needs as much again, and jobs need room too


class LongReaderError(sqlite3.OperationalError):
    """The WAL is at its limit, and a reader keeps it from being emptied."""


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
            f"PRAGMA journal_size_limit = {_KEPT_WAL_BYTES}; PRAGMA cache_size = -1000"
        )
    except BaseException:
        db.close()
        raise
    return db


def limit_wal(db: sqlite3.Connection, path: str) -> None:
    """Call this before each write. While a reader's transaction is open, the WAL can only grow."""
    try:
        size = 0 if path == MEMORY else os.stat(_wal_path(db)).st_size
    except FileNotFoundError:
        return
    if size <= _KEPT_WAL_BYTES:
        return
    room = size + disk.free_bytes(path)
    if size > min(_MAX_WAL_BYTES, room * _MAX_WAL_PERCENT_OF_ROOM // 100):
        is_busy = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
        if is_busy:
            raise LongReaderError


def _wal_path(db: sqlite3.Connection) -> str:
    """Beside the file itself, if its path is a symbolic link."""
    return f"{db.execute('PRAGMA database_list').fetchone()[2]}-wal"


def reuse_wal(db: sqlite3.Connection) -> None:
    """Let the next write start at the top of the WAL. SQLite tries that only after a commit."""
    with contextlib.suppress(sqlite3.Error):
        db.execute("PRAGMA wal_checkpoint(PASSIVE)")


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
    return has_code(error, "SQLITE_BUSY") or isinstance(error, LongReaderError)


def describe_error(error: Exception, path: str) -> str:
    """Why the history cannot be written, and the fix."""
    if isinstance(error, LongReaderError):
        why = "cannot be written while another program keeps reading it; end its query"
    elif is_locked(error):
        why = "is locked by another program; end its transaction"
    elif has_code(error, "SQLITE_FULL") or is_disk_full(path):
        why = "cannot be written: its disk is full; make room"
    elif is_damage(error):
        why = f"is damaged ({error}); restore a backup, or move it away to start a new one"
    else:
        why = f"cannot be written: {getattr(error, 'strerror', None) or error}"
    return f"the history {path} {why}"


def is_disk_full(path: str) -> bool:
    with contextlib.suppress(OSError):
        return os.statvfs(os.path.dirname(path)).f_bavail == 0
    return False
