"""Definitions in a PostgreSQL database."""

from __future__ import annotations

import contextlib
from typing import Any

from ngnd.core.problem import InvalidError, RefusedError
from ngnd.core.timing import Millis
from ngnd.sources.rows import DEFAULT_QUERY, MAX_COLUMN_PARTS, read_json
from ngnd.sources.sqlite_query import MAX_BYTES, MAX_ROWS, TOO_LARGE
from ngnd.system import postgres
from ngnd.system.deadline import deadline


class PostgresSource:
    """Reads definitions as rows, with a read-only query that is limited in time and size."""

    def __init__(self, url: str, query: str | None = None, timeout: Millis = 10_000) -> None:
        self.url, self._query, self._timeout_ms = url, query or DEFAULT_QUERY, timeout
        self.has_query = bool(query)

    def read(self) -> list[dict[str, Any]]:
        return self._read(limited=True)

    def read_unlimited(self) -> list[dict[str, Any]]:
        """For a table that the program itself fills, which must never grow too large to read."""
        return self._read(limited=False)

    def _read(self, *, limited: bool) -> list[dict[str, Any]]:
        try:
            postgres.parse(self.url)
        except RefusedError as error:
            raise InvalidError(str(error)) from None
        import psycopg

        timeout_s = self._timeout_ms / 1000
        try:
            connection = postgres.connect(self.url, timeout_s)
            with contextlib.closing(connection), deadline(timeout_s + 0.5) as guard:
                guard(connection.fileno())
                connection.execute(
                    f"BEGIN READ ONLY; SET LOCAL statement_timeout = {self._timeout_ms:d}"
                )
                return self._fetch_rows(connection, limited)
        except psycopg.Error as error:
            raise InvalidError(f"cannot be read: {postgres.explain(error)}") from None

    def _fetch_rows(self, connection: Any, limited: bool) -> list[dict[str, Any]]:
        from psycopg.types.json import set_json_loads

        set_json_loads(_parse_json_column, connection)
        rows: list[dict[str, Any]] = []
        size_bytes = 0
        cursor = connection.cursor(row_factory=postgres.named_rows)
        with contextlib.closing(cursor.stream(self._query)) as stream:
            for row in stream:
                rows.append(row)
                size_bytes += len(str(row))
                if limited and (len(rows) > MAX_ROWS or size_bytes > MAX_BYTES):
                    raise InvalidError(TOO_LARGE)
        return rows


def _parse_json_column(data: str | bytes) -> object:
    """Invalid JSON stays text, so that only its own row is rejected."""
    text = data if isinstance(data, str) else data.decode(errors="surrogateescape")
    try:
        return read_json(text, MAX_COLUMN_PARTS)
    except InvalidError:
        return text
