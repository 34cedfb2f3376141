"""Connections that run one dialect of SQL on either PostgreSQL or SQLite.

Statements take `:name` parameters, and these macros: `{now}`, the database's clock; `{each}`, which
makes a JSON list into rows of `value`; and `{rows NAME: column type, ...}`, which selects from a
parameter that is a list of objects. `{has_schema}`, `{schema_lock}` and `{postgres_only SQL}` serve
migrations.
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

_ROWS_MACRO = re.compile(r"\{rows (\w+): ([^}]+)\}")
_POSTGRES_ONLY_MACRO = re.compile(r"\{postgres_only ([^}]+)\}")


class CoordinatorError(RefusedError):
    """The database was not reached, or refused. What was sent may or may not have been done."""


class DatabaseConnection(Protocol):
    """A blocking connection to the coordinator's database, for one thread at a time."""

    failover_s: float  # the longest that connecting can spend on servers that do not answer

    def exchange(
        self, writes: Sequence[str], reads: Sequence[str], values: Mapping[str, Any]
    ) -> list[list[Row]]:
        """Commit `writes` together, then return each read's rows. Connects if need be."""

    def abort(self) -> None:
        """From another thread: make an exchange that hangs fail."""

    def close(self) -> None: ...


def open_connection(url: str, timeout_s: float, *, create: bool = True) -> DatabaseConnection:
    """Check a coordinator's URL. Nothing is reached until the first exchange."""
    if is_postgres(url):
        return PostgresConnection(url, timeout_s)
    if path := sqlite_path(url):
        if not (create or os.path.exists(path)):
            raise RefusedError(f"no scheduler has used the coordinator {path} yet")
        return SqliteConnection(os.path.abspath(path), timeout_s)
    raise RefusedError("a coordinator is postgresql://user@host/database or sqlite:PATH")


def _as_parameters(values: Mapping[str, Any]) -> dict[str, Any]:
    """Lists as JSON, and no text with a NUL or a lone surrogate, which a database may refuse."""

    def convert(value: object) -> object:
        if isinstance(value, list):
            value = json.dumps(value, ensure_ascii=False)
            if r"\u0000" in value:
                # Match escaped backslashes too, or the text `\u0000` would be taken for a NUL.
                value = re.sub(r"(\\\\)|\\u0000", lambda found: found[1] or " ", value)
        if isinstance(value, str):
            return storable(value.replace("\0", " "))
        return value

    return {name: convert(value) for name, value in values.items()}


class PostgresConnection:
    """A connection to PostgreSQL, on which each exchange is one network round trip."""

    def __init__(self, url: str, timeout_s: float) -> None:
        self.failover_s = postgres.failover_s(url)
        self._url = url
        self._timeout_s = timeout_s
        self._connection: psycopg.Connection[Any] | None = None
        self._interrupter = SocketInterrupter()

    @staticmethod
    @functools.cache
    def _translate(sql: str) -> str:
        sql = _POSTGRES_ONLY_MACRO.sub(r"\1", sql)
        sql = _ROWS_MACRO.sub(r"SELECT * FROM json_to_recordset(:\1) AS _(\2)", sql)
        sql = re.sub(r"\{each\}\((\S+)\)", r"json_array_elements_text(CAST(\1 AS json))", sql)
        return re.sub(r"(?<!\w):([a-z_]+)", r"%(\1)s", sql).format(
            now="CAST(extract(epoch FROM statement_timestamp()) * 1000 AS bigint)",
            has_schema="to_regclass('ngn_schema') IS NOT NULL",
            schema_lock="SELECT pg_advisory_xact_lock(1852272228)",
        )

    def exchange(
        self, writes: Sequence[str], reads: Sequence[str], values: Mapping[str, Any]
    ) -> list[list[Row]]:
        import psycopg  # an optional dependency
        from psycopg.rows import dict_row

        # All in one message: the server has the whole of it before it locks anything, and commits
        # before it answers, so a host that is cut off midway cannot hold up the others.
        timeout_ms = round(self._timeout_s * 1000)
        limits = f"SET LOCAL statement_timeout = {timeout_ms}; SET LOCAL jit = off"
        begin = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL synchronous_commit = on"
        script = [begin, limits, *writes, "COMMIT"] if writes else []
        try:
            cursor = psycopg.ClientCursor(self._connect_if_needed(), row_factory=dict_row)
            statements = map(self._translate, [*script, limits, *reads])
            cursor.execute(";".join(statements), _as_parameters(values))
            results = []
            while cursor.nextset():
                if cursor.pgresult and cursor.pgresult.nfields:
                    results.append(cursor.fetchall())
            return results[len(results) - len(reads) :]
        except (psycopg.Error, OSError) as error:
            self.close()
            reason = postgres.explain(error) if isinstance(error, psycopg.Error) else str(error)
            raise CoordinatorError(reason) from None

    def _connect_if_needed(self) -> psycopg.Connection[Any]:
        if self._connection is None:
            self._connection = postgres.connect(self._url, self._timeout_s, writable=True)
            self._interrupter.watch(self._connection.fileno())
            encoding = self._connection.info.parameter_status("server_encoding")
            if encoding not in ("UTF8", "SQL_ASCII"):
                self.close()
                raise CoordinatorError(f"its encoding is {encoding}; create the database as UTF8")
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


class SqliteConnection:
    """A connection to an SQLite file that the schedulers of one host share."""

    def __init__(self, path: str, timeout_s: float, *, set_wal: bool = True) -> None:
        self._path = path
        self.failover_s = 0.0
        self._set_wal = set_wal
        self._timeout_s = timeout_s
        self._connection: sqlite3.Connection | None = None

    @staticmethod
    @functools.cache
    def _translate(sql: str) -> str:
        def rows(found: re.Match[str]) -> str:
            names = [column.split()[0] for column in found[2].split(",")]
            columns = ", ".join(f"json_extract(value, '$.{name}') AS {name}" for name in names)
            return f"SELECT {columns} FROM json_each(:{found[1]})"

        return _ROWS_MACRO.sub(rows, _POSTGRES_ONLY_MACRO.sub("SELECT 1", sql)).format(
            now=":now",
            each="json_each",
            has_schema="EXISTS (SELECT 1 FROM sqlite_master WHERE name = 'ngn_schema')",
            schema_lock="SELECT 1",
        )

    def exchange(
        self, writes: Sequence[str], reads: Sequence[str], values: Mapping[str, Any]
    ) -> list[list[Row]]:
        parameters = _as_parameters(values) | {"now": time.time_ns() // 1_000_000}
        try:
            if self._connection is None:
                self._connection = open_writable(self._path, 0o600, self._timeout_s)
                self._connection.row_factory = sqlite3.Row
                if self._set_wal:
                    self._connection.execute("PRAGMA journal_mode = WAL")
                self._connection.execute("PRAGMA synchronous = FULL")
            execute = self._connection.execute
            if writes:
                for sql in ["BEGIN IMMEDIATE", *writes, "COMMIT"]:
                    execute(self._translate(sql), parameters)
            return [
                [dict(row) for row in execute(self._translate(sql), parameters)] for sql in reads
            ]
        except (sqlite3.Error, OSError) as error:
            self.close()
            raise CoordinatorError(f"{self._path}: {error}") from None

    def abort(self) -> None:
        """Nothing to do: SQLite's busy timeout already limits each wait."""

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None
