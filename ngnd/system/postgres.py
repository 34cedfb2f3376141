"""Reaching PostgreSQL, with bounded waits, and with errors that never hold the password."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ngnd.core.problem import InvalidError, RefusedError

if TYPE_CHECKING:
    import psycopg

_MIN_CONNECT_TIMEOUT_S = 2  # libpq takes no less

_last_good_server: dict[str, int] = {}  # by URL: its place among the URL's hosts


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


def _servers(parts: dict[str, Any]) -> list[dict[str, Any]]:
    """The parameters of a connection to each of a URL's hosts."""
    lists = {name: parts[name].split(",") for name in ("host", "hostaddr", "port") if name in parts}
    count = max(map(len, lists.values()), default=1)
    if count == 1 or any(len(values) not in (1, count) for values in lists.values()):
        return [parts]  # libpq explains a mismatch
    defaults = {"connect_timeout": _MIN_CONNECT_TIMEOUT_S}
    return [
        defaults | parts | {name: values[n % len(values)] for name, values in lists.items()}
        for n in range(count)
    ]


def failover_s(url: str) -> float:
    """The longest that `connect` waits for other hosts before it tries the one that answers."""
    servers = _servers(parse(url))
    timeout = str(servers[0].get("connect_timeout"))
    return (len(servers) - 1) * max(
        _MIN_CONNECT_TIMEOUT_S, int(timeout) if timeout.isdigit() else 0
    )


def connect(url: str, timeout_s: float, *, writable: bool = False) -> psycopg.Connection[Any]:
    """A connection in autocommit, which the kernel drops if the server falls silent.

    Several hosts are tried in turn, from the one that last answered: psycopg 3.1 does not go on to
    the next after a timeout. With `writable`, standbys are passed over.
    """
    servers = _servers(parse(url))
    defaults: dict[str, Any] = {
        "application_name": "ngnd",
        "client_encoding": "UTF8",
        "connect_timeout": max(_MIN_CONNECT_TIMEOUT_S, round(timeout_s)),
        "keepalives_idle": max(1, round(timeout_s)),
        "keepalives_interval": 1,
        "tcp_user_timeout": round(timeout_s * 2000),
    }
    if writable and len(servers) > 1:
        defaults["target_session_attrs"] = "read-write"
    import psycopg

    if servers[0].get("target_session_attrs") == "prefer-standby":  # it ranks the hosts itself
        servers = [parse(url)]
    first, errors = _last_good_server.get(url, 0), []
    for place in (*range(first, len(servers)), *range(first)):
        try:
            parts = defaults | servers[place]
            connection = psycopg.connect(autocommit=True, prepare_threshold=None, **parts)
        except psycopg.OperationalError as error:
            if len(servers) == 1:
                raise
            errors.append(f"host {place + 1}: {explain(error)}")
        else:
            _last_good_server[url] = place
            return connection
    raise psycopg.OperationalError("; ".join(errors))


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
