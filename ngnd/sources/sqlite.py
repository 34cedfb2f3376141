"""Definitions in an SQLite file."""

from __future__ import annotations

import contextlib
import io
import json
import os
import sqlite3
from collections.abc import Iterator
from typing import Any

from ngnd.core.problem import InvalidError
from ngnd.core.timing import Millis
from ngnd.sources import sqlite_query
from ngnd.sources.files import owned_file
from ngnd.sources.rows import DEFAULT_QUERY
from ngnd.system.accounts import find_user
from ngnd.system.own_programs import command_for_module
from ngnd.system.sqlite import open_writable
from ngnd.system.trust import only_root_can_change

CREATE_TABLE = """CREATE TABLE IF NOT EXISTS task_definitions (
    key        TEXT PRIMARY KEY NOT NULL,
    expression TEXT,
    target     TEXT,
    timezone   TEXT,
    enabled    INTEGER DEFAULT 1,
    retry      INTEGER,
    timeout    INTEGER,
    options    TEXT
)"""


def create_database(path: str) -> None:
    """Create the service's own definitions database, for root only, unless it exists."""
    if not os.path.exists(path) or not os.path.getsize(path):
        with contextlib.closing(open_writable(path, 0o600, 5)) as db:
            db.execute(CREATE_TABLE)


class SqliteSource:
    """Reads definitions as rows, with a read-only query that is limited in time and size."""

    def __init__(
        self, path: str | os.PathLike[str], query: str | None = None, timeout: Millis = 10_000
    ) -> None:
        self.path = os.path.abspath(path)
        self._query, self._timeout_s = query or DEFAULT_QUERY, timeout / 1000
        self.has_query = bool(query)

    def read(self) -> list[dict[str, Any]]:
        return [*map(sqlite_query.unpack, self.read_packed())]

    def read_unlimited(self) -> list[dict[str, Any]]:
        """For a table that the program itself fills, which must never grow too large to read."""
        return [*map(sqlite_query.unpack, self.read_packed(limited=False))]

    def read_packed(self, *, limited: bool = True) -> list[sqlite_query.PackedRow]:
        try:
            return self._parse_lines(
                iter(sqlite_query.fetch(self.path, self._query, self._timeout_s, limited=limited))
            )
        except sqlite3.Error as error:
            raise self._failure(sqlite_query.explain(error)) from None

    def read_as_owner(self, fallback_user: str) -> list[sqlite_query.PackedRow]:
        """Read an application's database safely as root: in a subprocess that runs as its owner.

        A hostile file can then crash or hang only that process. If root owns the file but others
        can change it, the subprocess runs as `fallback_user`.
        """
        import subprocess

        with owned_file(self.path) as (file, status):
            path, uid, groups = file.path, status.st_uid, [status.st_gid]
        if uid == 0 and only_root_can_change(self.path):
            account = find_user(fallback_user)
            uid, groups = account.uid, [account.gid, *account.groups]
        else:
            with contextlib.suppress(InvalidError):  # a container's user has no account here
                account = find_user(str(uid))
                primary = status.st_gid if status.st_gid in account.groups else account.gid
                groups = [primary, *account.groups]
        try:
            process = subprocess.run(
                command_for_module(sqlite_query.__name__),
                input=json.dumps([path, self._query, self._timeout_s, uid, groups]).encode(),
                capture_output=True,
                timeout=self._timeout_s + 2,
                cwd="/",
                env={},
                check=True,
            )
        except subprocess.TimeoutExpired:
            raise self._failure("interrupted") from None
        except subprocess.CalledProcessError as error:
            raise self._failure(f"its reader ended with status {error.returncode}") from None
        lines = (line.decode(errors="surrogatepass") for line in io.BytesIO(process.stdout))
        return self._parse_lines(lines, f" as user {uid}")

    def _parse_lines(self, lines: Iterator[str], as_user: str = "") -> list[sqlite_query.PackedRow]:
        """The first line is the list of column names, or else an error message."""
        if isinstance(first := json.loads(next(lines)), str):
            raise self._failure(first, as_user)
        names = tuple(first)
        return [(names, line) for line in lines]

    def _failure(self, reason: str, as_user: str = "") -> InvalidError:
        if reason == "interrupted":
            reason = f"the query took over {self._timeout_s:g}s"
        return InvalidError(f"cannot be read{as_user}: {reason[:200]}")
