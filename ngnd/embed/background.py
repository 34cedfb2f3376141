"""A schedule for programs that have no asyncio loop."""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple, Protocol, Self

from ngnd.core.problem import RefusedError
from ngnd.embed.types import Duration, ScheduleStatus


class AsyncSchedule(Protocol):
    """What `BackgroundSchedule` needs of the schedule that it wraps."""

    async def start(self) -> None: ...

    async def stop(self, timeout: Duration | None = None) -> None: ...

    @property
    def sync(self) -> Callable[..., Coroutine[Any, Any, None]]: ...

    def status(self) -> ScheduleStatus: ...


class _RunningLoop(NamedTuple):
    """The background thread's loop, and the event that ends it."""

    loop: asyncio.AbstractEventLoop
    exit: asyncio.Event


class BackgroundSchedule:
    """Runs a schedule on a loop in a thread of its own.

    Its methods block, and any other thread may call them.
    """

    def __init__(self, schedule: AsyncSchedule) -> None:
        self._schedule = schedule
        self._lock = threading.Lock()  # one start or stop at a time
        self._thread: threading.Thread | None = None
        self._running: _RunningLoop | None = None
        self._stopped = threading.Event()

    def start(self) -> None:
        with self._lock:
            if self._running:
                return
            self._start_loop()
            try:
                self._run_on_loop(self._schedule.start())
            except BaseException:
                self._stop_loop()
                raise

    def stop(self, timeout: Duration | None = None) -> None:
        self._refuse_on_own_thread()
        with self._lock:
            try:
                if self._running:
                    self._run_on_loop(self._schedule.stop(timeout))
            finally:
                self._stop_loop()

    def sync(self, *, allow_empty: bool = False) -> None:
        self._refuse_on_own_thread()
        self._run_on_loop(self._schedule.sync(allow_empty=allow_empty))

    def status(self) -> ScheduleStatus:
        return self._schedule.status()

    def run(self) -> None:
        """Start, and block until another thread calls `stop`, or until Ctrl-C."""
        with self:
            self._stopped.wait()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _start_loop(self) -> None:
        started = concurrent.futures.Future[_RunningLoop]()

        async def run_until_exit() -> None:
            running = _RunningLoop(asyncio.get_running_loop(), asyncio.Event())
            started.set_result(running)
            await running.exit.wait()

        self._thread = threading.Thread(
            target=lambda: asyncio.run(run_until_exit()), name="ngnd", daemon=True
        )
        self._thread.start()
        self._running = started.result()
        self._stopped.clear()

    def _stop_loop(self) -> None:
        if self._running:
            self._running.loop.call_soon_threadsafe(self._running.exit.set)
        self._running = None
        self._stopped.set()

    def _run_on_loop(self, coroutine: Coroutine[Any, Any, None]) -> None:
        running = self._running
        if running is None:
            asyncio.run(coroutine)  # the schedule itself raises the error for not running
            return
        future = asyncio.run_coroutine_threadsafe(coroutine, running.loop)
        try:
            future.result()
        finally:
            future.cancel()  # in case the wait was interrupted, as by Ctrl-C

    def _refuse_on_own_thread(self) -> None:
        if threading.current_thread() is self._thread:
            raise RefusedError("this would block the schedule's own loop; use asyncio.to_thread")
