"""Calling a program's own functions, none of which may stall or crash the schedule."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import logging
from collections.abc import Callable, Coroutine
from inspect import isawaitable
from typing import Any, NamedTuple

from ngnd.core.problem import RefusedError
from ngnd.runtime.calling import is_async
from ngnd.runtime.results import describe
from ngnd.system.threads import ThreadPool

CALL_TIMEOUT_S = 10.0
MAX_CONCURRENT_CALLS = 32  # of one function, so that one that hangs does not take every thread
MAX_QUEUED_CALLS = 20_000

log = logging.getLogger("ngnd")


class BackgroundTasks:
    """The asyncio tasks that a schedule has started on the program's loop, and their threads.

    Each task sees the context variables of the code that started the schedule, even if another
    thread asked for it.
    """

    def __init__(self) -> None:
        self.threads = ThreadPool("ngnd-hook")
        self._context = contextvars.copy_context()
        self._to_finish: set[asyncio.Task[Any]] = set()
        self._to_cancel: set[asyncio.Task[Any]] = set()

    def start(
        self, coroutine: Coroutine[Any, Any, Any], *, finish_on_stop: bool = True
    ) -> asyncio.Task[Any]:
        task = asyncio.create_task(coroutine, context=self._context.copy())
        group = self._to_finish if finish_on_stop else self._to_cancel
        group.add(task)
        task.add_done_callback(group.discard)
        return task

    async def finish(self) -> None:
        """Wait for those with `finish_on_stop`, for up to `CALL_TIMEOUT_S` in all."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CALL_TIMEOUT_S):
                while self._to_finish:  # one may start another
                    await asyncio.wait(self._to_finish)

    def close(self) -> None:
        for task in self._to_finish | self._to_cancel:
            task.cancel()
        self.threads.close()


class CallResult(NamedTuple):
    """What a program's function returned, or else what it raised."""

    value: Any = None
    error: BaseException | None = None


class GuardedCallback:
    """One function of the program's, called with a timeout and a limit on concurrent calls.

    An async function runs on the loop, and any other in a thread.
    """

    def __init__(self, function: Callable[..., object], background: BackgroundTasks) -> None:
        self._name: str = getattr(function, "__qualname__", type(function).__qualname__)
        self._function = function
        self._background = background
        self._is_async = is_async(function)
        self._slots = asyncio.Semaphore(MAX_CONCURRENT_CALLS)
        self._queued = 0

    async def call(self, *arguments: object) -> CallResult:
        if self._queued >= MAX_QUEUED_CALLS:
            message = f"{MAX_QUEUED_CALLS:,} calls are waiting for it already"
            return CallResult(error=RefusedError(message))
        self._queued += 1
        try:
            await self._slots.acquire()
        finally:
            self._queued -= 1
        # A thread cannot be stopped, so a call that times out keeps its slot until it returns.
        task: asyncio.Task[CallResult] = self._background.start(
            self._invoke(arguments), finish_on_stop=False
        )
        task.add_done_callback(lambda _: self._slots.release())
        await asyncio.wait([task], timeout=CALL_TIMEOUT_S)
        return task.result() if task.done() else CallResult(error=call_timeout_error())

    async def call_and_log_errors(self, *arguments: object) -> None:
        result = await self.call(*arguments)
        if result.error:
            log.error("%s failed: %s", self._name, describe(result.error), exc_info=result.error)

    async def _invoke(self, arguments: tuple[object, ...]) -> CallResult:
        function = functools.partial(self._function, *arguments)
        timeout = asyncio.timeout(CALL_TIMEOUT_S)
        try:
            value = function() if self._is_async else await self._background.threads.call(function)
            if isawaitable(value):
                async with timeout:
                    value = await value
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return CallResult(error=call_timeout_error() if timeout.expired() else error)
        return CallResult(value)


def call_timeout_error() -> TimeoutError:
    return TimeoutError(f"no answer in {CALL_TIMEOUT_S:g} s")
