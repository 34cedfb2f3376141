"""The files of one `watch` that have not had their run yet, and those that have."""

from __future__ import annotations

import heapq
import os
import stat
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from ngnd.core.watch import FinishedFile, WatchedFile
from ngnd.sources.files import is_open_for_writing
from ngnd.sources.watch.tree import FileChange

MAX_WAITING_FILES = 200_000  # more stay in their folder, unlisted, until these have run
DEFAULT_SETTLE_S = 5.0  # for a file whose close was not seen

_REMEMBERED_GONE_FILES = 10_000
# The kernel reports a close just before it stops counting that writer, so the first wait is short.
_FIRST_WRITER_WAIT_S = 0.002


class _Waiting(NamedTuple):
    """A file as it was last seen. It may run from `due` on, unless it has changed by then."""

    due: float
    path: str
    seen: WatchedFile
    wait_s: float  # how long before `due` it was seen


def _look_at(path: str) -> tuple[WatchedFile, os.stat_result] | None:
    """None for anything but an ordinary file. A link could lead the job to somebody else's."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    return WatchedFile(path, status.st_ino, status.st_size, status.st_mtime_ns), status


class FileBacklog:
    """Takes each file from its arrival, through settling and its run, to being claimed for good.

    Times are seconds of the monotonic clock.
    """

    def __init__(self, claimed: Iterable[WatchedFile], running: Iterable[WatchedFile]) -> None:
        self.settle_s: float | None = None
        self.is_full = False  # some files were left out, so the folder must be listed again
        self.running = {file.path: file for file in running}
        self._claimed = {file.path: file for file in claimed}  # oldest first
        self._removed_while_running: set[str] = set()
        self._settling: dict[str, _Waiting] = {}
        self._by_due: list[_Waiting] = []  # a heap, with stale entries
        self._ready: OrderedDict[str, _Waiting] = OrderedDict()
        self._prune_above = len(self._claimed)

    def __len__(self) -> int:
        return len(self._settling) + len(self._ready)

    @property
    def next_due(self) -> float | None:
        return self._by_due[0].due if self._by_due else None

    def add_listed(self, paths: Iterable[str], now: float) -> None:
        """Take in a listing of the whole tree. The oldest files will be the first to run."""
        self.is_full = False
        found: list[WatchedFile] = []
        for path in paths:
            if path in self._settling or path in self._ready or path in self.running:
                continue
            if (looked := _look_at(path)) and self._claimed.get(path) != looked[0]:
                if len(self) + len(found) >= MAX_WAITING_FILES:
                    self.is_full = True
                else:
                    found.append(looked[0])
        found.sort(key=lambda file: (file.mtime_ns, file.path))
        for position, file in enumerate(found):
            self._settle(file, now + position * 1e-6, self.settle_s or DEFAULT_SETTLE_S)

    def note(self, path: str, change: FileChange, now: float) -> None:
        if path in self.running:
            if change is FileChange.REMOVED:
                self._removed_while_running.add(path)
            return
        self._settling.pop(path, None)
        self._ready.pop(path, None)
        if change is FileChange.REMOVED or (looked := _look_at(path)) is None:
            return
        file, status = looked
        if self._claimed.get(path) == file:
            return
        if len(self) >= MAX_WAITING_FILES:
            self.is_full = True
        elif change is FileChange.COMPLETED and not self.settle_s:
            self._ready[path] = _Waiting(now, path, file, 0)
        elif change is not FileChange.CREATED or _may_be_complete_without_close(status):
            self._settle(file, now, self.settle_s or DEFAULT_SETTLE_S)

    def advance(self, now: float) -> None:
        """Queue each file whose time to settle is up. It is looked at when its turn comes."""
        while self._by_due and self._by_due[0].due <= now:
            entry = heapq.heappop(self._by_due)
            if self._settling.get(entry.path) is entry:
                self._ready[entry.path] = self._settling.pop(entry.path)

    def take(self, now: float) -> WatchedFile | None:
        """The next file that is complete, which then counts as running."""
        while self._ready:
            path, entry = self._ready.popitem(last=False)
            if self._is_complete(entry, now):
                self.running[path] = entry.seen
                return entry.seen
        return None

    def give_back(self, file: WatchedFile) -> None:
        """The file did not get its run, and is the next in line."""
        self.running.pop(file.path, None)
        self._removed_while_running.discard(file.path)
        self._ready[file.path] = _Waiting(0, file.path, file, 0)
        self._ready.move_to_end(file.path, last=False)

    def finish(self, finished: FinishedFile, now: float) -> WatchedFile:
        """Claim a file for good, and return it as its run has left it."""
        file, path = finished.file, finished.file.path
        self.running.pop(path, None)
        was_removed = path in self._removed_while_running
        self._removed_while_running.discard(path)
        looked = _look_at(path)
        if looked and not was_removed and looked[1].st_ctime_ns // 1_000_000 <= finished.ended_at:
            file = looked[0]
        self._claimed.pop(path, None)
        self._claimed[path] = file
        self.note(path, FileChange.FOUND, now)  # in case another file has the name by now
        return file

    def forget_gone_files(self) -> list[str]:
        """Now and then, forget all but the latest of the claimed files that have gone."""
        if len(self._claimed) <= self._prune_above or len(self._claimed) <= _REMEMBERED_GONE_FILES:
            return []
        older = list(self._claimed)[:-_REMEMBERED_GONE_FILES]
        gone = [path for path in older if _is_gone(path)]
        for path in gone:
            del self._claimed[path]
        self._prune_above = len(self._claimed) * 5 // 4
        return gone

    def _is_complete(self, entry: _Waiting, now: float) -> bool:
        """Whether the file is unchanged, and has no writer. If not, it goes back to settling."""
        seen = entry.seen
        if (looked := _look_at(seen.path)) is None:
            return False
        if looked[0] != seen:
            self._settle(looked[0], now, self.settle_s or DEFAULT_SETTLE_S)
        elif is_open_for_writing(seen.path, os.O_NOFOLLOW):
            wait_s = max(2 * entry.wait_s, _FIRST_WRITER_WAIT_S)
            self._settle(seen, now, min(wait_s, DEFAULT_SETTLE_S))
        else:
            return True
        return False

    def _settle(self, file: WatchedFile, now: float, wait_s: float) -> None:
        entry = self._settling[file.path] = _Waiting(now + wait_s, file.path, file, wait_s)
        heapq.heappush(self._by_due, entry)
        if len(self._by_due) > 2 * len(self._settling):  # mostly stale, so it must not grow on
            self._by_due = sorted(self._settling.values())


def _may_be_complete_without_close(status: os.stat_result) -> bool:
    """A file that is linked in has no close. It may settle if a writer would be noticed."""
    return status.st_nlink > 1 or os.geteuid() in (0, status.st_uid)


def _is_gone(path: str) -> bool:
    try:
        os.lstat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
