"""Writing `task_versions`: a row for each edit that changes what a task's definition says."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sqlite3
import zlib
from _blake2 import blake2s  # hashlib would load all of OpenSSL
from typing import Any, NamedTuple

from ngnd.core.task import PythonTarget, Task
from ngnd.core.text import storable
from ngnd.core.timing import Instant
from ngnd.system.accounts import own_user

_KEY_BYTES = 16
_KEY_CHECK = ""  # the entry of `_hidden` that tells whether two rows were made with the same key

_CURRENT = """
    SELECT id, digest, definition, code, _hidden, user FROM task_versions
    WHERE id = (SELECT version_id FROM tasks WHERE key = ?)
"""
_INSERT = """
    INSERT INTO task_versions (digest, definition, code, _hidden, user, task, created_at,
                               previous_id, hidden_changes)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)
"""
_UPDATE = """
    UPDATE task_versions SET digest = ?, definition = ?, code = ?, _hidden = ?, user = ?
    WHERE id = ?
"""


class TaskVersion(NamedTuple):
    """A task with its `task_digest`, by which its runs find their row of `task_versions`."""

    task: Task
    digest: str


def load_version_key(state_dir: str) -> bytes:
    """The key without which a reader of the history cannot test guesses at a hidden value."""
    path, key = os.path.join(state_dir, "versions.key"), os.urandom(_KEY_BYTES)
    with contextlib.suppress(OSError):
        os.symlink(key.hex(), path)  # unlike a file, it is never half written
    with contextlib.suppress(OSError, ValueError):
        return bytes.fromhex(os.readlink(path))[:_KEY_BYTES]
    return key


def task_digest(task: Task) -> str:
    """Covers the values that the history shows: no secret, and not the lines that they are on."""
    values = sorted(_values(task.redacted_fields).items())
    text = f"{values!a}\0{_shown_code(task)}".encode(errors="replace")
    return f"{zlib.crc32(text):08x}{zlib.adler32(text):08x}"


def save_version(db: sqlite3.Connection, version: TaskVersion, key: bytes, now: Instant) -> int:
    """Returns the version's id. It gets a new row unless the current one says the same."""
    task, digest = version
    definition, code = storable(task.redacted_fields), _shown_code(task)
    hidden = _hidden_digests(task, key)
    user = storable(task.user or _own_account())
    row = (digest, definition, code, json.dumps(hidden) if hidden else None, user)
    previous_id, changes = None, []
    if current := db.execute(_CURRENT, (task.key,)).fetchone():
        previous_id, _, old_definition, old_code, old_hidden, old_user = current
        if current[1:] == row:
            return int(previous_id)
        old, new = _values(old_definition), _values(definition)
        differing = _differing(json.loads(old_hidden or "{}"), hidden)
        if old_user not in (None, user):  # as when its source's `users` have changed
            differing.append("user")
        # The others are there to be seen in the definition.
        changes = [name for name in differing if old.get(name) == new.get(name)]
        if (old, old_code) == (new, code) and not changes:
            db.execute(_UPDATE, (*row, previous_id))  # its fields may have moved to other lines
            return int(previous_id)
    cursor = db.execute(_INSERT, (*row, task.key, now, previous_id, ", ".join(changes) or None))
    assert cursor.lastrowid is not None
    return cursor.lastrowid


def changed_fields(db: sqlite3.Connection, old_id: int, new_id: int) -> list[str]:
    """The names of what differs between two versions. None are known if one has been removed."""
    sql = "SELECT definition, code, hidden_changes FROM task_versions WHERE id = ?"
    old_row, new_row = (db.execute(sql, (each,)).fetchone() for each in (old_id, new_id))
    if not (old_row and new_row):
        return []
    old, new = (_values(row[0]) | {"code": row[1]} for row in (old_row, new_row))
    shown = [name for name in new | old if old.get(name) != new.get(name)]
    return [*shown, new_row[2]] if new_row[2] else shown


@functools.cache
def _own_account() -> str:
    return own_user().name


def _values(definition: str) -> dict[str, Any]:
    return {name: value for name, (value, _) in json.loads(definition).items()}


def _shown_code(task: Task) -> str | None:
    return task.target.redacted_code if isinstance(task.target, PythonTarget) else None


def _hidden_digests(task: Task, key: bytes) -> dict[str, str]:
    if not task.hidden_checksums:
        return {}
    return {
        name: blake2s(f"{task.key}\0{checksum}".encode(), key=key, digest_size=8).hexdigest()
        for name, checksum in ((_KEY_CHECK, 0), *task.hidden_checksums)
    }


def _differing(old: dict[str, str], new: dict[str, str]) -> list[str]:
    if old.get(_KEY_CHECK) != new.get(_KEY_CHECK):
        return []
    return [name for name in new if name in old and old[name] != new[name]]
