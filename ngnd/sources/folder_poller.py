"""The poller for a folder, which reads each file again as it is saved."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from typing import NamedTuple

from ngnd.core.definitions.reconcile import Entry
from ngnd.core.problem import InvalidError
from ngnd.sources.file_watcher import FileWatcher
from ngnd.sources.files import why_unreadable
from ngnd.sources.folder import TaskFile
from ngnd.sources.loader import Loader
from ngnd.sources.poller import MISSING_FILE_GRACE_S, Publish, SourcePoller
from ngnd.sources.reading import file_entries, folder_of

_NO_FINGERPRINT = 0  # matches no file's, so the next scan reads the file


class _LoadedFile(NamedTuple):
    """What a file held when it was read, and its fingerprint at that time."""

    fingerprint: int
    entries: list[Entry]


_FileChanges = dict[str, _LoadedFile | None]  # by path; None for a file that has been removed


def _fingerprint(status: os.stat_result | None) -> int:
    if status is None:
        return _NO_FINGERPRINT
    return hash((status.st_ino, status.st_size, status.st_ctime_ns))


class FolderPoller(SourcePoller):
    """Watches a folder of definitions, and publishes the files that were saved or removed.

    `known_paths` are the files whose tasks are loaded already, so that their removal is noticed.
    """

    def __init__(self, loader: Loader, publish: Publish, known_paths: Iterable[str]) -> None:
        super().__init__(loader, publish)
        self._folder = folder_of(loader)
        self._watcher = FileWatcher(self.wakeup.fd, self._folder.is_task_file)
        self._fingerprints = dict.fromkeys(known_paths, _NO_FINGERPRINT)  # of published files
        self._missing_until: dict[str, float] = {}  # by path: when it counts as removed
        self._held_back: dict[str, _LoadedFile] = {}  # new files that may be missing ones renamed
        self._listing_error: str | None = None
        self._is_first_poll = True

    def poll(self, reload: bool, allow_empty: bool) -> bool:
        watcher, now = self._watcher, time.monotonic()
        watcher.read_events()
        changes: _FileChanges = {}
        grace_is_over = any(deadline <= now for deadline in self._missing_until.values())
        if reload or watcher.needs_rescan or grace_is_over:
            changes = self._scan(reload or watcher.overflowed, now)
        if self._listing_error:
            watcher.changed_paths = set()
        else:
            changes |= self._read_saved_files(now)
            self._publish_changes(changes)
        error = self._listing_error or watcher.health_error
        folder_may_return = self._folder.path in self._missing_until
        if (reload or error != self.published_error) and not folder_may_return:
            self.publish_error(error)
        self._is_first_poll = False
        return not self._missing_until and not (reload and self._paths_to_read())

    def wait(self) -> None:
        if not self._watcher.needs_rescan and not self._paths_to_read():
            self._watcher.wait(min(self._missing_until.values(), default=None))

    def close(self) -> None:
        self._watcher.close()

    def _paths_to_read(self) -> set[str]:
        return self._watcher.changed_paths - self._watcher.writing.keys()

    def _scan(self, read_all: bool, now: float) -> _FileChanges:
        """List the folder, and add the files to read to the watcher's `changed_paths`.

        Returns the removed files, and an error entry for each subfolder that cannot be read.
        """
        watcher, root = self._watcher, self._folder.path
        watcher.start_update()
        watcher.watch_path_to(root)
        try:
            files, unreadable = self._folder.list_files(
                watcher.watch_folder,
                lambda link: watcher.watch_path_to(link, is_file=self._folder.is_task_file(link)),
            )
        except (OSError, InvalidError) as error:
            self._listing_error = why_unreadable(error)
            self._fingerprints = dict.fromkeys(self._fingerprints, _NO_FINGERPRINT)
            self._track_missing([root], now)
            return {}
        finally:
            watcher.finish_update()
        self._listing_error = None
        watcher.changed_paths.update(files if read_all else filter(self._has_changed, files))
        watcher.changed_paths.intersection_update(files)
        # A file in an unreadable subfolder may well be there still.
        unreadable_prefixes = tuple(f"{folder}/" for folder in unreadable)
        unlisted = self._fingerprints.keys() - files - unreadable.keys()
        missing = [path for path in unlisted if not path.startswith(unreadable_prefixes)]
        changes: _FileChanges = dict.fromkeys(self._track_missing(missing, now))
        for folder, reason in unreadable.items():
            entries = file_entries(self.loader, TaskFile(folder, "", b"", reason))
            changes[folder] = _LoadedFile(_NO_FINGERPRINT, entries)
        return changes

    def _has_changed(self, path: str) -> bool:
        try:
            return self._fingerprints.get(path) != _fingerprint(os.stat(path))
        except OSError:
            return True

    def _track_missing(self, missing: list[str], now: float) -> list[str]:
        """Record all that is missing now, and return the paths whose grace period is over."""
        new_deadline = now if self._is_first_poll else now + MISSING_FILE_GRACE_S
        deadlines = {path: self._missing_until.get(path, new_deadline) for path in missing}
        self._missing_until = {path: when for path, when in deadlines.items() if when > now}
        return [path for path in missing if path not in self._missing_until]

    def _read_saved_files(self, now: float) -> dict[str, _LoadedFile]:
        watcher = self._watcher
        paths = self._paths_to_read()
        # A new set, as one never frees memory in place.
        watcher.changed_paths = watcher.changed_paths - paths
        loaded = {}
        self.loader.clear_permission_cache()
        for path in sorted(paths):
            file = self._folder.read_one(path, self._check_for_writer)
            self._held_back.pop(path, None)
            if file.status or os.path.lexists(path):
                self._missing_until.pop(path, None)
                entries = file_entries(self.loader, file)
                loaded[path] = _LoadedFile(_fingerprint(file.status), entries)
            elif path in self._fingerprints:
                self._missing_until.setdefault(path, now + MISSING_FILE_GRACE_S)
        watcher.newly_watched.clear()
        # A file that was written to again meanwhile may have been read half-written.
        watcher.read_events()
        for path in loaded.keys() & (watcher.changed_paths | watcher.writing.keys()):
            del loaded[path]
        return loaded

    def _check_for_writer(self, path: str, status: os.stat_result, fd: int) -> None:
        """In these two cases a write can be under way with no event to show it."""
        was_truncated = not status.st_size and path in self._fingerprints
        was_unwatched = path.rpartition("/")[0] in self._watcher.newly_watched
        if was_truncated or was_unwatched:
            self._watcher.check_for_writer(path, status, fd)

    def _publish_changes(self, changes: _FileChanges) -> None:
        # A new file may be a missing one renamed, and then both must change in one update.
        has_removals = None in changes.values()
        if self._missing_until and not has_removals:
            for path in changes.keys() - self._fingerprints.keys():
                if new_file := changes.pop(path):
                    self._held_back[path] = new_file
        else:
            changes = {**self._held_back, **changes}
            self._held_back = {}
        entries_by_file = {}
        for path, file in changes.items():
            # Dropped first even if it stays, or the dict would keep a second copy of the path.
            self._fingerprints.pop(path, None)
            if file:
                self._fingerprints[path] = file.fingerprint
            entries_by_file[self.source.name, path] = file.entries if file else []
        if entries_by_file:
            self.publish(lambda reconciler: reconciler.update(entries_by_file))
