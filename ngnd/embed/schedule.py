"""`Schedule`: a chain of steps that ends in a class, and the instances of that class."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import replace
from types import MethodType
from typing import Any, ClassVar, Literal, Protocol, Self, TypeVar, get_args, overload

from ngnd.core.definitions import values
from ngnd.core.definitions.fields import parse_defaults
from ngnd.core.problem import InvalidError, RefusedError
from ngnd.core.timing import Millis
from ngnd.embed import parts
from ngnd.embed.assembly import Assembly
from ngnd.embed.background import BackgroundSchedule
from ngnd.embed.hooks import Hook, HookLike
from ngnd.embed.plan import ExecutorName, Plan
from ngnd.embed.reading import plain
from ngnd.embed.types import (
    CascadePolicy,
    Coordinator,
    Duration,
    ErrorHandler,
    NotFoundHandler,
    Parser,
    ScheduleStatus,
    Source,
)
from ngnd.runtime.registry import Registry, checked_injects

R = TypeVar("R", bound="ScheduleRunner")


def Schedule(injects: Mapping[str, Callable[[], object]] | None = None) -> type[ScheduleRunner]:
    """Begin a chain. `injects` are built once, at `start()`, for the source and the handlers."""
    return ScheduleRunner._step(injects=checked_injects(injects or {}))


def _millis(step: str, duration: Duration, least: int = 1) -> Millis:
    try:
        if isinstance(duration, bool | float):
            raise InvalidError('takes text such as "30s", a timedelta, or whole milliseconds')
        millis: Millis = values.duration(least).read(plain(duration), False)
    except InvalidError as error:
        raise InvalidError(f"{step}: {error}") from None
    return millis


class _SyncNow(Protocol):
    def __call__(self, *, allow_empty: bool = False) -> Coroutine[Any, Any, None]: ...


class _Sync:
    """On the class, `sync` is the step that sets the interval. On an instance, it reads now."""

    @overload
    def __get__(
        self, instance: None, owner: type[R]
    ) -> Callable[[Duration | Literal[False]], type[R]]: ...
    @overload
    def __get__(self, instance: R, owner: type[R]) -> _SyncNow: ...
    def __get__(self, instance: R | None, owner: type[R]) -> Callable[..., Any]:
        return owner._sync_every if instance is None else MethodType(owner._sync_now, instance)


class ScheduleRunner:
    """Each step returns a new class, so a chain can be shared and branched."""

    _plan: ClassVar[Plan] = Plan()

    def __init__(self) -> None:
        self._assembly: Assembly | None = None
        self._turn: asyncio.Task[None] | None = None  # the latest start or stop

    # The steps

    @classmethod
    def _step(cls, **changes: Any) -> type[Self]:
        return type(cls.__name__, (cls,), {"_plan": replace(cls._plan, **changes)})

    @classmethod
    def _default(cls, field: str, value: object) -> type[Self]:
        defaults = {**cls._plan.defaults, field: plain(value)}
        parse_defaults(defaults, "Schedule")
        return cls._step(defaults=defaults)

    @classmethod
    def source(cls, source: Source | type[Any] | Callable[..., object]) -> type[Self]:
        parts.check(source, "a source", "read")
        return cls._step(source=source)

    @classmethod
    def task(cls, parser: Parser | type[Parser] | Callable[[Any], object]) -> type[Self]:
        if parser is dict:  # a class, but meant as a function
            return cls._step(parser=lambda entry: dict(entry))
        parts.check(parser, "a parser", "parse")
        return cls._step(parser=parser)

    @classmethod
    def registry(cls, registry: Registry) -> type[Self]:
        return cls._step(registry=Registry.empty().add(registry))

    @classmethod
    def hook(cls, hook: HookLike) -> type[Self]:
        return cls._step(hook=Hook.combine(hook))

    @classmethod
    def coordinator(cls, coordinator: str | Coordinator | type[Coordinator]) -> type[Self]:
        """A URL as in ngn-fleet(7), or your own."""
        if not isinstance(coordinator, str):
            parts.check(coordinator, "a coordinator", "claim", "release")
        return cls._step(coordinator=coordinator)

    @classmethod
    def on_error(cls, handler: ErrorHandler) -> type[Self]:
        return cls._step(on_error=_function("on_error", handler))

    @classmethod
    def not_found(cls, handler: NotFoundHandler) -> type[Self]:
        return cls._step(not_found=_function("not_found", handler))

    @classmethod
    def retry(cls, retry: int | Mapping[str, Any]) -> type[Self]:
        return cls._default("retry", retry)

    @classmethod
    def timeout(cls, timeout: Duration | None) -> type[Self]:
        off = timeout is None or timeout == "none"
        return cls._default("timeout", "none" if off else _millis("timeout", timeout or 0))

    @classmethod
    def cascade(cls, policy: CascadePolicy) -> type[Self]:
        return cls._default("cascade", policy)

    @classmethod
    def tick(cls, tick: Duration) -> type[Self]:
        """Start fires only at multiples of this. Without it, each starts at its own time."""
        return cls._step(tick=_millis("tick", tick))

    @classmethod
    def executor(cls, executor: ExecutorName) -> type[Self]:
        if executor not in get_args(ExecutorName):
            raise InvalidError("executor: must be auto, scope or process")
        return cls._step(executor=executor)

    @classmethod
    def history(cls, path: str | os.PathLike[str]) -> type[Self]:
        return cls._step(history=os.path.abspath(path))

    @classmethod
    def _sync_every(cls, interval: Duration | Literal[False]) -> type[Self]:
        return cls._step(sync=None if interval is False else _millis("sync", interval))

    sync = _Sync()

    @classmethod
    def background(cls) -> BackgroundSchedule:
        """An instance for a program without asyncio."""
        return BackgroundSchedule(cls())

    # An instance

    async def start(self) -> None:
        """Build the parts, read the source once, and fire. A second call changes nothing."""
        for part, step in ((self._plan.source, "source"), (self._plan.parser, "task")):
            if part is None:
                raise RefusedError(f"the schedule lacks a step; add .{step}(...)")
        await self._in_turn(self._start)

    async def _start(self) -> None:
        if not (self._assembly and self._assembly.going):
            self._assembly = await Assembly.begin(self._plan)

    async def stop(self, timeout: Duration | None = None) -> None:
        """Fire no more, and wait for the runs in flight. Any that outlast `timeout` are killed."""
        patience = None if timeout is None else _millis("stop", timeout, 0) / 1000

        async def stop() -> None:
            if self._assembly and self._assembly.going:
                await self._assembly.end(patience)

        await self._in_turn(stop)

    async def _in_turn(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        async def after(earlier: asyncio.Task[None] | None) -> None:
            if earlier and not earlier.done():
                await asyncio.wait([earlier])
            await work()

        self._turn = asyncio.create_task(after(self._turn))
        await self._turn

    async def _sync_now(self, *, allow_empty: bool = False) -> None:
        """Read the source and apply it. With `allow_empty`, an empty answer removes every task."""
        if not (self._assembly and self._assembly.going):
            raise RefusedError("the schedule is not running; call start() first")
        await self._assembly.sync(allow_empty=allow_empty)

    def status(self) -> ScheduleStatus:
        """Any thread may call this."""
        return self._assembly.status() if self._assembly else ScheduleStatus(running=False)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()


def _function(step: str, function: object) -> object:
    if not callable(function):
        raise TypeError(f"{step} takes a function")
    return function
