"""One dialect of SQL, spoken to PostgreSQL or to SQLite.

Statements take `:name` parameters, and these macros: `{now}`, the database's clock; `{each}`, which
makes a JSON list into rows of `value`; and `{rows NAME: column type, ...}`, which selects from a
parameter that is a list of objects.
"""

from __future__ import annotations

import functools
import json
import os
import re
import sqlite3
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from ngnd.core.problem import RefusedError
from ngnd.core.text import storable
from ngnd.core.urls import is_postgres, sqlite_path
from ngnd.system import postgres
from ngnd.system.deadline import SocketInterrupter
from ngnd.system.sqlite import open_writable

if TYPE_CHECKING:
    import psycopg

Row = dict[str, Any]

_ROWS = re.compile(r"\{rows (\w+): ([^}]+)\}")


class LinkError(RefusedError):
    """The database was not reached, or refused. What was sent may or may not have been done."""


class Link(Protocol):
    def exchange(
        self, writes: Sequence[str], reads: Sequence[str], values: Mapping[str, Any]
    ) -> list[list[Row]]:
        """Commit `writes` as one, then give each read's rows. Connects if need be, and blocks."""

    def abort(self) -> None:
        """From another thread: make an exchange that hangs fail."""

    def close(self) -> None: ...


def open_link(url: str, seconds: float, *, create: bool = True) -> Link:
    """Check a coordinator's URL. Nothing is reached until the first exchange."""
    if is_postgres(url):
        return PostgresLink(url, seconds)
    if path := sqlite_path(url):
        if not (create or os.path.exists(path)):
            raise RefusedError(f"no scheduler has used the coordinator {path} yet")
        return SqliteLink(os.path.abspath(path), seconds)
    raise RefusedError("a coordinator is postgresql://user@host/database or sqlite:PATH")


def _bound(values: Mapping[str, Any]) -> dict[str, Any]:
    """Lists as JSON, and no text with a NUL or a lone surrogate, which a database may refuse."""

    def bound(value: object) -> object:
        if isinstance(value, list):
            value = json.dumps(value, ensure_ascii=False)
            if r"\u0000" in value:  # escapes are read in turn: this may be a backslash's tail
                value = re.sub(r"(\\\\)|\\u0000", lambda found: found[1] or " ", value)
        if isinstance(value, str):
            return storable(value.replace("\0", " "))
        return value

    return {name: bound(value) for name, value in values.items()}


class PostgresLink:
    def __init__(self, url: str, seconds: float) -> None:
        postgres.parse(url)
        self._url = url
        self._seconds = seconds
        self._connection: psycopg.Connection[Any] | None = None
        self._interrupter = SocketInterrupter()

    @staticmethod
    @functools.cache
    def _spell(sql: str) -> str:
        sql = _ROWS.sub(r"SELECT * FROM json_to_recordset(:\1) AS _(\2)", sql)
        sql = re.sub(r"\{each\}\((\S+)\)", r"json_array_elements_text(CAST(\1 AS json))", sql)
        return re.sub(r"(?<!\w):([a-z_]+)", r"%(\1)s", sql).format(
            now="CAST(extract(epoch FROM statement_timestamp()) * 1000 AS bigint)",
            has_schema="to_regclass('ngn_schema') IS NOT NULL",
            schema_lock="SELECT pg_advisory_xact_lock(1852272228)",
        )

    def exchange(
        self, writes: Sequence[str], reads: Sequence[str], values: Mapping[str, Any]
    ) -> list[list[Row]]:
        import psycopg
        from psycopg.rows import dict_row

        # All in one message: the server has the whole of it before it locks anything, and commits
        # before it answers, so a host that is cut off midway cannot hold up the others.
        limits = f"SET LOCAL statement_timeout = {self._seconds * 1000:.0f}; SET LOCAL jit = off"
        begin = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL synchronous_commit = on"
        script = [begin, limits, *writes, "COMMIT"] if writes else []
        try:
            cursor = psycopg.ClientCursor(self._connected(), row_factory=dict_row)
            cursor.execute(";".join(map(self._spell, [*script, limits, *reads])), _bound(values))
            results = []
            while cursor.nextset():
                if cursor.pgresult and cursor.pgresult.nfields:
                    results.append(cursor.fetchall())
            return results[len(results) - len(reads) :]
        except (psycopg.Error, OSError) as error:
            self.close()
            why = postgres.explain(error) if isinstance(error, psycopg.Error) else str(error)
            raise LinkError(why) from None

    def _connected(self) -> psycopg.Connection[Any]:
        if self._connection is None:
            self._connection = postgres.connect(self._url, self._seconds)
            self._interrupter.watch(self._connection.fileno())
            encoding = self._connection.info.parameter_status("server_encoding")
            if encoding not in ("UTF8", "SQL_ASCII"):
                self.close()
                raise LinkError(f"its encoding is {encoding}; create the database as UTF8")
        if self._interrupter.interrupted:
            raise TimeoutError("it took too long to connect")
        return self._connection

    def abort(self) -> None:
        self._interrupter.interrupt()

    def close(self) -> None:
        self._interrupter.close()
        if self._connection is not None:
            self._connection.close()
        self._connection = None


class SqliteLink:
    def __init__(self, path: str, seconds: float) -> None:
        self._path = path
        self._seconds = seconds
        self._connection: sqlite3.Connection | None = None

    @staticmethod
    @functools.cache
    def _spell(sql: str) -> str:
        def rows(found: re.Match[str]) -> str:
            names = [column.split()[0] for column in found[2].split(",")]
            columns = ", ".join(f"json_extract(value, '$.{name}') AS {name}" for name in names)
            return f"SELECT {columns} FROM json_each(:{found[1]})"

        return _ROWS.sub(rows, sql).format(
            now=":now",
            each="json_each",
            has_schema="EXISTS (SELECT 1 FROM sqlite_master WHERE name = 'ngn_schema')",
            schema_lock="SELECT 1",
        )

    def exchange(
        self, writes: Sequence[str], reads: Sequence[str], values: Mapping[str, Any]
    ) -> list[list[Row]]:
        bound = _bound(values) | {"now": time.time_ns() // 1_000_000}
        try:
            if self._connection is None:
                self._connection = open_writable(self._path, 0o600, self._seconds)
                self._connection.row_factory = sqlite3.Row
                self._connection.executescript(
                    "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL"
                )
            for sql in ["BEGIN IMMEDIATE", *writes, "COMMIT"] if writes else ():
                self._connection.execute(self._spell(sql), bound)
            run = self._connection.execute
            return [[dict(row) for row in run(self._spell(sql), bound)] for sql in reads]
        except (sqlite3.Error, OSError) as error:
            self.close()
            raise LinkError(f"{self._path}: {error}") from None

    def abort(self) -> None:
        """Its waits are bounded already."""

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None
