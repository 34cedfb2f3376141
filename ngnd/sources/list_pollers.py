"""Pollers for the sources that are read whole: HTTP, PostgreSQL, a line file and SQLite."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import time

from ngnd.core.definitions.reconcile import Entry
from ngnd.core.locations import SERVICE_DEFINITIONS_DB
from ngnd.core.problem import InvalidError
from ngnd.sources.file_watcher import FileWatcher
from ngnd.sources.files import why_unreadable
from ngnd.sources.loader import Loader
from ngnd.sources.poller import MISSING_FILE_GRACE_S, Publish, SourcePoller
from ngnd.sources.reading import ListReader
from ngnd.sources.sqlite import create_database
from ngnd.system import memory

_RELEASE_MEMORY_ABOVE_ROWS = 5000  # reading this many leaves megabytes free
_MAX_BACKOFF_S = 60


class ListPoller(SourcePoller):
    """Reads a remote source at every `sync` interval, and sooner after a failure."""

    def __init__(self, loader: Loader, publish: Publish) -> None:
        super().__init__(loader, publish)
        self._reader: ListReader | None = None
        self._published_entries: list[Entry] | None = None
        self._failures_in_a_row = 0

    def poll(self, reload: bool, allow_empty: bool) -> bool:
        self._publish_result(self._read(reload), allow_empty)
        return True

    def wait(self) -> None:
        interval_s = self.source.sync / 1000
        self.sleep(min(interval_s, self._backoff_s() or interval_s))

    def _backoff_s(self) -> float | None:
        """How soon to try again, if the last read failed."""
        if not self._failures_in_a_row:
            return None
        return min(2.0 ** min(self._failures_in_a_row, 6), _MAX_BACKOFF_S)

    def _read(self, reload: bool) -> list[Entry] | str:
        """The entries, or why they cannot be read."""
        if reload or not self._reader:
            self._reader = ListReader(self.loader)
            self._published_entries = None
        try:
            rows = self._reader.fetch()
        except (OSError, InvalidError) as error:
            return why_unreadable(error)
        self.row_count = len(rows)
        entries = self._reader.load(rows)
        if self.row_count > _RELEASE_MEMORY_ABOVE_ROWS:
            memory.release_free_memory()
        return entries

    def _publish_result(self, result: list[Entry] | str, allow_empty: bool) -> None:
        if isinstance(result, str):
            self._published_entries = None
            self._failures_in_a_row += 1
            self.publish_error(result)
            return
        previous, self._published_entries = self._published_entries, result
        self._failures_in_a_row = 0
        if previous is None or not _same_objects(previous, result):
            name = self.source.name
            self.publish(lambda reconciler: reconciler.replace(name, result, allow_empty))


def _same_objects(old: list[Entry], new: list[Entry]) -> bool:
    """`ListReader` gives the same object for a row that has not changed."""
    return len(old) == len(new) and all(a is b for a, b in zip(old, new, strict=True))


class _WatchedListPoller(ListPoller):
    """Reads a local file when inotify says that it has changed, and not at an interval."""

    def __init__(self, loader: Loader, publish: Publish) -> None:
        super().__init__(loader, publish)
        self._watcher = FileWatcher(self.wakeup.fd)

    def _publish_result(self, result: list[Entry] | str, allow_empty: bool) -> None:
        super()._publish_result(result, allow_empty)
        if self._watcher.health_error and not self._failures_in_a_row:
            self.publish_error(self._watcher.health_error)

    def close(self) -> None:
        self._watcher.close()


class LineFilePoller(_WatchedListPoller):
    """Reads a line file after each save, and never publishes a half-written one."""

    _missing_until: float | None = None  # when a missing file starts to count as an error

    def poll(self, reload: bool, allow_empty: bool) -> bool:
        watcher, path = self._watcher, self.source.location
        is_first = self._reader is None
        watcher.read_events()
        watcher.start_update()
        watcher.watch_path_to(path, is_file=True)
        watcher.finish_update()
        watcher.changed_paths.clear()
        result = self._read(reload)
        if is_first or not result:
            watcher.check_for_writer(path)
        watcher.read_events()
        if watcher.writing or watcher.changed_paths:  # it may have been read half-written
            return not watcher.changed_paths
        if isinstance(result, str) and not is_first and not self._failures_in_a_row:
            self._missing_until = self._missing_until or time.monotonic() + MISSING_FILE_GRACE_S
            if time.monotonic() < self._missing_until:
                return False
        self._missing_until = None
        self._publish_result(result, allow_empty)
        return True

    def wait(self) -> None:
        watcher = self._watcher
        if watcher.writing:
            self._missing_until = None
        if watcher.writing or not (watcher.changed_paths or watcher.needs_rescan):
            watcher.wait(self._missing_until)


class SqlitePoller(_WatchedListPoller):
    """Reads an SQLite database after writes to it, at a rate that does not hinder its writers."""

    # A commit in WAL mode shows only after its last write has reached the disk, and that step
    # raises no event. So a write is followed by a few more reads, at these intervals.
    _FOLLOW_UP_DELAYS_S = (0.25, 1.0, 4.0, 15.0)
    # A reader can make a writer's commit wait, so a read waits for a gap in a burst of writes.
    _DEBOUNCE_S = 0.03
    _MAX_DEBOUNCE_S = 0.5
    # Each read is paid for with a pause this many times as long, so an application that never
    # stops writing takes a tenth of this thread's time. Recent idle time counts as pause.
    _PAUSE_PER_READ_TIME = 10
    _MAX_IDLE_CREDIT_S = 15.0
    _MAX_PAUSE_S = 2.0

    def __init__(self, loader: Loader, publish: Publish) -> None:
        super().__init__(loader, publish)
        self._follow_up_delays_s: list[float] = []
        self._last_read_time_s = 0.0
        self._paused_until = 0.0

    def poll(self, reload: bool, allow_empty: bool) -> bool:
        watcher, path = self._watcher, self.source.location
        if reload and path == SERVICE_DEFINITIONS_DB:
            with contextlib.suppress(OSError, sqlite3.Error):  # reading it will say what is wrong
                create_database(path)
        real_path = os.path.realpath(path)
        wal_path = f"{real_path}-wal"
        watcher.read_events()
        if (reload or watcher.needs_rescan) and os.path.exists(wal_path):
            self._follow_up_delays_s = list(self._FOLLOW_UP_DELAYS_S)
        watcher.start_update()
        watcher.watch_path_to(path)
        watcher.watch_writes(real_path)
        watcher.watch_writes(wal_path)
        watcher.finish_update()
        started = time.monotonic()
        self._publish_result(self._read(reload), allow_empty)
        self._last_read_time_s = 0 if reload else time.monotonic() - started
        return True

    def wait(self) -> None:
        delays_s = self._follow_up_delays_s
        timeout_s = delays_s.pop(0) if delays_s else self._backoff_s()
        started = time.monotonic()
        self._watcher.wait(None if timeout_s is None else started + timeout_s)
        if self._watcher.needs_rescan:
            self._throttle(started)

    def _throttle(self, wait_started: float) -> None:
        """After a write: pause to pay for the last read, and then wait for a gap in the writes."""
        watcher = self._watcher
        idle_since = max(self._paused_until, time.monotonic() - self._MAX_IDLE_CREDIT_S)
        pause_s = self._PAUSE_PER_READ_TIME * self._last_read_time_s
        self._paused_until = min(idle_since + pause_s, wait_started + self._MAX_PAUSE_S)
        deadline = max(self._paused_until, time.monotonic() + self._MAX_DEBOUNCE_S)
        self.sleep(max(0, self._paused_until - time.monotonic()))
        while watcher.needs_rescan and time.monotonic() < deadline:
            watcher.needs_rescan = False
            self.sleep(self._DEBOUNCE_S)
            watcher.read_events()
        watcher.needs_rescan = True
