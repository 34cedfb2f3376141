"""Each loaded task's definition, kept for a start at which its source is broken."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import sqlite3
import threading
from collections.abc import Mapping
from typing import NamedTuple

from ngnd.system.sqlite import open_writable

_RETRY = 10.0
_TABLE = """CREATE TABLE IF NOT EXISTS definitions (
    key TEXT PRIMARY KEY, source BLOB, unit BLOB, enabled INTEGER, written TEXT
)"""

log = logging.getLogger(__name__)


class Kept(NamedTuple):
    source: str
    unit: str
    enabled: bool
    written: str


class LastGood:
    """Saving happens in a thread that lives only while there is something to save."""

    def __init__(self, state: str) -> None:
        self._path = os.path.join(state, "last-good.sqlite")
        self._unsaved: dict[str, Kept | None] = {}
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None

    def load(self) -> dict[str, Kept]:
        if not os.path.exists(self._path):
            return {}
        try:
            name = functools.cache(os.fsdecode)
            with contextlib.closing(self._open()) as db:
                return {
                    key: Kept(name(source), os.fsdecode(unit), bool(enabled), written)
                    for key, source, unit, enabled, written in db.execute(
                        "SELECT * FROM definitions"
                    )
                }
        except (OSError, sqlite3.Error) as error:
            log.warning("cannot read the last good definitions in %s: %s", self._path, error)
            if type(error) is sqlite3.DatabaseError:  # damaged, as opposed to busy or full
                with contextlib.suppress(OSError):
                    os.replace(self._path, f"{self._path}.damaged")
            return {}

    def save(self, changes: Mapping[str, Kept | None]) -> None:
        with self._lock:
            self._unsaved.update(changes)
            if self._unsaved and not self._thread:
                self._thread = threading.Thread(target=self._run, name="last-good", daemon=True)
                self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if thread := self._thread:
            thread.join(10)

    def _open(self) -> sqlite3.Connection:
        os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
        return open_writable(self._path, 0o600, 5)

    def _run(self) -> None:
        warned = False
        while True:
            with self._lock:
                changes, self._unsaved = self._unsaved, {}
                if not changes:
                    self._thread = None
                    return
            try:
                self._write(changes)
            except (OSError, sqlite3.Error) as error:
                if not warned:
                    log.warning("cannot save the last good definitions, will retry: %s", error)
                    warned = True
                if not self._closing.is_set():
                    with self._lock:
                        self._unsaved = changes | self._unsaved
                    self._closing.wait(_RETRY)

    def _write(self, changes: Mapping[str, Kept | None]) -> None:
        with contextlib.closing(self._open()) as db:
            db.execute("PRAGMA secure_delete = ON")  # definitions hold secrets
            db.execute("BEGIN IMMEDIATE")
            db.execute(_TABLE)
            db.executemany(
                "DELETE FROM definitions WHERE key = ?",
                ((key,) for key, kept in changes.items() if not kept),
            )
            db.executemany(
                "REPLACE INTO definitions VALUES (?, ?, ?, ?, ?)",
                (
                    (key, os.fsencode(kept.source), os.fsencode(kept.unit), *kept[2:])
                    for key, kept in changes.items()
                    if kept
                ),
            )
            db.execute("COMMIT")
