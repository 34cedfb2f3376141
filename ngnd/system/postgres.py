"""Reaching PostgreSQL, with bounded waits, and with errors that never hold the password."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ngnd.core.problem import InvalidError, RefusedError

if TYPE_CHECKING:
    import psycopg


def parse(url: str) -> dict[str, Any]:
    """A URL's connection parameters."""
    try:
        from psycopg import Error, conninfo
    except ImportError:
        raise RefusedError(
            "PostgreSQL needs psycopg 3: install python3-psycopg, or pip install 'ngnd[postgres]'"
        ) from None
    # libpq quotes what it cannot parse, and an unescaped password spills into the other parts.
    try:
        parts: dict[str, Any] = conninfo.conninfo_to_dict(url)
    except (Error, UnicodeError):
        parts = {"host": "@"}
    password_spilled = "@" in parts.get("host", "") + parts.get("dbname", "")
    if password_spilled or parts.get("port", "").strip("0123456789,"):
        raise RefusedError(
            "the PostgreSQL URL cannot be read; write postgresql://user:password@host:port/database"
            " with any % @ / ? in the password percent-encoded"
        )
    return parts


def connect(url: str, timeout_s: float) -> psycopg.Connection[Any]:
    """A connection in autocommit, which the kernel drops if the server falls silent."""
    defaults: dict[str, Any] = {
        "application_name": "ngnd",
        "client_encoding": "UTF8",
        "connect_timeout": max(2, round(timeout_s)),
        "keepalives_idle": max(1, round(timeout_s)),
        "keepalives_interval": 1,
        "tcp_user_timeout": round(timeout_s * 2000),
    }
    parts = defaults | parse(url)
    import psycopg

    return psycopg.connect(autocommit=True, prepare_threshold=None, **parts)


def explain(error: psycopg.Error) -> str:
    """On one line, with libpq's advice but not the query."""
    if "didn't produce a result" in str(error):
        return "the query is not a SELECT"
    text = error.diag.message_primary or str(error).partition("\nMultiple connection")[0]
    return re.sub(r"^(connection failed: |\[Errno \S+\] )", "", " ".join(text.split()))[:400]


def named_rows(cursor: Any) -> Callable[[Sequence[Any]], dict[str, Any]]:
    """A row factory for a user's query, which reads columns as an SQLite source's are read."""
    from uuid import UUID

    names = [column.name.lower() for column in cursor.description or ()]
    if len(set(names)) < len(names):
        raise InvalidError("cannot be read: two of the query's columns have one name")
    return lambda values: {
        name: str(value) if isinstance(value, UUID) else value
        for name, value in zip(names, values, strict=True)
    }
