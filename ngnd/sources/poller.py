"""The thread that keeps up with one source, so that a slow source holds up nothing else."""

from __future__ import annotations

import os
import select
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from ngnd.core.definitions.reconcile import Reconciler, TaskChanges
from ngnd.sources.files import why_unreadable
from ngnd.sources.loader import Loader
from ngnd.system.wakeup import Wakeup

# Editors save by moving the old file away, so a missing file gets this long to come back.
MISSING_FILE_GRACE_S = 0.5
_RETRY_AFTER_CRASH_S = 5.0
_MAX_SLEEP_S = 86_400  # poll(2) takes a 32-bit number of milliseconds

# What a poller has read, as a function that applies it to the catalog's reconciler.
SourceUpdate = Callable[[Reconciler], TaskChanges]
Publish = Callable[[SourceUpdate], None]


class SourceReload(NamedTuple):
    """Asks a poller to read its whole source again, with a new loader."""

    loader: Loader
    allow_empty: bool
    done: Callable[[], None]  # called once the updates that it led to have been published


class SourcePoller(ABC):
    """Reads one source in a thread of its own, and publishes what it finds.

    The thread calls a subclass's `poll` and `wait` in turn. It starts with the first request.
    """

    def __init__(self, loader: Loader, publish: Publish) -> None:
        self.row_count = 0  # in the source's latest answer, which may still be loading
        self.loader = loader
        self.source = loader.source
        self.publish = publish
        self.wakeup = Wakeup()
        self.published_error: str | None = None
        self._new_requests: deque[SourceReload] = deque()
        self._active_requests: list[SourceReload] = []
        self._thread = threading.Thread(target=self._run, name="source", daemon=True)

    def request_reload(self, request: SourceReload) -> None:
        self._new_requests.append(request)
        # Before the thread starts, or it could see the wake-up late and read twice.
        self.wakeup.wake()
        if self._thread.ident is None:
            self._thread.start()

    def stop(self) -> None:
        self.wakeup.wake(stop=True)

    @abstractmethod
    def poll(self, reload: bool, allow_empty: bool) -> bool:
        """Read what may have changed, or with `reload` everything, and publish it.

        Returns False if a reload request is not complete until another poll.
        """

    @abstractmethod
    def wait(self) -> None:
        """Block until another poll is due, or `wakeup.fd` is readable."""

    def close(self) -> None:  # noqa: B027
        """Release what the thread holds. The thread calls this as it ends."""

    def publish_error(self, error: str | None) -> None:
        """Say why the source cannot be read, or with None that it can again."""
        self.published_error = error
        source = self.source

        def update(reconciler: Reconciler) -> TaskChanges:
            may_be_absent = source.optional and not reconciler.has_tasks(source.name)
            if may_be_absent and not os.path.lexists(source.location):
                return reconciler.fail(source.name, None)
            return reconciler.fail(source.name, error)

        self.publish(update)

    def sleep(self, seconds: float) -> None:
        """Ends early on a request or a stop, and after a day at most."""
        poll = select.poll()
        poll.register(self.wakeup.fd, select.POLLIN)
        poll.poll(min(seconds, _MAX_SLEEP_S) * 1000)

    def _run(self) -> None:
        while True:
            self.wakeup.clear()
            if self.wakeup.is_stopped:
                break
            try:
                self._poll_for_requests()
                self.wait()
            except Exception as error:
                self.publish_error(why_unreadable(error))
                self._complete_requests()
                self.sleep(_RETRY_AFTER_CRASH_S)
                self._new_requests.appendleft(SourceReload(self.loader, False, lambda: None))
        self._active_requests += self._new_requests
        self._complete_requests()
        self.close()
        self.wakeup.close()

    def _poll_for_requests(self) -> None:
        requests = [self._new_requests.popleft() for _ in range(len(self._new_requests))]
        self._active_requests += requests
        if requests:
            self.loader = requests[-1].loader
        allow_empty = any(request.allow_empty for request in self._active_requests)
        if self.poll(bool(requests), allow_empty):
            self._complete_requests()

    def _complete_requests(self) -> None:
        while self._active_requests:
            self._active_requests.pop().done()
