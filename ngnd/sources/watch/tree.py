"""The folders that a `watch` covers, and the changes in them."""

from __future__ import annotations

import contextlib
import enum
import errno
import os
from collections.abc import Iterator

from ngnd.core.watch import FilePattern
from ngnd.system import inotify

MAX_FOLDERS = 10_000

_ARRIVED = inotify.CLOSE_WRITE | inotify.MOVED_TO
_LEFT = inotify.DELETE | inotify.MOVED_FROM
_MASK = _ARRIVED | _LEFT | inotify.CREATE | inotify.DELETE_SELF | inotify.MOVE_SELF


class FileChange(enum.Enum):
    """What has happened to a matching file."""

    FOUND = enum.auto()  # it was in a folder that was listed, so nothing is known of its writer
    CREATED = enum.auto()
    COMPLETED = enum.auto()  # closed after writing, or moved in
    REMOVED = enum.auto()


class WatchedTree:
    """Lists and watches the folders in which a pattern can match. It follows no link in them."""

    def __init__(self, pattern: FilePattern) -> None:
        self.error: str | None = None  # why some files may go unseen, as of the last `scan`
        self.needs_scan = True
        self._pattern = pattern
        self._prefix = pattern.folder.rstrip("/") + "/"
        self._inotify: inotify.Inotify | None = None
        self._folders: dict[int, str] = {}  # by watch: the path below the top, with a final /
        self._top: tuple[int, int] | None = None  # its device and inode
        self._top_mtime_ns: int | None = None  # None once an event has explained a change

    @property
    def fd(self) -> int | None:
        """Readable when `changes` has some."""
        return self._inotify.fd if self._inotify else None

    def scan(self) -> Iterator[str]:
        """The path of every matching file."""
        self.error, self.needs_scan = None, False
        self._top, self._top_mtime_ns = self._look_at_top()
        previous, self._folders = self._folders, {}
        yield from self._scan_from("")
        if self._inotify:
            for watch in previous.keys() - self._folders.keys():
                self._inotify.unwatch(watch)

    def check(self) -> None:
        """Look for what inotify does not report: a mount, new rights, or another host's writes."""
        top, mtime_ns = self._look_at_top()
        is_unexplained = self._top_mtime_ns not in (None, mtime_ns)
        self.needs_scan |= bool(self.error) or top != self._top or is_unexplained
        self._top_mtime_ns = mtime_ns

    def changes(self) -> Iterator[tuple[str, FileChange]]:
        for watch, mask, name in self._inotify.events() if self._inotify else ():
            folder = self._folders.get(watch)
            if mask & inotify.OVERFLOW or (folder == "" and not name):
                self.needs_scan = True
            elif folder is not None and not name:  # the subfolder itself has moved or gone
                self.needs_scan |= bool(mask & inotify.MOVE_SELF)
                del self._folders[watch]
            elif folder is not None:
                self._top_mtime_ns = None
                if not name.startswith("."):
                    yield from self._changes_of(folder + name, mask)

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()

    def _changes_of(self, below: str, mask: int) -> Iterator[tuple[str, FileChange]]:
        if mask & inotify.ISDIR:
            if not mask & _LEFT and self._pattern.may_match_below(below):
                yield from ((path, FileChange.FOUND) for path in self._scan_from(f"{below}/"))
        elif self._pattern.matches(below):
            if mask & _LEFT:
                yield self._prefix + below, FileChange.REMOVED
            else:
                change = FileChange.COMPLETED if mask & _ARRIVED else FileChange.CREATED
                yield self._prefix + below, change

    def _look_at_top(self) -> tuple[tuple[int, int] | None, int | None]:
        with contextlib.suppress(OSError):
            status = os.stat(self._prefix + ".")  # the dot needs the right to enter it
            return (status.st_dev, status.st_ino), status.st_mtime_ns
        return None, None

    def _scan_from(self, start: str) -> Iterator[str]:
        unlisted = [start]
        while unlisted:
            if len(self._folders) >= MAX_FOLDERS:
                self.error = f"it covers over {MAX_FOLDERS:,} folders; use a narrower pattern"
                return
            folder = unlisted.pop()
            try:
                yield from self._list(folder, unlisted)
            except OSError as error:
                if not (folder and isinstance(error, FileNotFoundError)):
                    self.error = f"cannot read {self._prefix + folder!r}: {error.strerror}"

    def _list(self, folder: str, subfolders: list[str]) -> Iterator[str]:
        self._watch(folder)  # first, so that no file can arrive unseen in between
        with os.scandir(self._prefix + folder + ".") as entries:
            for entry in entries:
                below = folder + entry.name
                if entry.name.startswith("."):
                    continue
                if not entry.is_dir(follow_symlinks=False):
                    if self._pattern.matches(below):
                        yield self._prefix + below
                elif self._pattern.may_match_below(below):
                    subfolders.append(f"{below}/")
                elif below == self._pattern.below_folder:
                    self.error = (
                        f"it is a folder; for the files in it, write {self._prefix}{below}/*"
                    )

    def _watch(self, folder: str) -> None:
        try:
            self._inotify = self._inotify or inotify.Inotify()
            self._folders[self._inotify.watch(self._prefix + folder, _MASK)] = folder
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.ENOSPC):
                raise
            self.error = (
                "files are found late, as inotify is at its limit; raise fs.inotify.max_user_*"
            )
