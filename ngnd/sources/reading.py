"""Reading a configured source once, under the rules of trust."""

from __future__ import annotations

import functools
import marshal
import os
import zlib
from collections.abc import Callable
from typing import Any

from ngnd.core.definitions.definition import Definition
from ngnd.core.definitions.reconcile import Entry
from ngnd.core.locations import PRIVATE_USER, SERVICE_USER
from ngnd.core.problem import InvalidError
from ngnd.sources.confined_folder import ConfinedFolderSource
from ngnd.sources.folder import FolderParser, FolderSource, TaskFile
from ngnd.sources.lines import FileSource, LineParser
from ngnd.sources.loader import Loader
from ngnd.sources.postgres import PostgresSource
from ngnd.sources.rows import RowParser, read_json
from ngnd.sources.sqlite import SqliteSource
from ngnd.sources.sqlite_query import unpack
from ngnd.system.trust import only_root_can_change


def folder_of(loader: Loader) -> FolderSource:
    source = loader.source
    is_service = loader.settings.locations.root is None
    if is_service and source.users:
        return ConfinedFolderSource(source.location, source.match, loader.find_folder_owner)
    return FolderSource(source.location, source.match, root_only=is_service)


def file_entries(loader: Loader, file: TaskFile) -> list[Entry]:
    return loader.load_entries(file.path, lambda: FolderParser().parse(file))


class ListReader:
    """Reads any source but a folder. It loads only the rows that have changed since last time."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self.fetch, self._parse = _fetcher_and_parser(loader)
        self._entry_by_fingerprint: dict[int, Entry] = {}

    def load(self, rows: list[Any]) -> list[Entry]:
        """The entries for what `fetch` returned. It empties `rows` as it goes, to save memory."""
        entry_by_fingerprint, entries = {}, []
        self._loader.clear_permission_cache()
        rows.reverse()
        while rows:
            row = rows.pop()
            fingerprint = _fingerprint(row)
            entry = self._entry_by_fingerprint.get(fingerprint) or self._load_row(row)
            entry_by_fingerprint[fingerprint] = entry
            entries.append(entry)
        self._entry_by_fingerprint = entry_by_fingerprint
        return entries

    def _load_row(self, row: object) -> Entry:
        return self._loader.load_entries(self._loader.source.name, lambda: [self._parse(row)])[0]


def _fingerprint(row: Any) -> int:
    """A hash that is the same for an unchanged row in the next read."""
    if isinstance(row, str):
        data = f"{getattr(row, 'number', 0)}:{row}".encode(errors="surrogatepass")
    else:
        try:
            data = marshal.dumps(row, 2)  # the last version that writes equal values alike
        except ValueError:  # it holds more than plain values
            try:
                data = f"{hasattr(row, 'repeats')}:{row!r}".encode(errors="surrogatepass")
            except RecursionError:
                return 0
    # On a 32-bit Python, two of 100,000 rows would probably have the same `hash`.
    return hash(data) ^ (zlib.crc32(data) << 32)


def _fetcher_and_parser(
    loader: Loader,
) -> tuple[Callable[[], list[Any]], Callable[[Any], Definition]]:
    """The function that fetches a source's rows, and the one that parses each row."""
    source = loader.source
    parse_row = RowParser(source.name).parse
    match source.type:
        case "http":
            # Imported here, as the HTTP client loads OpenSSL, which adds to memory at rest.
            from ngnd.sources.http import HttpSource

            server = HttpSource(source.location, dict(source.headers), source.timeout)
            return server.read_packed, lambda text: parse_row(read_json(text))
        case "postgres":
            return PostgresSource(source.location, source.query, source.timeout).read, parse_row
        case "sqlite":
            return functools.partial(_read_sqlite, loader), lambda row: parse_row(unpack(row))
        case _:
            file = FileSource(source.location, foreign=bool(source.users))
            return file.read, LineParser().parse


def _read_sqlite(loader: Loader) -> list[Any]:
    source = loader.source
    database = SqliteSource(source.location, source.query, source.timeout)
    if source.users and os.geteuid() == 0:
        accounts = (user for user in source.users if user != PRIVATE_USER)
        return database.read_as_owner(next(accounts, SERVICE_USER))
    has_root_privileges = loader.settings.locations.root is None and not source.users
    if has_root_privileges and (reason := only_root_can_change(source.location)):
        raise InvalidError(reason)
    return database.read_packed()
