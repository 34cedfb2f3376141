"""Reading a configured source once, under the rules of trust."""

from __future__ import annotations

import functools
import marshal
import os
from collections.abc import Callable
from typing import Any

from ngnd.core.definitions.definition import Definition
from ngnd.core.definitions.reconcile import Entry
from ngnd.core.problem import InvalidError
from ngnd.sources.folder import FolderParser, FolderSource, TaskFile
from ngnd.sources.loader import Loader
from ngnd.sources.rows import RowParser, read_json
from ngnd.sources.sqlite_query import unpack
from ngnd.system.trust import only_root_can_change


def folder_of(loader: Loader) -> FolderSource:
    source = loader.source
    return FolderSource(
        source.location, source.match, root_only=loader.settings.locations.root is None
    )


def file_entries(loader: Loader, file: TaskFile) -> list[Entry]:
    return loader.entries(file.path, lambda: FolderParser().parse(file))


class ListReader:
    """Any source but a folder. It loads only the rows that differ from the last reading's."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self.fetch, self._parse = _parts(loader)
        self._seen: dict[int, Entry] = {}

    def load(self, rows: list[Any]) -> list[Entry]:
        """Uses up what `fetch` gave, so that the tasks can have the rows' memory."""
        seen, entries = {}, []
        self._loader.begin()
        rows.reverse()
        while rows:
            mark = _mark(row := rows.pop())
            seen[mark] = entry = self._seen.get(mark) or self._load(row)
            entries.append(entry)
        self._seen = seen
        return entries

    def _load(self, row: object) -> Entry:
        return self._loader.entries(self._loader.source.name, lambda: [self._parse(row)])[0]


def _mark(row: Any) -> int:
    if isinstance(row, str):
        return hash((row, getattr(row, "number", 0)))
    try:
        return hash(marshal.dumps(row, 2))  # the last version that writes equal values alike
    except ValueError:  # it holds more than plain values
        try:
            return hash((repr(row), hasattr(row, "repeats")))
        except RecursionError:
            return 0


def _parts(loader: Loader) -> tuple[Callable[[], list[Any]], Callable[[Any], Definition]]:
    source = loader.source
    rows = RowParser(source.name).parse
    match source.type:
        case "http":
            from ngnd.sources.http import HttpSource

            server = HttpSource(source.location, dict(source.headers), source.timeout)
            return server.read_packed, lambda text: rows(read_json(text))
        case "postgres":
            from ngnd.sources.postgres import PostgresSource

            return PostgresSource(source.location, source.query, source.timeout).read, rows
        case "sqlite":
            return functools.partial(_read_sqlite, loader), lambda row: rows(unpack(row))
        case _:
            from ngnd.sources.lines import FileSource, LineParser

            return FileSource(source.location, foreign=bool(source.users)).read, LineParser().parse


def _read_sqlite(loader: Loader) -> list[Any]:
    from ngnd.sources.sqlite import SqliteSource

    source = loader.source
    database = SqliteSource(source.location, source.query, source.timeout)
    if source.users and os.geteuid() == 0:
        return database.read_as_owner(source.users[0])
    is_root_s_own = loader.settings.locations.root is None and not source.users
    if is_root_s_own and (reason := only_root_can_change(source.location)):
        raise InvalidError(reason)
    return database.read_packed()
