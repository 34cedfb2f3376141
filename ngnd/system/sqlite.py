"""Opening SQLite files."""

from __future__ import annotations

import os
import sqlite3

MEMORY = ":memory:"


def open_readonly(
    path: str, timeout: float = 5.0, factory: type[sqlite3.Connection] = sqlite3.Connection
) -> sqlite3.Connection:
    escaped = os.path.abspath(path).replace("%", "%25").replace("?", "%3f").replace("#", "%23")
    return sqlite3.connect(
        f"file://{escaped}?mode=ro",
        uri=True,
        factory=factory,
        timeout=timeout,
        isolation_level=None,
        check_same_thread=False,
    )


def open_writable(path: str, mode: int, timeout: float) -> sqlite3.Connection:
    """Open a file, making it with `mode` if it is new. Transactions are the caller's to begin."""
    # Never opened here if it exists: closing a descriptor drops all of a process's locks on a file.
    if path != MEMORY and not os.path.exists(path):
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, mode))
    return sqlite3.connect(path, timeout=timeout, isolation_level=None, check_same_thread=False)


def has_code(error: Exception, *prefixes: str) -> bool:
    """Whether it is an SQLite error with one of these codes, such as "SQLITE_BUSY"."""
    return str(getattr(error, "sqlite_errorname", "")).startswith(prefixes)


def is_damage(error: Exception) -> bool:
    return has_code(error, "SQLITE_CORRUPT", "SQLITE_NOTADB")
