"""Opening a history file for reading."""

from __future__ import annotations

import errno
import os
import sqlite3

from ngnd.api.history import History
from ngnd.store import schema
from ngnd.system.sqlite import MEMORY, open_readonly, open_writable

DatabaseError = sqlite3.Error


def open_history(path: str) -> History | None:
    """The history, read-only, or None if no scheduler has written it yet.

    Raises PermissionError, DatabaseError, or RefusedError for a file that this release cannot read.
    """
    try:
        os.stat(path)
    except FileNotFoundError:
        return None
    if not os.access(path, os.R_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
    db = open_readonly(path)
    version = schema.check_readable(db)
    if version == schema.VERSION:
        return History(db)
    db.close()
    if version == 0:
        return None
    from ngnd.api.older_history import open_older_history  # rarely needed, so not at start-up

    return History(open_older_history(path))


def empty_history() -> History:
    """A history in memory, with all the tables and no rows."""
    db = open_writable(MEMORY, 0, 0)
    schema.migrate(db, MEMORY)
    return History(db)


def open_history_or_empty(path: str) -> History:
    """For pages, which must render before the first run, and whatever bytes a text holds."""
    history = open_history(path) if os.path.exists(path) else None
    if history is None:
        return empty_history()
    history.db.text_factory = lambda raw: raw.decode(errors="replace")
    return history
