"""The SQLite file of unsent messages, and of notes on what has been sent.

Its names are a stored format. Table `letters` has a row for each message: `lane` is its queue,
`topic` its task, and `body` the JSON of an `Alert` or a `Ping`. Table `notes` holds JSON values
under the key `clock`, a key `seen EVENT` for each recent event, and the keys of `notes.py`.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import sqlite3
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from ngnd.notify import OUTBOX_FILE
from ngnd.system.identity import boot_id
from ngnd.system.sqlite import is_damage, open_writable

log = logging.getLogger("ngnd")

PING_KIND = "ping"

_CLOCK_KEY = "clock"  # [boot id, uptime, wall clock, outbox clock], as of the last write
_SEEN_PREFIX = "seen "
_MAX_SEEN_EVENTS = 10_000  # more than the engine can repeat after a restart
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
_SELECT_MESSAGES = "SELECT id, lane, topic, kind, size FROM letters ORDER BY rowid"
_INSERT_MESSAGE = "REPLACE INTO letters (id, lane, topic, kind, size, body) VALUES (?,?,?,?,?,?)"


class QueuedMessage(NamedTuple):
    """What stays in memory of an unsent alert or ping. Its body is in the outbox."""

    id: str
    queue: str  # the name of the dispatcher's queue
    task: str  # messages about one task keep their order; empty if it is about none
    kind: str  # an alert's event, or PING_KIND
    size_bytes: int


class AlertOutbox:
    """Stores unsent messages and notes. Only the worker's thread uses it.

    Changes gather in memory until `sync`. If that fails they stay there, so alerts still go out
    when the disk is full.
    """

    def __init__(self, folder: str) -> None:
        self.path = os.path.join(folder, OUTBOX_FILE)
        self.error: str | None = None  # why the last `sync` failed
        self._db: sqlite3.Connection | None = None
        self._notes: dict[str, Any] = {}
        self._seen_keys: dict[str, None] = {}  # an ordered set, oldest first
        self._changed_keys: dict[str, None] = {}  # an ordered set
        self._added: dict[str, tuple[QueuedMessage, str]] = {}  # by id, with the body
        self._removed_ids: list[str] = []
        self._clock_at_boot: int | None = None

    def now(self) -> int:
        """Milliseconds on a clock that runs on across restarts, and that nobody can set.

        Only the time from one boot's last write to the next boot is taken from the wall clock.
        """
        uptime = _uptime_ms()
        if self._clock_at_boot is None:
            saved = self.get_note(_CLOCK_KEY) or ("", 0, 0, 0)
            saved_boot, saved_uptime, saved_wall, saved_now = saved[:4]
            same_boot = saved_boot == boot_id()
            elapsed = uptime - saved_uptime if same_boot else _wall_ms() - saved_wall
            self._clock_at_boot = saved_now + max(0, elapsed) - uptime
        return self._clock_at_boot + uptime

    def get_note(self, key: str) -> Any:
        return self._notes.get(key)

    def note_keys(self) -> list[str]:
        return list(self._notes)

    def set_note(self, key: str, value: Any) -> None:
        """Store a JSON value, or with None delete the note."""
        if self._notes.get(key) == value:
            return
        self._changed_keys[key] = None
        if value is None:
            del self._notes[key]
        else:
            self._notes[key] = value

    def mark_seen(self, event: str) -> bool:
        """Remember an event. Returns False if it had been seen already."""
        key = _SEEN_PREFIX + event
        if key in self._seen_keys:
            return False
        self._seen_keys[key] = None
        self._changed_keys[key] = None
        if len(self._seen_keys) > _MAX_SEEN_EVENTS:
            oldest = next(iter(self._seen_keys))
            del self._seen_keys[oldest]
            self._changed_keys[oldest] = None
        return True

    def add(self, queue: str, task: str, kind: str, body: Mapping[str, object]) -> QueuedMessage:
        text = json.dumps(body)
        message = QueuedMessage(os.urandom(12).hex(), queue, task, kind, len(text))
        self._added[message.id] = message, text
        return message

    def read_body(self, message: QueuedMessage) -> Any:
        if message.id in self._added or self._db is None:
            _, text = self._added[message.id]
        else:
            query = "SELECT body FROM letters WHERE id = ?"
            [(text,)] = self._db.execute(query, [message.id]).fetchall()
        return json.loads(text)

    def remove(self, message: QueuedMessage) -> None:
        if not self._added.pop(message.id, None):
            self._removed_ids.append(message.id)

    def sync(self) -> list[QueuedMessage]:
        """Write what has changed. The call that opens the file returns the messages found in it."""
        found: list[QueuedMessage] = []
        try:
            if self._db is None:
                self._db, found = self._open()
            if self._changed_keys or self._added or self._removed_ids:
                self._write(self._db)
            self.error = None
        except (sqlite3.Error, OSError, ValueError) as error:
            self.error = str(error)
        return found

    def close(self) -> None:
        self._changed_keys[_CLOCK_KEY] = None
        self.sync()
        if self._db:
            self._db.close()

    def _open(self) -> tuple[sqlite3.Connection, list[QueuedMessage]]:
        os.makedirs(os.path.dirname(self.path), 0o700, exist_ok=True)
        db = open_writable(self.path, 0o600, timeout=1)
        db.text_factory = bytes.decode  # so that bad text raises ValueError, as bad JSON does
        try:
            db.executescript(_SCHEMA)
            rows = db.execute("SELECT key, value FROM notes ORDER BY rowid").fetchall()
            notes = {key: json.loads(value) for key, value in rows}
            messages = [
                QueuedMessage(id=message_id, queue=queue, task=task, kind=kind, size_bytes=size)
                for message_id, queue, task, kind, size in db.execute(_SELECT_MESSAGES)
            ]
        except (sqlite3.Error, ValueError) as error:
            db.close()
            if is_damage(error) or isinstance(error, ValueError):
                os.replace(self.path, f"{self.path}.damaged")  # the next try makes a new file
                log.error("%s was damaged, so any unsent alerts are lost: %s", self.path, error)
            raise
        for key, value in notes.items():
            if key.startswith(_SEEN_PREFIX):
                self._seen_keys[key] = None
            elif key not in self._changed_keys:
                self._notes[key] = value
        return db, messages

    def _write(self, db: sqlite3.Connection) -> None:
        self.set_note(_CLOCK_KEY, [boot_id(), _uptime_ms(), _wall_ms(), self.now()])
        # Only an alert is worth waiting on the disk for; a ping or a note is soon replaced.
        has_alert = any(message.kind != PING_KIND for message, _ in self._added.values())
        db.execute(f"PRAGMA synchronous = {'FULL' if has_alert else 'NORMAL'}")
        rows = (
            (message.id, message.queue, message.task, message.kind, message.size_bytes, body)
            for message, body in self._added.values()
        )
        try:
            with db:
                db.execute("BEGIN IMMEDIATE")
                db.executemany("DELETE FROM letters WHERE id = ?", zip(self._removed_ids))
                db.executemany(_INSERT_MESSAGE, rows)
                for key in self._changed_keys:
                    if key in self._notes or key in self._seen_keys:
                        value = json.dumps(self._notes.get(key))
                        db.execute("REPLACE INTO notes VALUES (?, ?)", [key, value])
                    else:
                        db.execute("DELETE FROM notes WHERE key = ?", [key])
        except sqlite3.Error:
            with contextlib.suppress(sqlite3.Error):  # so that the WAL's space can be used again
                db.execute("PRAGMA wal_checkpoint(RESTART)")
            raise
        self._changed_keys, self._added, self._removed_ids = {}, {}, []


def _uptime_ms() -> int:
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME) // 1_000_000


def _wall_ms() -> int:
    return time.time_ns() // 1_000_000
