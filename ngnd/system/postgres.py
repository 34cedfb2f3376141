"""Reaching PostgreSQL, with bounded waits, and with errors that never hold the password."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ngnd.core.problem import RefusedError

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
    spilt = "@" in parts.get("host", "") + parts.get("dbname", "")
    if spilt or parts.get("port", "").strip("0123456789,"):
        raise RefusedError(
            "the PostgreSQL URL cannot be read; write postgresql://user:password@host:port/database"
            " with any % @ / ? in the password percent-encoded"
        )
    return parts


def connect(url: str, seconds: float) -> psycopg.Connection[Any]:
    """A connection in autocommit, which the kernel drops if the server falls silent."""
    defaults: dict[str, Any] = {
        "application_name": "ngnd",
        "client_encoding": "UTF8",
        "connect_timeout": max(2, round(seconds)),
        "keepalives_idle": max(1, round(seconds)),
        "keepalives_interval": 1,
        "tcp_user_timeout": round(seconds * 2000),
    }
    parts = defaults | parse(url)
    import psycopg

    return psycopg.connect(autocommit=True, prepare_threshold=None, **parts)
