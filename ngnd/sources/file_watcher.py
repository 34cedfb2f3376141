"""Using inotify to learn which files have been saved, and which are still being written."""

from __future__ import annotations

import errno
import os
import select
import stat
import time
from collections.abc import Callable

from ngnd.sources.files import is_open_for_writing
from ngnd.sources.folder import is_ignored
from ngnd.system import inotify
from ngnd.system.paths import walk_path

# A writer that neither writes nor closes for this long is taken to be done.
_WRITER_TIMEOUT_S = 30.0

_SELF_EVENTS = inotify.MOVE_SELF | inotify.DELETE_SELF | inotify.ATTRIB
_ENTRY_EVENTS = (
    _SELF_EVENTS | inotify.CREATE | inotify.DELETE | inotify.MOVED_FROM | inotify.MOVED_TO
)
_CONTENT_EVENTS = _ENTRY_EVENTS | inotify.MODIFY | inotify.CLOSE_WRITE
# A task's busy database may be in the folder. Past this rate of irrelevant events, sleep a little
# after each wake-up, so that they are read in batches.
_MAX_IDLE_WAKEUPS_PER_S = 20
_THROTTLE_S = 0.01


class FileWatcher:
    """Watches files, folders and the paths that lead to them, for one thread.

    Changes accumulate in `changed_paths`, `writing` and `needs_rescan`, for the caller to read.
    `is_task_file` selects the files of watched folders. A write to `wakeup_fd` ends a `wait`.
    """

    def __init__(
        self, wakeup_fd: int, is_task_file: Callable[[str], bool] = lambda path: False
    ) -> None:
        self.changed_paths: set[str] = set()  # paths that were saved or removed
        self.writing: dict[str, float] = {}  # path -> the monotonic time to give up on its writer
        self.needs_rescan = False  # folders or links have changed
        self.overflowed = False  # events were lost, so anything may have changed
        self.newly_watched: set[str] = set()  # folders, since `start_update`
        self.health_error: str | None = None
        self._wakeup_fd, self._is_task_file = wakeup_fd, is_task_file
        self._inotify: inotify.Inotify | None = None
        self._watches: dict[tuple[str, int], int] = {}  # (path, mask) -> watch descriptor
        self._previous_watches: set[int] = set()
        self._previous_folder_watches: set[int] = set()
        self._folders: dict[int, list[str]] = {}  # watch descriptor -> its paths
        # (watch descriptor, name) -> the paths that an event there changes. None means a rescan.
        self._paths_by_entry: dict[tuple[int, str], set[str | None]] = {}
        self._change_count = 0

    def start_update(self) -> None:
        """Start a new set of watches. `finish_update` removes any that are not added again."""
        self._previous_watches |= set(self._watches.values())
        self._previous_folder_watches, self.newly_watched = set(self._folders), set()
        self._watches, self._folders, self._paths_by_entry = {}, {}, {}
        self.needs_rescan, self.overflowed, self.health_error = False, False, None

    def finish_update(self) -> None:
        for watch in self._previous_watches - set(self._watches.values()):
            if self._inotify:
                self._inotify.unwatch(watch)
        self._previous_watches = set()

    def watch_folder(self, path: str) -> None:
        watch = self._add_watch(path, _CONTENT_EVENTS)
        self._folders.setdefault(watch, []).append(path)
        if watch not in self._previous_folder_watches:
            self.newly_watched.add(path)

    def watch_path_to(self, path: str, *, is_file: bool = False) -> None:
        """Watch every folder and link that a path depends on."""
        watched_inodes = None
        # Repeat if anything on the path changed before its watch was in place.
        while steps := list(walk_path(path)):
            inodes = [(step.name, step.status and step.status.st_ino) for step in steps]
            if inodes == watched_inodes:
                return
            watched_inodes = inodes
            for step in steps:
                if step.status and stat.S_ISDIR(step.status.st_mode):
                    self._watch_entry(os.path.join(step.folder, step.name), _SELF_EVENTS, "", None)
                    if not step.is_last:
                        continue
                if step.is_last and is_file:
                    self._watch_entry(step.folder, _CONTENT_EVENTS, step.name, path)
                else:
                    self._watch_entry(step.folder, _ENTRY_EVENTS, step.name, None)

    def watch_writes(self, path: str) -> None:
        """Watch one file for any write, without events for other files in its folder."""
        self._watch_entry(
            os.path.dirname(path), _ENTRY_EVENTS & ~inotify.ATTRIB, os.path.basename(path), None
        )
        self._watch_entry(path, inotify.MODIFY, "", None)

    def check_for_writer(
        self, path: str, status: os.stat_result | None = None, fd: int | None = None
    ) -> None:
        """Add a file to `writing` if some process has it open for writing.

        There may be no event for that: its folder was not yet watched, or it has just been
        truncated, which is visible before the event is sent.
        """
        try:
            status = status or os.stat(path)
        except OSError:
            return
        remaining_s = _WRITER_TIMEOUT_S
        if status.st_size:
            remaining_s -= time.time() - status.st_mtime
        if remaining_s > 0 and is_open_for_writing(path if fd is None else fd):
            self.writing[path] = time.monotonic() + min(remaining_s, _WRITER_TIMEOUT_S)

    def wait(self, until: float | None) -> None:
        """Block until something changes, `wakeup_fd` is readable, or the monotonic time comes."""
        poll = select.poll()
        poll.register(self._wakeup_fd, select.POLLIN)
        if self._inotify:
            poll.register(self._inotify.fd, select.POLLIN)
        count_at_start = self._change_count
        idle_wakeups, counted_second = 0, 0
        while True:
            ready = poll.poll(self._timeout_ms(until))
            self.read_events()
            timed_out_or_woken = not ready or any(fd == self._wakeup_fd for fd, _ in ready)
            if timed_out_or_woken or self._change_count != count_at_start:
                return
            second = int(time.monotonic())
            idle_wakeups = idle_wakeups + 1 if second == counted_second else 0
            counted_second = second
            if idle_wakeups > _MAX_IDLE_WAKEUPS_PER_S:
                time.sleep(_THROTTLE_S)

    def read_events(self) -> None:
        """Handle the events that are ready, without blocking."""
        for _ in range(100):  # bounded, since a flood may never end
            events = self._inotify.events() if self._inotify else []
            for event in events:
                self._handle_event(event)
            if len(events) < 256:
                break
        now = time.monotonic()
        for path in [path for path, until in self.writing.items() if until <= now]:
            self._record_change(path, inotify.CLOSE_WRITE)

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()

    def _timeout_ms(self, until: float | None) -> float | None:
        deadlines = list(self.writing.values())
        if until is not None:
            deadlines.append(until)
        return max(0, min(deadlines) - time.monotonic()) * 1000 if deadlines else None

    def _add_watch(self, path: str, mask: int) -> int:
        if (path, mask) not in self._watches:
            try:
                self._inotify = self._inotify or inotify.Inotify()
                self._watches[path, mask] = self._inotify.watch(path, mask)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                    self.health_error = (
                        "cannot be watched, so edits need `ngn reload`; raise the sysctls"
                        " fs.inotify.max_user_watches and max_user_instances"
                    )
                return 0
        return self._watches[path, mask]

    def _watch_entry(self, watched: str, mask: int, name: str, path: str | None) -> None:
        self._paths_by_entry.setdefault((self._add_watch(watched, mask), name), set()).add(path)

    def _handle_event(self, event: inotify.InotifyEvent) -> None:
        watch, mask, name = event
        if mask & inotify.OVERFLOW:
            self.overflowed = True
            self._record_change(None, mask)
        for path in self._paths_by_entry.get((watch, name), ()):
            self._record_change(path, mask)
        if is_ignored(name):
            return
        for folder in self._folders.get(watch, ()):
            path = f"{folder}/{name}"
            is_new_link = mask & (inotify.CREATE | inotify.MOVED_TO) and os.path.islink(path)
            if not name or mask & inotify.ISDIR or is_new_link:
                self._record_change(None, mask)
            if self._is_task_file(path):
                self._record_change(path, mask)
            elif (
                mask & (inotify.DELETE | inotify.MOVED_FROM)
                and (path, _CONTENT_EVENTS) in self._watches
            ):
                self._record_change(None, mask)  # a link to a folder

    def _record_change(self, path: str | None, mask: int) -> None:
        self._change_count += 1
        if path is None or mask & inotify.ISDIR:
            self.needs_rescan = True
        elif mask & inotify.MODIFY or (mask & inotify.CREATE and _is_unfinished(path)):
            self.writing[path] = time.monotonic() + _WRITER_TIMEOUT_S
        else:
            self.changed_paths.add(path)
            if not mask & (inotify.ATTRIB | inotify.CREATE):
                self.writing.pop(path, None)
            if mask & (inotify.CREATE | inotify.MOVED_TO) and os.path.islink(path):
                self.needs_rescan = True  # it may lead somewhere new


def _is_unfinished(path: str) -> bool:
    """Whether a new file has yet to be written, unlike a new link to a finished one."""
    try:
        return os.stat(path).st_size == 0 or is_open_for_writing(path)
    except OSError:
        return False
