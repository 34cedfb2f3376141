"""Keeping up with the sources that are read whole."""

from __future__ import annotations

import contextlib
import operator
import os
import sqlite3
import time
from collections.abc import Callable

from ngnd.core.definitions.reconcile import Entry
from ngnd.core.locations import SERVICE_DEFINITIONS_DB
from ngnd.core.problem import InvalidError
from ngnd.sources.files import why_unreadable
from ngnd.sources.follower import SAVE_GAP, Follower, Step
from ngnd.sources.loader import Loader
from ngnd.sources.reading import ListReader
from ngnd.sources.sqlite import create_database
from ngnd.sources.watcher import Watcher
from ngnd.system import memory

_MANY = 5000  # rows, whose reading leaves megabytes free


class ListFollower(Follower):
    """As it stands, it reads a remote source every `sync`."""

    def __init__(self, loader: Loader, post: Callable[[Step], None]) -> None:
        super().__init__(loader, post)
        self._reader: ListReader | None = None
        self._posted: list[Entry] | None = None
        self.failures = 0  # in a row

    def look(self, afresh: bool, allow_empty: bool) -> bool:
        self.deliver(self.read(afresh), allow_empty)
        return True

    def wait(self) -> None:
        self.sleep(min(self.source.sync / 1000, self.retry_in() or float("inf")))

    def retry_in(self) -> float | None:
        return min(2.0 ** min(self.failures, 6), 60) if self.failures else None

    def read(self, afresh: bool) -> list[Entry] | str:
        """The entries, or why there are none."""
        if afresh or not self._reader:
            self._reader, self._posted = ListReader(self.loader), None
        try:
            rows = self._reader.fetch()
        except (OSError, InvalidError) as error:
            return why_unreadable(error)
        self.rows = len(rows)
        entries = self._reader.load(rows)
        if self.rows > _MANY:
            memory.release_free_memory()
        return entries

    def deliver(self, entries: list[Entry] | str, allow_empty: bool) -> None:
        if isinstance(entries, str):
            self._posted = None
            self.failures += 1
            self.report(entries)
            return
        posted, self._posted, self.failures = self._posted, entries, 0
        if (
            posted is None
            or len(posted) != len(entries)
            or any(map(operator.is_not, posted, entries))
        ):
            self.post(lambda it: it.replace(self.source.name, entries, allow_empty))


class _LocalFollower(ListFollower):
    def __init__(self, loader: Loader, post: Callable[[Step], None]) -> None:
        super().__init__(loader, post)
        self.watcher = Watcher(self.bell)

    def deliver(self, entries: list[Entry] | str, allow_empty: bool) -> None:
        super().deliver(entries, allow_empty)
        if self.watcher.health_error and not self.failures:
            self.report(self.watcher.health_error)

    def close(self) -> None:
        self.watcher.close()


class LineFollower(_LocalFollower):
    _missing_until: float | None = None

    def look(self, afresh: bool, allow_empty: bool) -> bool:
        watcher, path = self.watcher, self.source.location
        is_first = self._reader is None
        watcher.gather()
        watcher.begin()
        watcher.way_to(path, is_file=True)
        watcher.end()
        watcher.saved.clear()
        entries = self.read(afresh)
        if is_first or not entries:
            watcher.suspect(path)
        watcher.gather()
        if watcher.writing or watcher.saved:
            return not watcher.saved  # it may have been read half-written
        if isinstance(entries, str) and not is_first and not self.failures:
            self._missing_until = self._missing_until or time.monotonic() + SAVE_GAP
            if time.monotonic() < self._missing_until:
                return False
        self._missing_until = None
        self.deliver(entries, allow_empty)
        return True

    def wait(self) -> None:
        watcher = self.watcher
        if watcher.writing:
            self._missing_until = None
        if watcher.writing or not (watcher.saved or watcher.rescan):
            watcher.wait(self._missing_until)


class SqliteFollower(_LocalFollower):
    # A commit in WAL mode shows only after its last write has reached the disk, and that step
    # raises no event. So a write is followed by a few more looks, this many seconds apart.
    _SECOND_LOOKS = (0.25, 1.0, 4.0, 15.0)
    # A reader can make a writer's commit wait, so let a burst of them finish.
    _QUIET, _MOST_DELAY = 0.03, 0.5
    _SAVED_UP = 15.0  # seconds of rest that count toward later readings

    def __init__(self, loader: Loader, post: Callable[[Step], None]) -> None:
        super().__init__(loader, post)
        self._looks: list[float] = []
        self._log = ""
        self._cost = self._rested_at = 0.0

    def look(self, afresh: bool, allow_empty: bool) -> bool:
        watcher, path = self.watcher, self.source.location
        if afresh and path == SERVICE_DEFINITIONS_DB:
            with contextlib.suppress(OSError, sqlite3.Error):  # reading it will say what is wrong
                create_database(path)
        real = os.path.realpath(path)
        self._log = f"{real}-wal"
        watcher.gather()
        if (afresh or watcher.rescan) and os.path.exists(self._log):
            self._looks = list(self._SECOND_LOOKS)
        watcher.begin()
        watcher.way_to(path)
        watcher.writes_to(real)
        watcher.writes_to(self._log)
        watcher.end()
        began = time.monotonic()
        self.deliver(self.read(afresh), allow_empty)
        self._cost = 0 if afresh else time.monotonic() - began
        return True

    def wait(self) -> None:
        watcher = self.watcher
        pause = self._looks.pop(0) if self._looks else self.retry_in()
        began = time.monotonic()
        watcher.wait(None if pause is None else began + pause)
        if not watcher.rescan:
            return
        # An application that never stops writing gets a tenth of this thread's time.
        since = max(self._rested_at, time.monotonic() - self._SAVED_UP)
        earliest = self._rested_at = min(since + 10 * self._cost, began + 2)
        latest = max(earliest, time.monotonic() + self._MOST_DELAY)
        self.sleep(max(0, earliest - time.monotonic()))
        while watcher.rescan and time.monotonic() < latest:
            watcher.rescan = False
            self.sleep(self._QUIET)
            watcher.gather()
        watcher.rescan = True
