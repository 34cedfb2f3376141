"""Knowing which paths have been saved, and which are in the middle of it."""

from __future__ import annotations

import errno
import os
import select
import stat
import time
from collections.abc import Callable

from ngnd.sources.files import is_open_for_writing
from ngnd.sources.folder import is_passed_over
from ngnd.system import inotify as i
from ngnd.system.paths import walk_path

# A writer that neither writes nor closes for this long is taken to be done.
ABANDONED = 30.0

_ITSELF = i.MOVE_SELF | i.DELETE_SELF | i.ATTRIB
_NAMES = _ITSELF | i.CREATE | i.DELETE | i.MOVED_FROM | i.MOVED_TO
_CONTENTS = _NAMES | i.MODIFY | i.CLOSE_WRITE
# A task's busy database may lie in the folder: past this many idle wake-ups a second, doze.
_NOISY, _DOZE = 20, 0.01


class Watcher:
    """What it learns gathers in `saved`, `writing` and `rescan`, which its user clears."""

    def __init__(self, bell: int, wants: Callable[[str], bool] = lambda path: False) -> None:
        self.saved: set[str] = set()  # or removed
        self.writing: dict[str, float] = {}  # path -> when to give up on its writer
        self.rescan = False  # folders or links have changed
        self.overflowed = False  # so anything may have
        self.newly_watched: set[str] = set()  # folders, since `begin`
        self.health_error: str | None = None
        self._bell, self._wants = bell, wants
        self._inotify: i.Inotify | None = None
        self._watches: dict[tuple[str, int], int] = {}
        self._earlier: set[int] = set()
        self._listened: set[int] = set()
        self._folders: dict[int, list[str]] = {}
        self._names: dict[tuple[int, str], set[str | None]] = {}  # None asks for a rescan
        self._news = 0

    def begin(self) -> None:
        """Start saying afresh what to watch. What is not named again is dropped at `end`."""
        self._earlier |= set(self._watches.values())
        self._listened, self.newly_watched = set(self._folders), set()
        self._watches, self._folders, self._names = {}, {}, {}
        self.rescan, self.overflowed, self.health_error = False, False, None

    def end(self) -> None:
        for watch in self._earlier - set(self._watches.values()):
            if self._inotify:
                self._inotify.unwatch(watch)
        self._earlier = set()

    def folder(self, path: str) -> None:
        watch = self._watch(path, _CONTENTS)
        self._folders.setdefault(watch, []).append(path)
        if watch not in self._listened:
            self.newly_watched.add(path)

    def way_to(self, path: str, *, is_file: bool = False) -> None:
        """Watch every folder and link that a path depends on."""
        seen = None
        # Once more if anything changed on the way before its watch was there.
        while (steps := list(walk_path(path))) and seen != (
            seen := [(step.name, step.status and step.status.st_ino) for step in steps]
        ):
            for step in steps:
                folder, name, status, last = step.folder, step.name, step.status, step.last
                if status and stat.S_ISDIR(status.st_mode):
                    self._want(os.path.join(folder, name), _ITSELF, "", None)
                    if not last:
                        continue
                is_end = last and is_file
                self._want(folder, _CONTENTS if is_end else _NAMES, name, path if is_end else None)

    def writes_to(self, path: str) -> None:
        """Watch one file for any write, without hearing of its busy neighbours."""
        self._want(os.path.dirname(path), _NAMES & ~i.ATTRIB, os.path.basename(path), None)
        self._want(path, i.MODIFY, "", None)

    def suspect(
        self, path: str, status: os.stat_result | None = None, fd: int | None = None
    ) -> None:
        """A file may be half-written with no event to say so: if nobody was watching, or if it
        is empty, since a truncation shows before its event is sent."""
        try:
            status = status or os.stat(path)
        except OSError:
            return
        left = status.st_mtime + ABANDONED - time.time() if status.st_size else ABANDONED
        if left > 0 and is_open_for_writing(path if fd is None else fd):
            self.writing[path] = time.monotonic() + min(left, ABANDONED)

    def wait(self, until: float | None) -> None:
        """Until there is news, the bell rings, or the monotonic time comes."""
        poll = select.poll()
        poll.register(self._bell, select.POLLIN)
        if self._inotify:
            poll.register(self._inotify.fd, select.POLLIN)
        news, noise, second = self._news, 0, 0
        while self._news == news:
            times = [*self.writing.values(), *([] if until is None else [until])]
            ready = poll.poll(max(0, min(times) - time.monotonic()) * 1000 if times else None)
            self.gather()
            if not ready or any(fd == self._bell for fd, _ in ready):
                return
            noise, second = noise + 1 if second == (now := int(time.monotonic())) else 0, now
            if self._news == news and noise > _NOISY:
                time.sleep(_DOZE)

    def gather(self) -> None:
        for _ in range(100):  # bounded, since a flood may never end
            events = self._inotify.events() if self._inotify else []
            for event in events:
                self._hear(event)
            if len(events) < 256:
                break
        now = time.monotonic()
        for path in [path for path, until in self.writing.items() if until <= now]:
            self._note(path, i.CLOSE_WRITE)

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()

    def _watch(self, path: str, mask: int) -> int:
        if (path, mask) not in self._watches:
            try:
                self._inotify = self._inotify or i.Inotify()
                self._watches[path, mask] = self._inotify.watch(path, mask)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                    self.health_error = (
                        "cannot be watched, so edits need `ngn reload`; raise the sysctls"
                        " fs.inotify.max_user_watches and max_user_instances"
                    )
                return 0
        return self._watches[path, mask]

    def _want(self, watched: str, mask: int, name: str, path: str | None) -> None:
        self._names.setdefault((self._watch(watched, mask), name), set()).add(path)

    def _hear(self, event: i.Event) -> None:
        watch, mask, name = event
        if mask & i.OVERFLOW:
            self.overflowed = True
            self._note(None, mask)
        for path in self._names.get((watch, name), ()):
            self._note(path, mask)
        if is_passed_over(name):
            return
        for folder in self._folders.get(watch, ()):
            path = f"{folder}/{name}"
            is_new_link = mask & (i.CREATE | i.MOVED_TO) and os.path.islink(path)
            if not name or mask & i.ISDIR or is_new_link:
                self._note(None, mask)
            if self._wants(path):
                self._note(path, mask)
            elif mask & (i.DELETE | i.MOVED_FROM) and (path, _CONTENTS) in self._watches:
                self._note(None, mask)  # a link to a folder

    def _note(self, path: str | None, mask: int) -> None:
        self._news += 1
        if path is None or mask & i.ISDIR:
            self.rescan = True
        elif mask & i.MODIFY or (mask & i.CREATE and _is_unfinished(path)):
            self.writing[path] = time.monotonic() + ABANDONED
        else:
            self.saved.add(path)
            if not mask & (i.ATTRIB | i.CREATE):
                self.writing.pop(path, None)
            if mask & (i.CREATE | i.MOVED_TO) and os.path.islink(path):
                self.rescan = True  # it may lead somewhere new


def _is_unfinished(path: str) -> bool:
    """A new file that is yet to be written, as opposed to a new link to a finished one."""
    try:
        return os.stat(path).st_size == 0 or is_open_for_writing(path)
    except OSError:
        return False
