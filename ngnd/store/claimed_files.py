"""The files that have had their run under a `watch`, kept so that a restart does not repeat it."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Sequence

from ngnd.core.watch import WatchedFile
from ngnd.system.sqlite import open_writable

# A path is a blob, since a file's name need not be UTF-8. An inode may not fit SQLite's integers.
_SCHEMA = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = FULL;
    CREATE TABLE IF NOT EXISTS claimed_files (
        task TEXT NOT NULL, path BLOB NOT NULL,
        inode TEXT NOT NULL, size INTEGER NOT NULL, mtime_ns TEXT NOT NULL,
        UNIQUE (task, path)
    );
"""


class ClaimedFiles:
    """A SQLite file in the state folder. It is opened on first use, and used by one thread."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._db: sqlite3.Connection | None = None

    def load(self, key: str) -> list[WatchedFile]:
        """A task's files, oldest claim first."""
        query = (
            "SELECT path, inode, size, mtime_ns FROM claimed_files WHERE task = ? ORDER BY rowid"
        )
        return [
            WatchedFile(os.fsdecode(path), int(inode), size, int(mtime_ns))
            for path, inode, size, mtime_ns in self._open().execute(query, (key,))
        ]

    def save(self, key: str, files: Sequence[WatchedFile], gone: Sequence[str]) -> None:
        """Claim some files and forget other paths, safely against a power cut."""
        with self._open() as db:
            db.execute("BEGIN IMMEDIATE")
            db.executemany(
                "DELETE FROM claimed_files WHERE task = ? AND path = ?",
                [(key, os.fsencode(path)) for path in gone],
            )
            db.executemany(
                "REPLACE INTO claimed_files VALUES (?, ?, ?, ?, ?)",
                [
                    (key, os.fsencode(file.path), str(file.inode), file.size, str(file.mtime_ns))
                    for file in files
                ],
            )

    def close(self) -> None:
        if self._db:
            self._db.close()

    def _open(self) -> sqlite3.Connection:
        if self._db is None:
            db = open_writable(self.path, 0o600, timeout=1)
            db.executescript(_SCHEMA)
            self._db = db
        return self._db
