"""Copying a scheduler's databases, whether or not it is running."""

from __future__ import annotations

import contextlib
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator

from ngnd.core.locations import SERVICE_DEFINITIONS_DB, Locations
from ngnd.core.problem import RefusedError
from ngnd.store.ledger import mark_as_copy
from ngnd.system.sqlite import MEMORY, open_readonly, open_writable

_HISTORY = "ngn.sqlite"
_LEDGER = "state/ledger.sqlite"
# Unsent alerts and fleet updates are left out, as they would be out of date after a restore. So is
# watch.sqlite: an old copy would give files a second run, and on a new disk their inodes differ.
_STATE = (_LEDGER, "state/last-good.sqlite")


def back_up(locations: Locations, history_path: str, folder: str) -> list[str]:
    """Make `folder`, whole or not at all, and return the names of the files in it."""
    folder = os.path.abspath(folder)
    try:
        if os.path.lexists(folder) and not (os.path.isdir(folder) and not os.listdir(folder)):
            raise RefusedError(f"{folder} exists; name a new or empty folder")
        sources = _databases(locations, history_path)
        with _draft_of(folder) as draft:
            os.mkdir(os.path.join(draft, "state"), 0o700)
            for name, source in sources.items():
                _copy(source, draft, name)
    except OSError as error:
        fix = "; use sudo" if isinstance(error, PermissionError) and not locations.root else ""
        raise RefusedError(f"cannot back up to {folder}: {error}{fix}") from None
    return list(sources)


def _databases(locations: Locations, history_path: str) -> dict[str, str]:
    """Each file's path, by its name in the backup.

    The history follows the ledger, so that a run which leaves the ledger meanwhile is in its copy.
    """
    in_state = {name: os.path.join(locations.state, os.path.basename(name)) for name in _STATE}
    paths = {name: path for name, path in in_state.items() if _exists(path)}
    if history_path != MEMORY and _exists(history_path):
        paths[_HISTORY] = history_path
    if locations.root is None and _exists(SERVICE_DEFINITIONS_DB):
        paths["definitions.sqlite"] = SERVICE_DEFINITIONS_DB
    if not paths:
        raise RefusedError(f"there is nothing to back up: no scheduler has used {locations.state}")
    return paths


def _exists(path: str) -> bool:
    """Unlike `os.path.exists`, this raises if the caller may not look."""
    try:
        os.stat(path)
    except FileNotFoundError:
        return False
    return True


@contextlib.contextmanager
def _draft_of(folder: str) -> Iterator[str]:
    """A private folder that takes the name of `folder` if the block succeeds."""
    parent, name = os.path.split(folder)
    os.makedirs(parent, exist_ok=True)
    draft = tempfile.mkdtemp(prefix=f".{name}.", dir=parent)
    try:
        yield draft
        os.rename(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _copy(source_path: str, folder: str, name: str) -> None:
    try:
        with (
            contextlib.closing(open_readonly(source_path)) as source,
            contextlib.closing(open_writable(os.path.join(folder, name), 0o600, 0)) as copy,
        ):
            # This gives up on a locked file, where `backup` alone would wait for ever.
            source.executescript("BEGIN; SELECT count(*) FROM sqlite_master")
            source.backup(copy)
            copy.execute("PRAGMA journal_mode = DELETE")  # so that the copy is a single file
            if name == _LEDGER:
                mark_as_copy(copy)
            elif name == _HISTORY:
                copy.execute("DELETE FROM daemon")
    except sqlite3.Error as error:
        raise RefusedError(f"cannot copy {source_path}: {error}") from None
