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
from ngnd.embed.background import BackgroundSchedule
from ngnd.embed.components import check_component
from ngnd.embed.config import ExecutorName, ScheduleOptions
from ngnd.embed.hooks import Hook, HookLike
from ngnd.embed.running import RunningSchedule
from ngnd.embed.types import (
    CascadePolicy,
    Coordinator,
    Duration,
    ErrorHandler,
    NotFoundHandler,
    Parser,
    ScheduleStatus,
    Source,
    times_as_text,
)
from ngnd.runtime.registry import Registry, checked_injects

R = TypeVar("R", bound="ScheduleRunner")


def Schedule(injects: Mapping[str, Callable[[], object]] | None = None) -> type[ScheduleRunner]:
    """Begin a chain. `injects` are built once, at `start()`, for the source and the handlers."""
    return ScheduleRunner._with_options(injects=checked_injects(injects or {}))


def _duration_ms(step: str, duration: Duration, minimum_ms: int = 1) -> Millis:
    try:
        if isinstance(duration, bool | float):
            raise InvalidError('takes text such as "30s", a timedelta, or whole milliseconds')
        millis: Millis = values.duration(minimum_ms).read(times_as_text(duration), False)
    except InvalidError as error:
        raise InvalidError(f"{step}: {error}") from None
    return millis


class _SyncNow(Protocol):
    """The type of `sync` on an instance."""

    def __call__(self, *, allow_empty: bool = False) -> Coroutine[Any, Any, None]: ...


class _SyncDescriptor:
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
    """The class that `Schedule()` returns. Its class methods are the steps of the chain.

    Each step returns a new class, so a chain can be shared and branched. An instance runs it.
    """

    _options: ClassVar[ScheduleOptions] = ScheduleOptions()

    def __init__(self) -> None:
        self._current: RunningSchedule | None = None
        self._last_start_or_stop: asyncio.Task[None] | None = None

    # The steps

    @classmethod
    def _with_options(cls, **changes: Any) -> type[Self]:
        return type(cls.__name__, (cls,), {"_options": replace(cls._options, **changes)})

    @classmethod
    def _with_default(cls, field: str, value: object) -> type[Self]:
        """The step that gives a field a default, for the tasks that do not set it."""
        defaults = {**cls._options.defaults, field: times_as_text(value)}
        parse_defaults(defaults, "Schedule")
        return cls._with_options(defaults=defaults)

    @classmethod
    def source(cls, source: Source | type[Any] | Callable[..., object]) -> type[Self]:
        check_component(source, "a source", "read")
        return cls._with_options(source=source)

    @classmethod
    def task(cls, parser: Parser | type[Parser] | Callable[[Any], object]) -> type[Self]:
        if parser is dict:  # a class, but meant as a function
            return cls._with_options(parser=lambda entry: dict(entry))
        check_component(parser, "a parser", "parse")
        return cls._with_options(parser=parser)

    @classmethod
    def registry(cls, registry: Registry) -> type[Self]:
        return cls._with_options(registry=Registry.empty().add(registry))

    @classmethod
    def hook(cls, hook: HookLike) -> type[Self]:
        return cls._with_options(hook=Hook.combine(hook))

    @classmethod
    def coordinator(cls, coordinator: str | Coordinator | type[Coordinator]) -> type[Self]:
        """A URL as in ngn-fleet(7), or your own."""
        if not isinstance(coordinator, str):
            check_component(coordinator, "a coordinator", "claim", "release")
        return cls._with_options(coordinator=coordinator)

    @classmethod
    def on_error(cls, handler: ErrorHandler) -> type[Self]:
        return cls._with_options(on_error=_require_function("on_error", handler))

    @classmethod
    def not_found(cls, handler: NotFoundHandler) -> type[Self]:
        return cls._with_options(not_found=_require_function("not_found", handler))

    @classmethod
    def retry(cls, retry: int | Mapping[str, Any]) -> type[Self]:
        return cls._with_default("retry", retry)

    @classmethod
    def timeout(cls, timeout: Duration | None) -> type[Self]:
        off = timeout is None or timeout == "none"
        return cls._with_default(
            "timeout", "none" if off else _duration_ms("timeout", timeout or 0)
        )

    @classmethod
    def cascade(cls, policy: CascadePolicy) -> type[Self]:
        return cls._with_default("cascade", policy)

    @classmethod
    def tick(cls, tick: Duration) -> type[Self]:
        """Start fires only at multiples of this. Without it, each starts at its own time."""
        return cls._with_options(tick_step_ms=_duration_ms("tick", tick))

    @classmethod
    def executor(cls, executor: ExecutorName) -> type[Self]:
        if executor not in get_args(ExecutorName):
            raise InvalidError("executor: must be auto, scope or process")
        return cls._with_options(executor=executor)

    @classmethod
    def history(cls, path: str | os.PathLike[str]) -> type[Self]:
        return cls._with_options(history=os.path.abspath(path))

    @classmethod
    def _sync_every(cls, interval: Duration | Literal[False]) -> type[Self]:
        interval_ms = None if interval is False else _duration_ms("sync", interval)
        return cls._with_options(sync_interval_ms=interval_ms)

    sync = _SyncDescriptor()

    @classmethod
    def background(cls) -> BackgroundSchedule:
        """An instance for a program without asyncio."""
        return BackgroundSchedule(cls())

    # An instance

    async def start(self) -> None:
        """Build the components, read the source once, and fire. A second call changes nothing."""
        for component, step in ((self._options.source, "source"), (self._options.parser, "task")):
            if component is None:
                raise RefusedError(f"the schedule lacks a step; add .{step}(...)")
        await self._serialized(self._start)

    async def _start(self) -> None:
        if not (self._current and self._current.running):
            started = RunningSchedule(self._options)
            await started.start()
            self._current = started

    async def stop(self, timeout: Duration | None = None) -> None:
        """Fire no more, and wait for the runs in flight. Any that outlast `timeout` are killed."""
        timeout_s = None if timeout is None else _duration_ms("stop", timeout, 0) / 1000

        async def stop() -> None:
            if self._current and self._current.running:
                await self._current.stop(timeout_s)

        await self._serialized(stop)

    async def _serialized(self, operation: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run a start or a stop once the one before it has finished."""

        async def run_after(previous: asyncio.Task[None] | None) -> None:
            if previous and not previous.done():
                await asyncio.wait([previous])
            await operation()

        self._last_start_or_stop = asyncio.create_task(run_after(self._last_start_or_stop))
        await self._last_start_or_stop

    async def _sync_now(self, *, allow_empty: bool = False) -> None:
        """Read the source and apply it. With `allow_empty`, an empty answer removes every task."""
        if not (self._current and self._current.running):
            raise RefusedError("the schedule is not running; call start() first")
        await self._current.sync(allow_empty=allow_empty)

    def status(self) -> ScheduleStatus:
        """Any thread may call this."""
        return self._current.status() if self._current else ScheduleStatus(running=False)

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()


def _require_function(step: str, function: object) -> object:
    if not callable(function):
        raise TypeError(f"{step} takes a function")
    return function
