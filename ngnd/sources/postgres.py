"""Definitions in a PostgreSQL database."""

from __future__ import annotations

import contextlib
from typing import Any

from ngnd.core.problem import InvalidError, RefusedError
from ngnd.core.timing import Millis
from ngnd.sources.rows import DEFAULT_QUERY, MAX_PARTS, read_json
from ngnd.sources.sqlite_query import MAX_BYTES, MAX_ROWS, TOO_LARGE
from ngnd.system import postgres
from ngnd.system.deadline import deadline


class PostgresSource:
    def __init__(self, url: str, query: str | None = None, timeout: Millis = 10_000) -> None:
        self._url, self._query, self._timeout = url, query or DEFAULT_QUERY, timeout

    def read(self) -> list[dict[str, Any]]:
        try:
            postgres.parse(self._url)
        except RefusedError as error:
            raise InvalidError(str(error)) from None
        import psycopg

        seconds = self._timeout / 1000
        try:
            link = postgres.connect(self._url, seconds)
            with contextlib.closing(link), deadline(seconds + 0.5) as guard:
                guard(link.fileno())
                link.execute(f"BEGIN READ ONLY; SET LOCAL statement_timeout = {self._timeout:d}")
                return self._rows(link)
        except psycopg.Error as error:
            raise InvalidError(f"cannot be read: {postgres.explain(error)}") from None

    def _rows(self, link: Any) -> list[dict[str, Any]]:
        from psycopg.types.json import set_json_loads

        set_json_loads(_json_column, link)
        rows: list[dict[str, Any]] = []
        size = 0
        cursor = link.cursor(row_factory=postgres.named_rows)
        with contextlib.closing(cursor.stream(self._query)) as stream:
            for row in stream:
                rows.append(row)
                size += len(str(row))
                if len(rows) > MAX_ROWS or size > MAX_BYTES:
                    raise InvalidError(TOO_LARGE)
        return rows


def _json_column(data: str | bytes) -> object:
    """What cannot be parsed stays text, and is then its own row's fault."""
    text = data if isinstance(data, str) else data.decode(errors="surrogateescape")
    try:
        return read_json(text, MAX_PARTS // 10)
    except InvalidError:
        return text
