"""The history's format version, and its migrations."""

from __future__ import annotations

import contextlib
import os
import sqlite3

from ngnd.core.problem import RefusedError
from ngnd.system.sqlite import MEMORY, open_writable

APPLICATION_ID = 0x6E676E64  # "ngnd"
MIGRATIONS = os.path.join(os.path.dirname(__file__), "migrations")
VERSION = 2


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
        connection.execute("PRAGMA auto_vacuum = INCREMENTAL")  # so retention can shrink the file
    elif version < VERSION and path != MEMORY:
        with contextlib.closing(open_writable(f"{path}.v{version}", 0o600, 0)) as copy:
            connection.backup(copy)
    for step in range(version + 1, VERSION + 1):
        with open(os.path.join(MIGRATIONS, f"{step:03}.sql"), encoding="utf-8") as script:
            connection.executescript(
                f"BEGIN IMMEDIATE; {script.read()};"
                f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {step}; COMMIT"
            )
