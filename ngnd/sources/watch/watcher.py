"""The thread that finds one task's files. It has only the rights of that task's user."""

from __future__ import annotations

import logging
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from ngnd.core.watch import FilePattern, FileWatch, FinishedFile, WatchedFile
from ngnd.sources.files import why_unreadable
from ngnd.sources.watch.backlog import MAX_WAITING_FILES, FileBacklog
from ngnd.sources.watch.tree import WatchedTree
from ngnd.system.private_accounts import make_if_private
from ngnd.system.thread_rights import limit_this_thread
from ngnd.system.wakeup import Wakeup

log = logging.getLogger("ngnd")

CHECK_INTERVAL_S = 10.0
_MIN_SCAN_GAP_S = 1.0  # so that a flood of events cannot keep it listing the folder


class WatcherConfig(NamedTuple):
    """The parts of a task that a watcher is made for. If any changes, it is replaced."""

    watch: FileWatch
    user: str | None
    group: str | None
    max_running: int


class WatcherEvents(Protocol):
    """What a watcher reports. These are called in its thread."""

    def file_ready(self, file: WatchedFile) -> None:
        """Answer, at once or after the file's run, with `give_back` or `finish`."""

    def file_claimed(self, finished: FinishedFile, file: WatchedFile, gone: Sequence[str]) -> None:
        """Store `file` as claimed, and forget the paths that are `gone`."""

    def error_changed(self, error: str | None) -> None:
        """Why files may go unseen, or None if they no longer do."""


class FolderWatcher:
    """Offers a task's files a few at a time. The others wait in their folder."""

    def __init__(self, config: WatcherConfig, backlog: FileBacklog, events: WatcherEvents) -> None:
        self._config = config
        self._backlog = backlog
        self._events = events
        self._tree = WatchedTree(FilePattern(config.watch.glob))
        backlog.settle_s = config.watch.settle / 1000 if config.watch.settle else None
        self._calls: deque[Callable[[], None]] = deque()
        self._wakeup = Wakeup()
        self._error: str | None = None
        self._offer_at = self._check_at = self._scan_at = 0.0  # none of these happens earlier

    def start(self) -> None:
        threading.Thread(target=self._run, name="watch", daemon=True).start()

    def stop(self) -> None:
        self._wakeup.wake(stop=True)

    def give_back(self, file: WatchedFile, delay_s: float) -> None:
        """The file got no run. Nothing is offered until the delay is over."""

        def give_back() -> None:
            self._backlog.give_back(file)
            self._offer_at = time.monotonic() + delay_s

        self._calls.append(give_back)
        self._wakeup.wake()

    def finish(self, finished: FinishedFile) -> None:
        def finish() -> None:
            file = self._backlog.finish(finished, time.monotonic())
            self._events.file_claimed(finished, file, self._backlog.forget_gone_files())

        self._calls.append(finish)
        self._wakeup.wake()

    def _run(self) -> None:
        try:
            make_if_private(self._config.user)
            limit_this_thread(self._config.user, self._config.group)
            while not self._wakeup.is_stopped:
                self._work()
                self._wait()
        except Exception as error:
            log.exception("the watch on %s has stopped", self._config.watch.glob)
            self._events.error_changed(f"it has stopped: {why_unreadable(error)}")
        finally:
            self._tree.close()
            self._wakeup.close()

    def _work(self) -> None:
        backlog, tree = self._backlog, self._tree
        self._wakeup.clear()
        # What a run did to its file is read before its end, or it would look like a new file.
        calls = [self._calls.popleft() for _ in range(len(self._calls))]
        for path, change in tree.changes():
            backlog.note(path, change, time.monotonic())
        for call in calls:
            call()
        if time.monotonic() >= self._check_at:
            self._check_at = time.monotonic() + CHECK_INTERVAL_S
            tree.check()
            tree.needs_scan |= backlog.is_full and len(backlog) <= MAX_WAITING_FILES // 2
        if tree.needs_scan and time.monotonic() >= self._scan_at:
            backlog.add_listed(tree.scan(), time.monotonic())
            self._scan_at = time.monotonic() + _MIN_SCAN_GAP_S
        now = time.monotonic()
        backlog.advance(now)
        while now >= self._offer_at and len(backlog.running) < self._config.max_running:
            if (file := backlog.take(now)) is None:
                break
            self._events.file_ready(file)
        self._report_error()

    def _report_error(self) -> None:
        error = self._tree.error
        if self._backlog.is_full:
            error = f"over {MAX_WAITING_FILES:,} files are waiting; the rest follow, out of order"
        if error != self._error:
            self._error = error
            self._events.error_changed(error)

    def _wait(self) -> None:
        now = time.monotonic()
        times = [self._check_at, self._backlog.next_due]
        times.append(self._offer_at if self._offer_at > now else None)
        times.append(self._scan_at if self._tree.needs_scan else None)
        poll = select.poll()
        for fd in (self._wakeup.fd, self._tree.fd):
            if fd is not None:
                poll.register(fd, select.POLLIN)
        poll.poll(max(0.0, min(at for at in times if at is not None) - now) * 1000)
