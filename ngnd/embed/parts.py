"""Making and calling a program's own parts, none of which may stall or crash the schedule."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import logging
from collections.abc import Callable, Coroutine
from typing import Any

from ngnd.core.problem import RefusedError
from ngnd.runtime.registry import wants_context
from ngnd.runtime.results import describe
from ngnd.system.threads import ThreadPool

PATIENCE = 10.0  # seconds for one call
MAX_CALLS = 32  # of one part at a time, so that one that hangs does not take every thread
MAX_BACKLOG = 20_000

log = logging.getLogger("ngnd")


def check(part: object, what: str, *methods: str) -> None:
    """A part is a class or an object with these methods; if there is one, a function will do."""
    if all(callable(getattr(part, method, None)) for method in methods):
        return
    if len(methods) > 1 or isinstance(part, type) or not callable(part):
        needs = " and ".join(f"{method}()" for method in methods)
        function = ", or a function" * (len(methods) == 1)
        raise TypeError(f"{what} is a class or an object with {needs}{function}")


def make(part: Any, context: object) -> Any:
    """Construct a part that is a class, with the context if it asks for an argument."""
    if not isinstance(part, type):
        return part
    return part(context) if wants_context(part) else part()


def method(part: Any, name: str) -> Callable[..., Any]:
    found: Callable[..., Any] = getattr(part, name, part)
    return found


def is_async(function: Callable[..., object]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


class BackgroundTasks:
    """The tasks that a schedule has started on the program's loop, and their threads."""

    def __init__(self) -> None:
        self.workers = ThreadPool("ngnd-hook")
        self._awaited: set[asyncio.Task[Any]] = set()
        self._others: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, Any], *, awaited: bool = True) -> asyncio.Task[Any]:
        task, group = asyncio.create_task(work), self._awaited if awaited else self._others
        group.add(task)
        task.add_done_callback(group.discard)
        return task

    async def finish(self) -> None:
        """Wait a while for those that are `awaited`."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE):
                while self._awaited:  # one may start another
                    await asyncio.wait(self._awaited)

    def close(self) -> None:
        for task in self._awaited | self._others:
            task.cancel()
        self.workers.close()


class Caller:
    """Calls one function of the program's, sync or async."""

    def __init__(self, function: Callable[..., object], background_tasks: BackgroundTasks) -> None:
        self.name: str = getattr(function, "__qualname__", type(function).__qualname__)
        self._function, self._background_tasks = function, background_tasks
        self._on_loop = is_async(function)
        self._room = asyncio.Semaphore(MAX_CALLS)
        self._waiting = 0

    async def ask(self, *arguments: object) -> tuple[Any, BaseException | None]:
        """Its result, or else what it raised."""
        if self._waiting >= MAX_BACKLOG:
            return None, RefusedError(f"{MAX_BACKLOG:,} calls are waiting for it already")
        self._waiting += 1
        try:
            await self._room.acquire()
        finally:
            self._waiting -= 1
        call = self._background_tasks.start(self._call(arguments), awaited=False)
        call.add_done_callback(lambda _: self._room.release())
        await asyncio.wait([call], timeout=PATIENCE)
        return call.result() if call.done() else (None, too_slow())

    async def tell(self, *arguments: object) -> None:
        if error := (await self.ask(*arguments))[1]:
            log.error("%s failed: %s", self.name, describe(error), exc_info=error)

    async def _call(self, arguments: tuple[object, ...]) -> tuple[Any, BaseException | None]:
        call = functools.partial(self._function, *arguments)
        limit = asyncio.timeout(PATIENCE)
        try:
            # A thread cannot be stopped, so it keeps its room until it returns.
            result = call() if self._on_loop else await self._background_tasks.workers.call(call)
            if inspect.isawaitable(result):
                async with limit:
                    result = await result
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return None, too_slow() if limit.expired() else error
        return result, None


def too_slow() -> TimeoutError:
    return TimeoutError(f"no answer in {PATIENCE:g} s")
