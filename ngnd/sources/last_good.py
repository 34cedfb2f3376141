"""Each loaded task's definition, stored so that it can still run if its source breaks."""

from __future__ import annotations

import contextlib
import functools
import logging
import operator
import os
import sqlite3
from collections.abc import Mapping
from typing import NamedTuple

from ngnd.system.sqlite import is_damage, open_writable
from ngnd.system.write_behind import WriteBehind

_RETRY_S = 10.0
_CLOSE_TIMEOUT_S = 10.0
_BUSY_TIMEOUT_S = 5.0

# The table and its columns are a released format. Paths are BLOBs, since they need not be UTF-8.
_CREATE_TABLE = """CREATE TABLE IF NOT EXISTS definitions (
    key TEXT PRIMARY KEY, source BLOB, unit BLOB, enabled INTEGER, written TEXT
)"""
_SELECT = "SELECT key, source, unit, enabled, written FROM definitions"
_REPLACE = "REPLACE INTO definitions (key, source, unit, enabled, written) VALUES (?, ?, ?, ?, ?)"
_DELETE = "DELETE FROM definitions WHERE key = ?"

log = logging.getLogger(__name__)


class LastGoodVersion(NamedTuple):
    """The last definition of a task that was accepted, and where it came from."""

    source: str  # the source's name
    unit: str  # the part of the source that is read as a whole, such as one file of a folder
    enabled: bool  # a rejected edit can still disable the task
    written: str  # from `Definition.pack`


_Changes = dict[str, LastGoodVersion | None]


class LastGoodStore:
    """The file of last good versions: read at start-up, and written in the background."""

    def __init__(self, state_dir: str) -> None:
        self._path = os.path.join(state_dir, "last-good.sqlite")
        self.health_errors: list[str] = []
        self._writer = WriteBehind[_Changes](
            "last-good", self._write, operator.ior, retry_s=_RETRY_S, on_error=self._set_error
        )

    def load(self) -> dict[str, LastGoodVersion]:
        """The versions, by task key. If the file cannot be read, there are none."""
        if not os.path.exists(self._path):
            return {}
        try:
            decode_name = functools.cache(os.fsdecode)  # so that a source's tasks share one string
            with contextlib.closing(self._open()) as db:
                return {
                    key: LastGoodVersion(
                        decode_name(source), os.fsdecode(unit), bool(enabled), written
                    )
                    for key, source, unit, enabled, written in db.execute(_SELECT)
                }
        except (OSError, sqlite3.Error) as error:
            log.warning("cannot read the last good definitions in %s: %s", self._path, error)
            if is_damage(error):
                with contextlib.suppress(OSError):
                    os.replace(self._path, f"{self._path}.damaged")
            return {}

    def save(self, changes: Mapping[str, LastGoodVersion | None]) -> None:
        """Store these versions, by task key. None deletes one."""
        if changes:
            self._writer.put(dict(changes))

    def close(self) -> None:
        self._writer.close(_CLOSE_TIMEOUT_S)

    def _set_error(self, error: Exception | None) -> None:
        """A version that is not saved would be replaced by an older one at the next start."""
        if error:
            log.warning("cannot save the last good definitions, will retry: %s", error)
        why = f"the last good definitions cannot be saved in {self._path}: {error}"
        self.health_errors = [why] if error else []

    def _open(self) -> sqlite3.Connection:
        os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
        return open_writable(self._path, 0o600, _BUSY_TIMEOUT_S)

    def _write(self, changes: _Changes) -> None:
        deleted = ((key,) for key, version in changes.items() if version is None)
        saved = (_row(key, version) for key, version in changes.items() if version is not None)
        with contextlib.closing(self._open()) as db:
            db.execute("PRAGMA secure_delete = ON")  # definitions hold secrets
            db.execute("BEGIN IMMEDIATE")
            db.execute(_CREATE_TABLE)
            db.executemany(_DELETE, deleted)
            db.executemany(_REPLACE, saved)
            db.execute("COMMIT")


def _row(key: str, version: LastGoodVersion) -> tuple[str, bytes, bytes, bool, str]:
    source, unit = os.fsencode(version.source), os.fsencode(version.unit)
    return key, source, unit, version.enabled, version.written
