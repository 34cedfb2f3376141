"""From a program's own source and parser to entries for the reconciler."""

from __future__ import annotations

import asyncio
import functools
import inspect
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import fields
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

from ngnd.core import locations
from ngnd.core.definitions.definition import Definition, DefinitionError, file_error
from ngnd.core.definitions.fields import parse_defaults
from ngnd.core.definitions.reconcile import Entry, Rejected, require_list
from ngnd.core.problem import InvalidError, Problem
from ngnd.core.settings import Settings, SourceSettings
from ngnd.core.task import HandlerTarget, Task
from ngnd.embed import parts
from ngnd.embed.plan import Plan
from ngnd.embed.types import TaskDefinition
from ngnd.executor.inline import UNENFORCED
from ngnd.runtime.registry import wants_context
from ngnd.runtime.results import describe
from ngnd.sources.loader import Loader, Veto
from ngnd.system.threads import ThreadPool

T = TypeVar("T")

READ_LIMIT = 60.0  # seconds
MAX_HUNG = 3  # reads that have never returned, each of which holds a thread
MAX_ENTRIES = 100_000


def plain(value: object) -> object:
    return f"{value // timedelta(milliseconds=1)}ms" if isinstance(value, timedelta) else value


class _Thrown(NamedTuple):
    error: BaseException


class Reader:
    """A sync source is built and read in one thread, as an SQLite connection needs."""

    def __init__(self, plan: Plan, veto: Veto) -> None:
        self._plan, self._veto = plan, veto
        self.name = getattr(plan.source, "__name__", type(plan.source).__name__)
        self.context = SimpleNamespace()
        self._home = ThreadPool("ngnd-source", alone=True)
        self._spare = ThreadPool("ngnd-source")
        self._busy: list[ThreadPool] = []  # once for each call that has not returned
        self._folder = os.getcwd()

    async def open(self) -> None:
        """Build the tokens, the source and the parser."""
        plan = self._plan
        self._on_loop = parts.is_async(parts.method(plan.source, "read"))

        async def build(function: Callable[[], object]) -> Any:
            return await self._call(function, on_loop=self._on_loop)

        for name, token in plan.injects.items():
            setattr(self.context, name, await build(token))
        source = await build(lambda: parts.make(plan.source, self.context))
        read = parts.method(source, "read")
        self._read = functools.partial(read, self.context) if wants_context(read) else read
        parser = await build(lambda: parts.make(plan.parser, self.context))
        self._parse = parts.method(parser, "parse")

    async def _call(self, function: Callable[[], object], *, on_loop: bool) -> Any:
        result = function() if on_loop else await self._aside(function)
        return await result if inspect.iscoroutine(result) or asyncio.isfuture(result) else result

    async def _aside(self, function: Callable[[], T]) -> T:
        if len(self._busy) >= MAX_HUNG:
            raise InvalidError(f"{MAX_HUNG} earlier reads have still not returned")
        workers = self._spare if self._home in self._busy else self._home
        self._busy.append(workers)

        def call() -> T:
            try:
                return function()
            finally:
                self._busy.remove(workers)

        return await workers.call(call)

    async def entries(self) -> list[Entry]:
        """Raises whatever the source does."""
        limit = asyncio.timeout(READ_LIMIT)
        try:
            async with limit:
                rows = require_list(await self._call(self._read, on_loop=self._on_loop))
                if len(rows) > MAX_ENTRIES:
                    raise InvalidError(f"the source has over {MAX_ENTRIES:,} entries")
                parsed = await self._aside(lambda: [*map(self._parse_one, rows)])
                for at, each in enumerate(parsed):
                    if inspect.isawaitable(each):
                        try:
                            parsed[at] = await each
                        except Exception as error:
                            parsed[at] = _Thrown(error)
                return await self._aside(lambda: self._load(parsed))
        except TimeoutError:
            if limit.expired():
                raise InvalidError(f"the source gave no answer in {READ_LIMIT:g} s") from None
            raise

    def _parse_one(self, row: object) -> Any:
        try:
            return self._parse(row)
        except Exception as error:
            return _Thrown(error)

    def _load(self, parsed: list[Any]) -> list[Entry]:
        loader = _Loader(self._plan, self.name, self._folder, self._veto)
        entries: list[Entry] = []
        for number, each in enumerate(parsed, 1):
            for entry in loader.entries(self.name, functools.partial(self._definitions, each)):
                if isinstance(entry, Rejected):  # with no key, only its place tells which it is
                    entry = entry._replace(problems=[self._at(p, number) for p in entry.problems])
                entries.append(entry)
        return entries

    def _at(self, problem: Problem, number: int) -> Problem:
        nameless = problem.file == self.name
        return problem._replace(file=f"{self.name}, entry {number}") if nameless else problem

    def _definitions(self, parsed: object) -> list[Definition]:
        if isinstance(parsed, _Thrown):
            if isinstance(parsed.error, DefinitionError):
                raise parsed.error
            raise file_error(self.name, None, f"the parser raised {describe(parsed.error)}")
        return [*map(self._definition, parsed if isinstance(parsed, list) else [parsed])]

    def _definition(self, parsed: object) -> Definition:
        if isinstance(parsed, Definition):
            return parsed
        if isinstance(parsed, TaskDefinition):
            own = {field.name: getattr(parsed, field.name) for field in fields(parsed)}
            parsed = {**own.pop("options"), **{k: v for k, v in own.items() if v is not None}}
        if not isinstance(parsed, Mapping):
            kind = type(parsed).__name__
            raise file_error(
                self.name, None, f"the parser gave {kind}; return a dict, or [] for none"
            )
        key = parsed.get("key")
        named = isinstance(key, str) and key.isprintable() and len(key) <= 100
        given = {name: plain(value) for name, value in parsed.items()}
        return Definition(given, f"{self.name}#{key}" if named else self.name)

    def close(self) -> None:
        self._home.close()
        self._spare.close()


class _Loader(Loader):
    """As for a project in the program's working directory, less what only the daemon has."""

    def __init__(self, plan: Plan, name: str, folder: str, veto: Veto) -> None:
        settings = Settings(
            locations=locations.project(folder),
            db_path="",
            handlers="the registry",
            defaults=parse_defaults(plan.defaults, "Schedule"),
        )
        source = SourceSettings(name=name, type="file", location="")
        super().__init__(settings, source, lambda task: _refusal(task, plan) or veto(task))

    def build(self, definition: Definition, *, again: bool = False) -> Task:
        for field in ("notify", "ping"):
            if definition.fields.get(field) not in (None, "none"):
                key = str(definition.fields.get("key") or definition.key or "") or None
                message = "is for the daemon; in a program, use a hook"
                problem = Problem(definition.file, definition.line, field, message, key)
                raise DefinitionError([problem], definition.fields)
        return super().build(definition, again=again)


def _refusal(task: Task, plan: Plan) -> str | None:
    timing = task.timing
    if isinstance(task.target, HandlerTarget):
        for name in UNENFORCED.intersection(json.loads(task.shown)):
            return f"{name}: cannot be enforced on a handler inside the program; use a file target"
    field = timing.field.name
    if timing.must_remember and not plan.history:
        return f"{field}: {timing.label} must remember {timing.must_remember}; add .history(path)"
    if plan.coordinator is None or isinstance(plan.coordinator, str) or task.each_host:
        return None
    if timing.needs_fleet_state:
        return f"{field}: needs more than claim and release can tell; use a URL, or each_host"
    return None
