"""The ledger's file: its format, the disk space that it sets aside, and noticing its loss."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import time

from ngnd.core.problem import RefusedError
from ngnd.system import disk
from ngnd.system.sqlite import open_readonly, open_writable

RESERVED_BYTES = 8 << 20  # in free pages, and as much again in the WAL
_TOP_UP_BELOW_BYTES = RESERVED_BYTES - (1 << 20)
_SHRINK_ABOVE_BYTES = 8 * RESERVED_BYTES
_CHECKPOINT_AFTER_BYTES = 800_000
_BUSY_TIMEOUT_MS = 1000
_UPKEEP_RETRY_S = 5

# Each script makes the next version. The names in them are a released format.
_MIGRATIONS = (
    """
    CREATE TABLE runs (id INTEGER PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE standings (id TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
    CREATE TABLE pauses (id TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
    CREATE TABLE facts (id TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
    INSERT INTO facts VALUES ('incomplete', 'true');
    """,
    """
    CREATE TABLE results (id INTEGER PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE kvs (
        task TEXT NOT NULL, key TEXT NOT NULL, value TEXT, written_at INTEGER NOT NULL,
        confined_source TEXT, PRIMARY KEY (task, key)
    );
    """,
)
VERSION = len(_MIGRATIONS)
# The table's pages stay in the file, free. Two transactions, so that every page is really written.
_RESERVE_PAGES = f"""
    PRAGMA secure_delete = OFF;
    CREATE TABLE IF NOT EXISTS reserve AS SELECT zeroblob({RESERVED_BYTES});
    DROP TABLE reserve;
"""


class LedgerFile:
    """An open ledger. Its writer calls `note_written` and `tidy` after each transaction."""

    def __init__(self, path: str) -> None:
        self.free_bytes = 0  # in its free pages; any thread may read this
        self.has_stale_secrets = True  # in old frames of the WAL
        self._path = path
        self._wal_path = f"{path}-wal"
        self._bytes_since_checkpoint = 0
        self._next_upkeep_at = 0.0
        with contextlib.ExitStack() as on_error:
            self.db = open_writable(path, 0o600, _BUSY_TIMEOUT_MS / 1000)
            on_error.callback(self.db.close)
            self._set_up()
            # SQLite deletes the WAL file, and so frees its disk space, when the last connection
            # closes, unless that one is read-only.
            self._wal_keeper = open_readonly(path)
            on_error.callback(self._wal_keeper.close)
            self._wal_keeper.execute("SELECT 1 FROM facts").fetchall()
            self._page_bytes = self._pragma("page_size")
            self._count_free_pages()
            on_error.pop_all()
        self._stamp, self._wal_stamp = _stamp(path), _stamp(self._wal_path)

    def _set_up(self) -> None:
        version = self._pragma("user_version")
        if version > VERSION:
            raise RefusedError(f"{self._path} is from a newer release; upgrade ngnd")
        # Checkpoints are left to `tidy`, so that no claim waits for one, and so that any other
        # change to the main file is known to be another program's.
        self.db.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 0;"
            "PRAGMA cache_size = -256; PRAGMA secure_delete = ON;"
        )
        if scripts := "".join(_MIGRATIONS[version:]):
            self.db.executescript(f"BEGIN; {scripts} PRAGMA user_version = {VERSION}; COMMIT")

    def close(self) -> None:
        self.db.close()
        self._wal_keeper.close()

    def was_changed_by_others(self) -> bool:
        """Whether another program has deleted, replaced or written to it."""
        return (_stamp(self._path), _stamp(self._wal_path)) != (self._stamp, self._wal_stamp)

    def note_written(self, size_bytes: int) -> None:
        """A transaction of about this size has ended, whether or not it was committed."""
        self._bytes_since_checkpoint += size_bytes
        self._restamp_wal()
        with contextlib.suppress(sqlite3.Error):
            self._count_free_pages()

    def tidy(self) -> None:
        """Checkpoint, wipe the WAL and restore the reserve, as far as each is due and possible."""
        has_wrong_size = not _TOP_UP_BELOW_BYTES <= self.free_bytes <= _SHRINK_ABOVE_BYTES
        needs_upkeep = (
            (has_wrong_size or self.has_stale_secrets)
            and time.monotonic() >= self._next_upkeep_at
            # Space that is given up on a full disk may never come back.
            and disk.free_bytes(self._path) > self._upkeep_bytes()
        )
        needs_checkpoint = self._bytes_since_checkpoint > _CHECKPOINT_AFTER_BYTES
        if not (needs_upkeep or needs_checkpoint) or self.was_changed_by_others():
            return
        try:
            self.db.execute("PRAGMA wal_checkpoint(PASSIVE)")
            self._bytes_since_checkpoint = 0
            if needs_upkeep:
                if has_wrong_size:
                    self._resize_reserve()
                self._replace_wal()
        except (sqlite3.Error, OSError):  # if it matters, the next write fails and is reported
            self._next_upkeep_at = time.monotonic() + _UPKEEP_RETRY_S
        self._stamp = _restamp(self._path, self._stamp)
        self._restamp_wal()

    def _upkeep_bytes(self) -> int:
        """The disk space that upkeep may take: for new free pages, and for a WAL of full size."""
        _, wal_bytes, _ = self._wal_stamp
        missing = max(0, RESERVED_BYTES - self.free_bytes) + max(0, RESERVED_BYTES - wal_bytes)
        return missing + (1 << 20)

    def _resize_reserve(self) -> None:
        try:
            if self.free_bytes > _SHRINK_ABOVE_BYTES:
                self.db.execute("VACUUM")
            self.db.executescript(_RESERVE_PAGES)
        finally:
            self.db.execute("PRAGMA secure_delete = ON")
        self._count_free_pages()

    def _replace_wal(self) -> None:
        """Empty the WAL, and fill it with zeros, which SQLite takes for unused space."""
        self.db.execute("PRAGMA busy_timeout = 0")  # claims must not wait for a reader
        try:
            is_busy = self._pragma("wal_checkpoint(TRUNCATE)")
        finally:
            self.db.execute(f"PRAGMA busy_timeout = {_BUSY_TIMEOUT_MS}")
        self.has_stale_secrets = bool(is_busy)
        # One transaction may rewrite every page that is in use.
        used_bytes = self._pragma("page_count") * self._page_bytes - self.free_bytes
        with open(self._wal_path, "r+b") as wal:  # SQLite holds no locks on this file
            wal_bytes = RESERVED_BYTES + min(used_bytes, _SHRINK_ABOVE_BYTES)
            os.posix_fallocate(wal.fileno(), 0, wal_bytes)

    def _restamp_wal(self) -> None:
        self._wal_stamp = _restamp(self._wal_path, self._wal_stamp)

    def _count_free_pages(self) -> None:
        self.free_bytes = self._pragma("freelist_count") * self._page_bytes

    def _pragma(self, name: str) -> int:
        return int(self.db.execute(f"PRAGMA {name}").fetchone()[0])


def remove_files(path: str) -> None:
    for suffix in ("-wal", "-shm", ""):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path + suffix)


def _stamp(path: str) -> tuple[int, int, int]:
    """A file's inode, size and time of change. All are 0 if it is missing."""
    try:
        status = os.stat(path)
    except OSError:
        return 0, 0, 0
    return status.st_ino, status.st_size, status.st_mtime_ns


def _restamp(path: str, earlier: tuple[int, int, int]) -> tuple[int, int, int]:
    """The stamp after a write of our own, which cannot have changed the inode."""
    return earlier[0], *_stamp(path)[1:]
