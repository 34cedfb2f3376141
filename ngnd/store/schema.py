"""The history's format version, and its migrations."""

from __future__ import annotations

import contextlib
import errno
import os
import sqlite3

from ngnd.core.problem import RefusedError
from ngnd.system import disk
from ngnd.system.sqlite import MEMORY, open_writable

APPLICATION_ID = 0x6E676E64  # "ngnd"
MIGRATIONS = os.path.join(os.path.dirname(__file__), "migrations")
VERSION = 2
# A run changes six pages, which the WAL takes whole. This is half of SQLite's default, and the
# least in which a row of `tasks` still fits.
PAGE_BYTES = 2048
_MAX_REPACKED_BYTES = 64 << 20  # a larger history keeps its page size, so that it migrates quickly


def check_readable(connection: sqlite3.Connection) -> int:
    """The format version, which is 0 for an empty file. Refuses what this release cannot read."""
    path = connection.execute("PRAGMA database_list").fetchone()[2]
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    is_history = connection.execute("PRAGMA application_id").fetchone()[0] == APPLICATION_ID
    if not is_history and connection.execute("SELECT 1 FROM sqlite_master").fetchone():
        raise RefusedError(f"{path} is a database, but not a history of ngnd's; check the path")
    if version > VERSION:
        raise RefusedError(
            f"{path} is from a newer release (format {version}; this one reads up to {VERSION});"
            " upgrade ngnd, or move the file away"
        )
    return version


def migrate(connection: sqlite3.Connection, path: str) -> None:
    """Bring a history up to date, one transaction per version, keeping a copy of the old one."""
    version = check_readable(connection)
    if version == 0:
        connection.execute(f"PRAGMA page_size = {PAGE_BYTES}")
        connection.execute("PRAGMA auto_vacuum = INCREMENTAL")  # so retention can shrink the file
    elif version < VERSION and path != MEMORY:
        _keep_copy(connection, path, f"{path}.v{version}")
    for step in range(version + 1, VERSION + 1):
        with open(os.path.join(MIGRATIONS, f"{step:03}.sql"), encoding="utf-8") as script:
            connection.executescript(
                f"BEGIN IMMEDIATE; {script.read()};"
                f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {step}; COMMIT"
            )
    if version == 1 and path != MEMORY and os.path.getsize(path) <= _MAX_REPACKED_BYTES:
        with contextlib.suppress(sqlite3.OperationalError):  # any page size works
            connection.executescript(
                f"PRAGMA journal_mode = DELETE; PRAGMA page_size = {PAGE_BYTES}; VACUUM"
            )


def _keep_copy(connection: sqlite3.Connection, path: str, copy_path: str) -> None:
    """A migration that fails is tried again and again, so first look for what would stop it."""
    connection.executescript("BEGIN EXCLUSIVE; ROLLBACK")
    needed_bytes = os.path.getsize(path) + (1 << 20)
    with contextlib.suppress(FileNotFoundError):
        needed_bytes -= os.path.getsize(copy_path)
    if disk.free_bytes(path) < needed_bytes:
        why = f"its migration needs {needed_bytes >> 20} MB for a copy; make room"
        raise OSError(errno.ENOSPC, why)
    with contextlib.closing(open_writable(copy_path, 0o600, 0)) as copy:
        connection.backup(copy)
