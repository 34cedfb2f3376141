"""A schedule for programs that have no asyncio loop."""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
from collections.abc import Coroutine
from typing import TYPE_CHECKING, Any, Self

from ngnd.core.problem import RefusedError
from ngnd.embed.types import Duration, ScheduleStatus

if TYPE_CHECKING:
    from ngnd.embed.schedule import ScheduleRunner


class BackgroundSchedule:
    """Runs a schedule on a loop in a thread of its own. Its methods block, and any thread may
    call them."""

    def __init__(self, schedule: ScheduleRunner) -> None:
        self._schedule = schedule
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._home: tuple[asyncio.AbstractEventLoop, asyncio.Event] | None = None
        self._stopped = threading.Event()

    def start(self) -> None:
        with self._lock:
            if self._home:
                return
            home: concurrent.futures.Future[Any] = concurrent.futures.Future()
            self._thread = threading.Thread(
                target=self._host, args=[home], name="ngnd", daemon=True
            )
            self._thread.start()
            self._home = home.result()
            self._stopped.clear()
            try:
                self._wait(self._schedule.start())
            except BaseException:
                self._leave()
                raise

    def _host(self, home: concurrent.futures.Future[Any]) -> None:
        async def stay() -> None:
            leave = asyncio.Event()
            home.set_result((asyncio.get_running_loop(), leave))
            await leave.wait()

        asyncio.run(stay())

    def _wait(self, work: Coroutine[Any, Any, None]) -> None:
        if not (home := self._home):
            return asyncio.run(work)  # it is not running, and says so itself
        future = asyncio.run_coroutine_threadsafe(work, home[0])
        try:
            return future.result()
        finally:
            future.cancel()

    def _leave(self) -> None:
        if self._home:
            loop, leave = self._home
            loop.call_soon_threadsafe(leave.set)
        self._home = None
        self._stopped.set()

    def stop(self, timeout: Duration | None = None) -> None:
        self._not_from_within()
        with self._lock:
            try:
                if self._home:
                    self._wait(self._schedule.stop(timeout))
            finally:
                self._leave()

    def _not_from_within(self) -> None:
        if threading.current_thread() is self._thread:
            raise RefusedError("this would block the schedule's own loop; use asyncio.to_thread")

    def sync(self, *, allow_empty: bool = False) -> None:
        self._not_from_within()
        self._wait(self._schedule.sync(allow_empty=allow_empty))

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
