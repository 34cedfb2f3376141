"""Blocking calls made from an asyncio loop, in threads that never hold up the program's exit."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
Done = Callable[[Any, BaseException | None], None]

LINGER = 70  # seconds that an idle thread stays, which is enough for work that comes each minute


class ThreadPool:
    """A pool that grows only while calls wait, so no hung call delays another.

    If it is `alone`, all calls are made in turn by one thread.
    """

    def __init__(self, name: str, *, alone: bool = False) -> None:
        self._name = name
        self._alone, self._manned = alone, False
        self._loop = asyncio.get_running_loop()
        self._calls: SimpleQueue[tuple[Callable[[], object], Done] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._idle = 0
        self._closed = False
        self._answers: deque[tuple[Done, object, BaseException | None]] = deque()
        self._knocked = False

    def submit(self, function: Callable[[], object], done: Done) -> None:
        """`done(result, error)` follows on the loop."""
        self._calls.put((function, done))
        if not self._idle:
            self.warm()

    async def call(self, function: Callable[[], T]) -> T:
        answer: asyncio.Future[tuple[T, BaseException | None]] = self._loop.create_future()
        self.submit(function, lambda *pair: None if answer.done() else answer.set_result(pair))
        result, error = await answer
        if error is not None:
            raise error
        return result

    def warm(self) -> None:
        """See that a thread is free."""
        with self._lock:
            if self._idle or self._manned:
                return
            self._idle, self._manned = 1, self._alone
        try:
            threading.Thread(target=self._work, name=self._name, daemon=True).start()
        except RuntimeError:  # the system has no more: calls wait for those that there are
            with self._lock:
                self._idle, self._manned = self._idle - 1, False

    def close(self) -> None:
        """Let the threads go, each when its call returns."""
        self._closed = True
        self._calls.put(None)

    def _work(self) -> None:
        while call := self._take():
            self._make(*call)
            del call  # an idle thread must not keep a caller's objects alive
            with self._lock:
                self._idle += 1

    def _take(self) -> tuple[Callable[[], object], Done] | None:
        try:
            call = self._calls.get(timeout=None if self._alone else LINGER)
            if call is None:
                self._calls.put(None)  # for the next thread
        except Empty:
            call = None
        with self._lock:
            self._idle -= 1
        if not (self._idle or self._calls.empty() or self._closed):
            self.warm()
        return call

    def _make(self, function: Callable[[], object], done: Done) -> None:
        try:
            self._answers.append((done, function(), None))
        except BaseException as error:
            self._answers.append((done, None, error))
        if not self._knocked:  # one wake-up serves a crowd
            self._knocked = True
            post(self._loop, self._deliver)

    def _deliver(self) -> None:
        self._knocked = False
        try:
            for _ in range(len(self._answers)):
                done, result, error = self._answers.popleft()
                done(result, error)
        except BaseException:
            self._loop.call_soon(self._deliver)
            raise


def post(loop: asyncio.AbstractEventLoop, function: Callable[..., object], *values: object) -> None:
    """Call a function on a loop, from any thread. Once the loop has closed, nobody is waiting."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(function, *values)
