"""Definitions in a PostgreSQL database."""

from __future__ import annotations

import contextlib
import math
from typing import Any

from ngnd.core.problem import InvalidError
from ngnd.core.timing import Millis
from ngnd.sources.deadline import deadline
from ngnd.sources.rows import DEFAULT_QUERY
from ngnd.sources.sqlite_query import MAX_BYTES, MAX_ROWS, TOO_LARGE


class PostgresSource:
    def __init__(self, url: str, query: str | None = None, timeout: Millis = 10_000) -> None:
        self._url, self._query, self._timeout = url, query or DEFAULT_QUERY, timeout

    def read(self) -> list[dict[str, Any]]:
        try:
            import psycopg
        except ImportError:
            raise InvalidError(
                "needs psycopg 3; install python3-psycopg or ngnd[postgres]"
            ) from None

        try:
            options = psycopg.conninfo.conninfo_to_dict(self._url)
        except psycopg.Error:
            options = {"host": "@"}
        if "@" in f"{options.get('host')}{options.get('port')}{options.get('dbname')}":
            # The library's own message would quote part of the password.
            raise InvalidError("the URL is not valid; percent-encode any @ / or % in the password")
        seconds = self._timeout / 1000
        try:
            link = psycopg.connect(
                self._url,
                connect_timeout=math.ceil(seconds),
                fallback_application_name="ngnd",
                client_encoding="UTF8",
            )
            with contextlib.closing(link), deadline(seconds + 0.5) as guard:
                guard(link.fileno())
                link.read_only = True
                link.execute(f"SET LOCAL statement_timeout = {self._timeout:d}")
                return self._rows(link)
        except psycopg.Error as error:
            reason = error.diag.message_primary or str(error).partition("\n")[0]
            raise InvalidError(f"cannot be read: {reason[:300]}") from None

    def _rows(self, link: Any) -> list[dict[str, Any]]:
        from psycopg.rows import dict_row

        rows: list[dict[str, Any]] = []
        size = 0
        cursor = link.cursor(row_factory=dict_row)
        for row in cursor.stream(self._query):
            rows.append(row)
            size += len(str(row))
            if len(rows) > MAX_ROWS or size > MAX_BYTES:
                raise InvalidError(TOO_LARGE)
        return rows
