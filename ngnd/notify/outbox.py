"""What has still to be sent, and notes on what has been, in a private SQLite file.

Changes gather in memory until `sync`. If that fails they stay there, so a full disk stops nothing.
"""

from __future__ import annotations

import contextlib
import json
import os
import sqlite3
import time
from typing import Any, NamedTuple

from ngnd.notify import OUTBOX
from ngnd.system.identity import boot_id
from ngnd.system.sqlite import open_writable

_REMEMBERED = 10_000  # events; more than a restart can tell again
_SCHEMA = """
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA auto_vacuum = FULL;
    PRAGMA journal_mode = WAL;
    PRAGMA journal_size_limit = 1000000;
    PRAGMA cache_size = 64;
    CREATE TABLE IF NOT EXISTS notes (key TEXT PRIMARY KEY, value TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS letters (
        id TEXT PRIMARY KEY, lane TEXT, topic TEXT, kind TEXT, size INTEGER, body TEXT
    );
"""


class Slip(NamedTuple):
    """What stays in memory of a letter."""

    id: str
    lane: str  # a channel's name, or `ping KEY`
    topic: str  # letters on one topic keep their order
    kind: str  # an alert's event, or `ping`
    size: int


class Outbox:
    def __init__(self, folder: str) -> None:
        self.path = os.path.join(folder, OUTBOX)
        self.error: str | None = None
        self.notes: dict[str, Any] = {}
        self._db: sqlite3.Connection | None = None
        self._changed: dict[str, None] = {}
        self._added: dict[str, tuple[Slip, str]] = {}
        self._removed: list[str] = []
        self._seen: dict[str, None] = {}
        self._zero: int | None = None

    def now(self) -> int:
        """Milliseconds on a clock that runs on across restarts, and that nobody can set.

        Only the time from one boot's last note to the next boot is taken from the wall clock.
        """
        up = _uptime()
        if self._zero is None:
            boot, then_up, then_wall, then = self.notes.get("clock") or ("", 0, 0, 0)
            passed = up - then_up if boot == boot_id() else _wall() - then_wall
            self._zero = then + max(0, passed) - up
        return self._zero + up

    def note(self, key: str, value: Any) -> None:
        """Remember a JSON value; None forgets it."""
        if self.notes.get(key) != value:
            self._changed[key] = None
            if value is None:
                del self.notes[key]
            else:
                self.notes[key] = value

    def is_new(self, event: str) -> bool:
        key = f"seen {event}"
        if key in self._seen:
            return False
        self._seen[key] = self._changed[key] = None
        if len(self._seen) > _REMEMBERED:
            oldest = next(iter(self._seen))
            del self._seen[oldest]
            self._changed[oldest] = None
        return True

    def add(self, lane: str, topic: str, kind: str, letter: object) -> Slip:
        body = json.dumps(letter)
        slip = Slip(os.urandom(12).hex(), lane, topic, kind, len(body))
        self._added[slip.id] = slip, body
        return slip

    def read(self, slip: Slip) -> Any:
        if slip.id in self._added or self._db is None:
            return json.loads(self._added[slip.id][1])
        rows = self._db.execute("SELECT body FROM letters WHERE id = ?", [slip.id]).fetchall()
        return json.loads(rows[0][0])

    def remove(self, slip: Slip) -> None:
        if not self._added.pop(slip.id, None):
            self._removed.append(slip.id)

    def sync(self) -> list[Slip]:
        """Write what has changed. Returns the letters of earlier days, once they can be read."""
        found: list[Slip] = []
        try:
            if self._db is None:
                self._db, found = self._open()
            if self._changed or self._added or self._removed:
                self._write(self._db)
            self.error = None
        except (sqlite3.Error, OSError) as error:
            self.error = str(error)
        return found

    def close(self) -> None:
        self._changed["clock"] = None
        self.sync()
        if self._db:
            self._db.close()

    def _open(self) -> tuple[sqlite3.Connection, list[Slip]]:
        os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
        db = open_writable(self.path, 0o600, timeout=1)
        try:
            db.executescript(_SCHEMA)
            notes = db.execute("SELECT key, value FROM notes ORDER BY rowid").fetchall()
            slips = db.execute("SELECT id, lane, topic, kind, size FROM letters ORDER BY rowid")
            found = [Slip(*row) for row in slips]
        except sqlite3.Error as error:
            db.close()
            if error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                os.replace(self.path, f"{self.path}.damaged")  # the next try starts afresh
            raise
        for key, value in notes:
            if key.startswith("seen "):
                self._seen[key] = None
            elif key not in self._changed:
                self.notes[key] = json.loads(value)
        return db, found

    def _write(self, db: sqlite3.Connection) -> None:
        self.note("clock", [boot_id(), _uptime(), _wall(), self.now()])
        # Only an alert is worth waiting on the disk for; a ping or a note is soon replaced.
        urgent = any(slip.kind != "ping" for slip, _ in self._added.values())
        db.execute(f"PRAGMA synchronous = {'FULL' if urgent else 'NORMAL'}")
        try:
            with db:
                db.execute("BEGIN IMMEDIATE")
                db.executemany("DELETE FROM letters WHERE id = ?", zip(self._removed))
                rows = ((*slip, body) for slip, body in self._added.values())
                db.executemany("REPLACE INTO letters VALUES (?, ?, ?, ?, ?, ?)", rows)
                for key in self._changed:
                    if key in self.notes or key in self._seen:
                        value = json.dumps(self.notes.get(key))
                        db.execute("REPLACE INTO notes VALUES (?, ?)", [key, value])
                    else:
                        db.execute("DELETE FROM notes WHERE key = ?", [key])
        except sqlite3.Error:
            with contextlib.suppress(sqlite3.Error):  # so that the log's room can be used again
                db.execute("PRAGMA wal_checkpoint(RESTART)")
            raise
        self._changed, self._added, self._removed = {}, {}, []


def _uptime() -> int:
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) // 1_000_000


def _wall() -> int:
    return time.time_ns() // 1_000_000
