"""A thread that keeps up with one source, so that a slow source holds up nothing else."""

from __future__ import annotations

import contextlib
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

# Editors save by moving the old file away, so a missing one gets this long to come back.
SAVE_GAP = 0.5
_AFTER_A_FAULT = 5.0

Step = Callable[[Reconciler], TaskChanges]


class Request(NamedTuple):
    """To read everything afresh."""

    loader: Loader
    allow_empty: bool
    done: Callable[[], None]  # called after the steps that it led to have been posted


class Follower(ABC):
    def __init__(self, loader: Loader, post: Callable[[Step], None]) -> None:
        self.loader, self.source, self.post = loader, loader.source, post
        self.bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self.reported: str | None = None  # the source's failure
        self.rows = 0  # in the source's latest answer, which may still be loading
        self._requests: deque[Request] = deque()
        self._answering: list[Request] = []
        self._stopped = False
        self._lock = threading.Lock()  # so that the bell is not rung once it is closed
        self._thread = threading.Thread(target=self._run, name="source", daemon=True)

    def ask(self, request: Request) -> None:
        self._requests.append(request)
        self._ring()  # first, or a new thread could hear it late, and read twice
        if self._thread.ident is None:
            self._thread.start()

    def stop(self) -> None:
        self._ring(stop=True)

    @abstractmethod
    def look(self, afresh: bool, allow_empty: bool) -> bool:
        """Read what needs reading, and post it. False if a request must wait for another look."""

    @abstractmethod
    def wait(self) -> None:
        """Until another look is due, or the bell rings."""

    def close(self) -> None:  # noqa: B027
        """Let go of what the thread holds."""

    def report(self, failure: str | None) -> None:
        self.reported = failure
        name, optional = self.source.name, self.source.optional

        def step(reconciler: Reconciler) -> TaskChanges:
            needless = optional and not reconciler.has_tasks(name)
            absent = needless and not os.path.lexists(self.source.location)
            return reconciler.fail(name, None if absent else failure)

        self.post(step)

    def sleep(self, seconds: float) -> None:
        poll = select.poll()
        poll.register(self.bell, select.POLLIN)
        poll.poll(min(seconds, 86_400) * 1000)

    def _ring(self, stop: bool = False) -> None:
        with self._lock:
            if not self._stopped:
                self._stopped = stop
                os.eventfd_write(self.bell, 1)

    def _run(self) -> None:
        while True:
            with contextlib.suppress(BlockingIOError):
                os.eventfd_read(self.bell)
            if self._stopped:
                break
            try:
                self._serve()
                self.wait()
            except Exception as error:
                self.report(why_unreadable(error))
                self._answer()
                self.sleep(_AFTER_A_FAULT)
                self._requests.appendleft(Request(self.loader, False, lambda: None))
        self._answering += self._requests
        self._answer()
        self.close()
        with self._lock:
            os.close(self.bell)

    def _serve(self) -> None:
        fresh = [self._requests.popleft() for _ in range(len(self._requests))]
        self._answering += fresh
        if fresh:
            self.loader = fresh[-1].loader
        if self.look(bool(fresh), any(request.allow_empty for request in self._answering)):
            self._answer()

    def _answer(self) -> None:
        while self._answering:
            self._answering.pop().done()
