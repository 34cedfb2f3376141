"""Keeping up with a folder, one saved file at a time."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable

from ngnd.core.definitions.reconcile import Entry
from ngnd.core.problem import InvalidError
from ngnd.sources.files import why_unreadable
from ngnd.sources.folder import TaskFile
from ngnd.sources.follower import SAVE_GAP, Follower, Step
from ngnd.sources.loader import Loader
from ngnd.sources.reading import file_entries, folder_of
from ngnd.sources.watcher import Watcher

Reading = tuple[int, list[Entry]]  # a file's mark, and what it held then


def _mark(status: os.stat_result | None) -> int:
    return hash((status.st_ino, status.st_size, status.st_ctime_ns)) if status else 0


class FolderFollower(Follower):
    def __init__(self, loader: Loader, post: Callable[[Step], None], known: Iterable[str]) -> None:
        super().__init__(loader, post)
        self._folder = folder_of(loader)
        self._watcher = Watcher(self.bell, self._folder.wants)
        self._known = dict.fromkeys(known, 0)  # what has been posted, and its mark at the time
        self._missing: dict[str, float] = {}  # path -> when it counts as removed
        self._newcomers: dict[str, Reading] = {}
        self._failure: str | None = None
        self._first = True

    def look(self, afresh: bool, allow_empty: bool) -> bool:
        watcher, now = self._watcher, time.monotonic()
        watcher.gather()
        found: dict[str, Reading | None] = {}
        if afresh or watcher.rescan or any(due <= now for due in self._missing.values()):
            found = self._scan(afresh or watcher.overflowed, now)
        if not self._failure:
            found |= self._read_saved(now)
            self._post(found)
        watcher.saved = set() if self._failure else watcher.saved
        state = self._failure or watcher.health_error
        if (afresh or state != self.reported) and self._folder.path not in self._missing:
            self.report(state)
        self._first = False
        return not self._missing and not (afresh and watcher.saved - watcher.writing.keys())

    def wait(self) -> None:
        watcher = self._watcher
        if not watcher.rescan and not watcher.saved - watcher.writing.keys():
            watcher.wait(min(self._missing.values(), default=None))

    def close(self) -> None:
        self._watcher.close()

    def _scan(self, everything: bool, now: float) -> dict[str, Reading | None]:
        """List the folder again. Returns what has gone, and the subfolders that cannot be read."""
        watcher, top = self._watcher, self._folder.path
        watcher.begin()
        watcher.way_to(top)
        try:
            files, faults = self._folder.listing(
                watcher.folder,
                lambda link: watcher.way_to(link, is_file=self._folder.wants(link)),
            )
        except (OSError, InvalidError) as error:
            self._failure = why_unreadable(error)
            self._known = dict.fromkeys(self._known, 0)
            self._overdue([top], now)
            return {}
        finally:
            watcher.end()
        self._failure = None
        watcher.saved.update(files if everything else filter(self._has_changed, files))
        hidden = tuple(f"{folder}/" for folder in faults)
        absent = self._known.keys() - files - faults.keys()
        gone = self._overdue([path for path in absent if not path.startswith(hidden)], now)
        watcher.saved.intersection_update(files)
        return dict.fromkeys(gone) | {
            folder: (0, file_entries(self.loader, TaskFile(folder, "", b"", fault)))
            for folder, fault in faults.items()
        }

    def _has_changed(self, path: str) -> bool:
        try:
            return self._known.get(path) != _mark(os.stat(path))
        except OSError:
            return True

    def _overdue(self, absent: list[str], now: float) -> list[str]:
        """Note all that is missing, and return what has been for long enough."""
        due = now if self._first else now + SAVE_GAP
        times = {path: self._missing.get(path, due) for path in absent}
        self._missing = {path: due for path, due in times.items() if due > now}
        return [path for path in absent if path not in self._missing]

    def _read_saved(self, now: float) -> dict[str, Reading]:
        watcher, found = self._watcher, {}
        paths = watcher.saved - watcher.writing.keys()
        watcher.saved = watcher.saved - paths  # a set never shrinks in place
        self.loader.begin()
        for path in sorted(paths):
            file = self._folder.file(path, self._probe)
            self._newcomers.pop(path, None)
            if file.status or os.path.lexists(path):
                self._missing.pop(path, None)
                found[path] = (_mark(file.status), file_entries(self.loader, file))
            elif path in self._known:
                self._missing.setdefault(path, now + SAVE_GAP)
        watcher.newly_watched.clear()
        # What was touched again meanwhile may have been read half-written.
        watcher.gather()
        for path in found.keys() & (watcher.saved | watcher.writing.keys()):
            del found[path]
        return found

    def _probe(self, path: str, status: os.stat_result, fd: int) -> None:
        is_emptied = not status.st_size and path in self._known
        if is_emptied or path.rpartition("/")[0] in self._watcher.newly_watched:
            self._watcher.suspect(path, status, fd)

    def _post(self, found: dict[str, Reading | None]) -> None:
        # A new file may be a missing one renamed, and then both must change in one step.
        if self._missing and None not in found.values():
            for path in found.keys() - self._known.keys():
                if reading := found.pop(path):
                    self._newcomers[path] = reading
        else:
            found, self._newcomers = {**self._newcomers, **found}, {}
        units = {}
        for path, reading in found.items():
            if reading:
                self._known.pop(path, None)  # or it would keep a second copy of the path
                self._known[path], units[self.source.name, path] = reading
            else:
                del self._known[path]
                units[self.source.name, path] = []
        if units:
            self.post(lambda reconciler: reconciler.update(units))
