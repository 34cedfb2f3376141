"""Building and reading an embedding program's own source and parser."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

from ngnd.core import locations
from ngnd.core.definitions.fields import parse_defaults
from ngnd.core.definitions.reconcile import Entry, require_list
from ngnd.core.problem import InvalidError
from ngnd.core.settings import Settings, SourceSettings
from ngnd.embed.callbacks import CALL_TIMEOUT_S, CallResult, log
from ngnd.embed.components import instantiate, method_of
from ngnd.embed.config import ScheduleOptions
from ngnd.embed.loader import ProgramLoader, RowLoader
from ngnd.runtime import tokens
from ngnd.runtime.calling import is_async
from ngnd.runtime.registry import wants_context
from ngnd.runtime.results import describe
from ngnd.sources.loader import HostCheck
from ngnd.system.threads import ThreadPool

T = TypeVar("T")

READ_TIMEOUT_S = 60.0
MAX_HUNG_READS = 3  # each holds a thread
MAX_ENTRIES = 100_000


class ProgramSource:
    """A program's source and parser, and the context of tokens that they share.

    A sync source is built and read in one thread, as an SQLite connection needs. Other threads
    are used only while that one hangs.
    """

    def __init__(self, options: ScheduleOptions, why_cannot_run: HostCheck) -> None:
        self.context = SimpleNamespace()
        self.settings = settings_for(options)
        self._options = options
        self._why_cannot_run = why_cannot_run
        self._is_async = is_async(method_of(options.source, "read"))
        self._own_thread = ThreadPool("ngnd-source", serial=True)
        self._spare_threads = ThreadPool("ngnd-source")
        self._busy_pools: list[ThreadPool] = []  # one item for each call that has not returned
        self._loop = asyncio.get_running_loop()
        self._entered_tokens = contextlib.AsyncExitStack()

    async def open(self) -> None:
        """Build the tokens, the source and the parser."""
        options, context = self._options, self.context
        for name, token in options.injects.items():
            setattr(context, name, await self._enter_token(await self._call(token)))
        source = await self._call(lambda: instantiate(options.source, context))
        read = method_of(source, "read")
        self._read_rows = functools.partial(read, context) if wants_context(read) else read
        parser = await self._call(lambda: instantiate(options.parser, context))
        self._parse = method_of(parser, "parse")
        self._parser = parser

    async def _enter_token(self, token: object) -> object:
        """A sync token is entered and closed where it was built, and an async one on the loop."""
        if (manager := tokens.as_manager(token)) is None:
            return token
        stack, async_stack = contextlib.ExitStack(), contextlib.AsyncExitStack()
        self._entered_tokens.push_async_callback(self._close_token, stack, async_stack)
        if self._is_async or not hasattr(manager, "__enter__") or hasattr(manager, "__aenter__"):
            return await tokens.enter_async(async_stack, manager)
        return await self._in_thread(lambda: tokens.enter(stack, manager, self._loop))

    async def _close_token(
        self, stack: contextlib.ExitStack, async_stack: contextlib.AsyncExitStack
    ) -> None:
        try:
            async with asyncio.timeout(CALL_TIMEOUT_S):
                await async_stack.aclose()
                await self._in_thread(stack.close)
        except Exception as error:
            log.error("a token could not be closed: %s", describe(error), exc_info=error)

    def new_row_loader(self) -> RowLoader:
        return RowLoader(self.settings, self._options, self._why_cannot_run, self._parser)

    def read_table(self) -> list[dict[str, Any]]:
        """For a source that `has_table`: read it in the calling thread, however many its rows."""
        rows: list[dict[str, Any]] = self._call_wrapped(self._options.source.read_unlimited)
        return rows

    def _call_wrapped(self, read: Callable[[], object]) -> Any:
        with contextlib.ExitStack() as stack:
            for factory in self._options.around:
                tokens.enter(stack, factory(), self._loop)
            return read()

    async def _call_read(self) -> Any:
        if not self._is_async:
            return await self._call(lambda: self._call_wrapped(self._read_rows))
        async with contextlib.AsyncExitStack() as stack:
            for factory in self._options.around:
                await tokens.enter_async(stack, factory())
            return await self._call(self._read_rows)

    async def read(self) -> CallResult:
        """The list of entries, or else what went wrong with the source as a whole."""
        timeout = asyncio.timeout(READ_TIMEOUT_S)
        try:
            async with timeout:
                return CallResult(await self._read_entries())
        except (Exception, SystemExit) as error:
            if isinstance(error, TimeoutError) and timeout.expired():
                message = f"the source gave no answer in {READ_TIMEOUT_S:g} s"
                return CallResult(error=InvalidError(message))
            return CallResult(error=error)
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            return CallResult(error=error)  # the source awaited something that was cancelled

    async def close(self) -> None:
        try:
            await self._entered_tokens.aclose()
        finally:
            self._own_thread.close()
            self._spare_threads.close()

    async def _read_entries(self) -> list[Entry]:
        rows = require_list(await self._call_read())
        if len(rows) > MAX_ENTRIES:
            raise InvalidError(f"the source has over {MAX_ENTRIES:,} entries")
        parsed = await self._in_thread(lambda: [self._parse_row(row) for row in rows])
        for index, result in enumerate(parsed):
            if inspect.isawaitable(result.value):  # the parser is async
                try:
                    parsed[index] = CallResult(await result.value)
                except Exception as error:
                    parsed[index] = CallResult(error=error)
        return await self._in_thread(
            lambda: ProgramLoader(self.settings, self._options, self._why_cannot_run).load(parsed)
        )

    def _parse_row(self, row: object) -> CallResult:
        try:
            return CallResult(self._parse(row))
        except Exception as error:
            return CallResult(error=error)

    async def _call(self, function: Callable[[], object]) -> Any:
        """Call a function where the source lives: on the loop, or in the source's thread."""
        result = function() if self._is_async else await self._in_thread(function)
        return await result if inspect.iscoroutine(result) or asyncio.isfuture(result) else result

    async def _in_thread(self, function: Callable[[], T]) -> T:
        if len(self._busy_pools) >= MAX_HUNG_READS:
            raise InvalidError(f"{MAX_HUNG_READS} earlier reads have still not returned")
        pool = self._spare_threads if self._own_thread in self._busy_pools else self._own_thread
        self._busy_pools.append(pool)

        def call() -> T:
            try:
                return function()
            finally:
                self._busy_pools.remove(pool)

        return await pool.call(call)


def settings_for(options: ScheduleOptions) -> Settings:
    """Those of a project in the program's working directory, with this one source."""
    name = getattr(options.source, "__name__", type(options.source).__name__)
    # A read that is asked for may have to wait for one that is under way.
    timeout_ms = int(2 * READ_TIMEOUT_S * 1000)
    return Settings(
        locations=locations.project(os.getcwd()),
        db_path="",
        handlers="the registry",
        defaults=parse_defaults(options.defaults, "Schedule"),
        sources=(SourceSettings(name=name, type="file", location="", timeout=timeout_ms),),
    )
