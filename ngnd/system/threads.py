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

_IDLE_TIMEOUT_S = 70  # so that work that comes each minute finds its thread still there


class ThreadPool:
    """A pool that grows only while calls wait, so no hung call delays another.

    If it is `serial`, one thread makes all calls, in order.
    """

    def __init__(self, name: str, *, serial: bool = False) -> None:
        self._name = name
        self._serial = serial
        self._serial_thread_started = False
        self._loop = asyncio.get_running_loop()
        self._calls: SimpleQueue[tuple[Callable[[], object], Done] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._idle_threads = 0
        self._closed = False
        self._results: deque[tuple[Done, object, BaseException | None]] = deque()
        self._delivery_scheduled = False

    def submit(self, function: Callable[[], object], done: Done) -> None:
        """`done(result, error)` follows on the loop."""
        self._calls.put((function, done))
        if not self._idle_threads:
            self._ensure_idle_thread()

    async def call(self, function: Callable[[], T]) -> T:
        future: asyncio.Future[tuple[T, BaseException | None]] = self._loop.create_future()

        def done(result: T, error: BaseException | None) -> None:
            if not future.done():  # the caller may have been cancelled
                future.set_result((result, error))

        self.submit(function, done)
        result, error = await future
        if error is not None:
            raise error
        return result

    def _ensure_idle_thread(self) -> None:
        with self._lock:
            if self._idle_threads or self._serial_thread_started:
                return
            self._idle_threads = 1
            self._serial_thread_started = self._serial
        try:
            threading.Thread(target=self._work, name=self._name, daemon=True).start()
        except RuntimeError:  # no more threads can be made, so calls wait for the existing ones
            with self._lock:
                self._idle_threads -= 1
                self._serial_thread_started = False

    def close(self) -> None:
        """End the threads, each once its current call has returned."""
        self._closed = True
        self._calls.put(None)

    def _work(self) -> None:
        while call := self._next_call():
            self._run_call(*call)
            del call  # an idle thread must not keep a caller's objects alive
            with self._lock:
                self._idle_threads += 1

    def _next_call(self) -> tuple[Callable[[], object], Done] | None:
        try:
            call = self._calls.get(timeout=None if self._serial else _IDLE_TIMEOUT_S)
            if call is None:
                self._calls.put(None)  # for the next thread
        except Empty:
            call = None
        with self._lock:
            self._idle_threads -= 1
        if not (self._idle_threads or self._calls.empty() or self._closed):
            self._ensure_idle_thread()
        return call

    def _run_call(self, function: Callable[[], object], done: Done) -> None:
        try:
            self._results.append((done, function(), None))
        except BaseException as error:
            self._results.append((done, None, error))
        if not self._delivery_scheduled:  # one wake-up of the loop serves many results
            self._delivery_scheduled = True
            post(self._loop, self._deliver)

    def _deliver(self) -> None:
        self._delivery_scheduled = False
        try:
            for _ in range(len(self._results)):
                done, result, error = self._results.popleft()
                done(result, error)
        except BaseException:
            self._loop.call_soon(self._deliver)
            raise


def post(loop: asyncio.AbstractEventLoop, function: Callable[..., object], *values: object) -> None:
    """Call a function on a loop, from any thread. Once the loop has closed, nobody is waiting."""
    with contextlib.suppress(RuntimeError):
        loop.call_soon_threadsafe(function, *values)
