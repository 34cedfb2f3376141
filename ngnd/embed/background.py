"""A schedule for programs that have no asyncio loop."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Callable, Coroutine, Mapping
from datetime import date, datetime
from typing import Any, NamedTuple, Self, TypeVar

from ngnd.core.problem import RefusedError
from ngnd.core.run import Status
from ngnd.embed.fields import TaskFields
from ngnd.embed.instance import ScheduleInstance, duration_ms
from ngnd.embed.types import Duration, ScheduleStatus, TaskDefinition, TaskRun

T = TypeVar("T")

_STATUS_WAIT_S = 1.0  # for the loop to apply what was just added or removed


class _RunningLoop(NamedTuple):
    """The background thread's loop, and the event that ends it."""

    loop: asyncio.AbstractEventLoop
    exit: asyncio.Event


class BackgroundSchedule:
    """Runs a schedule on a loop in a thread of its own.

    Its methods block, and any other thread may call them.
    """

    def __init__(self, schedule: ScheduleInstance) -> None:
        self._schedule = schedule
        self._pid = os.getpid()
        self._has_new_writes = False
        self._lock = threading.Lock()  # one start or stop at a time
        self._thread: threading.Thread | None = None
        self._running: _RunningLoop | None = None
        self._stopped = threading.Event()

    def start(self) -> None:
        self._forget_parents_loop()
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
        self._forget_parents_loop()
        self._refuse_on_own_thread()
        if timeout is not None:
            duration_ms("stop", timeout, 0)  # a bad one must not end the loop
        with self._lock:
            try:
                if self._running:
                    self._run_on_loop(self._schedule.stop(timeout))
            finally:
                self._stop_loop()

    def sync(self, *, allow_empty: bool = False) -> None:
        self._call(lambda: self._schedule._sync_now(allow_empty=allow_empty))

    def add(self, definition: TaskFields | TaskDefinition) -> None:
        """Write a task to the source, in place of any with its key. It need not be running."""
        self._schedule._require_writer().add(definition)
        self._has_new_writes = True

    def remove(self, key: str) -> bool:
        """Delete a task from the source. Returns whether it was there."""
        existed = self._schedule._require_writer().remove(key)
        self._has_new_writes = True
        return existed

    def trigger(
        self,
        key: str,
        *,
        params: Mapping[str, str] | None = None,
        for_time: date | str | None = None,
    ) -> int:
        return self._call(lambda: self._schedule.trigger(key, params=params, for_time=for_time))

    def pause(
        self,
        key: str,
        duration: Duration | None = None,
        *,
        until: datetime | None = None,
        reason: str = "",
    ) -> list[str]:
        return self._call(lambda: self._schedule.pause(key, duration, until=until, reason=reason))

    def resume(self, key: str) -> list[str]:
        return self._call(lambda: self._schedule.resume(key))

    def ack(self, key: str, *, reason: str = "") -> dict[str, list[str]]:
        return self._call(lambda: self._schedule.ack(key, reason=reason))

    def kill(self, key: str | int) -> list[int]:
        return self._call(lambda: self._schedule.kill(key))

    def runs(
        self, key: str | None = None, *, status: Status | None = None, limit: int = 20
    ) -> list[TaskRun]:
        return self._call(lambda: self._schedule.runs(key, status=status, limit=limit))

    def status(self, *, with_tasks: bool = True) -> ScheduleStatus:
        self._forget_parents_loop()
        running = self._running
        if self._has_new_writes and running and threading.current_thread() is not self._thread:
            self._has_new_writes = False
            applied = self._schedule._wait_for_changes()
            with contextlib.suppress(TimeoutError, concurrent.futures.CancelledError):
                asyncio.run_coroutine_threadsafe(applied, running.loop).result(_STATUS_WAIT_S)
        return self._schedule.status(with_tasks=with_tasks)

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

    def _forget_parents_loop(self) -> None:
        """A forked child has the loop's objects, but not its thread."""
        if self._pid != os.getpid():
            self._pid, self._lock = os.getpid(), threading.Lock()
            self._thread = self._running = None

    def _call(self, method: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Call a method that needs the schedule to be running."""
        self._schedule._require_running()
        self._refuse_on_own_thread()
        return self._run_on_loop(method())

    def _run_on_loop(self, coroutine: Coroutine[Any, Any, T]) -> T:
        if (running := self._running) is None:
            coroutine.close()
            raise RefusedError("the schedule is not running; call start() first")
        future = asyncio.run_coroutine_threadsafe(coroutine, running.loop)
        try:
            return future.result()
        finally:
            future.cancel()  # in case the wait was interrupted, as by Ctrl-C

    def _refuse_on_own_thread(self) -> None:
        if threading.current_thread() is self._thread:
            raise RefusedError("this would block the schedule's own loop; use asyncio.to_thread")
