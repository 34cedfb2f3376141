"""`Schedule`: a chain of steps that ends in a class."""

from __future__ import annotations

import os
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import replace
from types import MethodType
from typing import Any, Literal, Protocol, Self, TypeVar, get_args, overload

from ngnd.core.definitions.fields import parse_defaults
from ngnd.core.problem import InvalidError
from ngnd.embed.background import BackgroundSchedule
from ngnd.embed.components import check_component
from ngnd.embed.config import ExecutorName
from ngnd.embed.hooks import Hook, HookLike
from ngnd.embed.instance import ScheduleInstance, duration_ms
from ngnd.embed.types import (
    CascadePolicy,
    Coordinator,
    Duration,
    ErrorHandler,
    NotFoundHandler,
    Parser,
    Source,
    times_as_text,
)
from ngnd.runtime import tokens
from ngnd.runtime.registry import Registry, checked_injects

R = TypeVar("R", bound="ScheduleRunner")
R_co = TypeVar("R_co", bound="ScheduleRunner", covariant=True)


def Schedule(injects: Mapping[str, Callable[[], object]] | None = None) -> type[ScheduleRunner]:
    """Begin a chain. `injects` are built once, at `start()`, for the source and the handlers."""
    return ScheduleRunner._with_options(injects=checked_injects(injects or {}))


class _SyncNow(Protocol):
    """The type of `sync` on an instance."""

    def __call__(self, *, allow_empty: bool = False) -> Coroutine[Any, Any, None]: ...


class _SyncStep(Protocol[R_co]):
    """The type of `sync` on the class."""

    def __call__(
        self, interval: Duration | Literal[False], *, allow_empty: bool = False
    ) -> type[R_co]: ...


class _SyncDescriptor:
    """On the class, `sync` is the step that sets the interval. On an instance, it reads now."""

    @overload
    def __get__(self, instance: None, owner: type[R]) -> _SyncStep[R]: ...
    @overload
    def __get__(self, instance: R, owner: type[R]) -> _SyncNow: ...
    def __get__(self, instance: R | None, owner: type[R]) -> Callable[..., Any]:
        return owner._sync_every if instance is None else MethodType(owner._sync_now, instance)


class ScheduleRunner(ScheduleInstance):
    """The class that `Schedule()` returns. Its class methods are the steps of the chain.

    Each step returns a new class, so a chain can be shared and branched. An instance runs it.
    """

    @classmethod
    def _with_options(cls, **changes: Any) -> type[Self]:
        return type(cls.__name__, (cls,), {"_options": replace(cls._options, **changes)})

    @classmethod
    def _with_default(cls, field: str, value: object) -> type[Self]:
        """The step that gives a field a default, for the tasks that do not set it."""
        defaults = {**cls._options.defaults, field: times_as_text(value)}
        parse_defaults(defaults, "Schedule", handwritten=True)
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
            "timeout", "none" if off else f"{duration_ms('timeout', timeout or 0)}ms"
        )

    @classmethod
    def cascade(cls, policy: CascadePolicy) -> type[Self]:
        return cls._with_default("cascade", policy)

    @classmethod
    def tick(cls, tick: Duration) -> type[Self]:
        """Start fires only at multiples of this. Without it, each starts at its own time."""
        return cls._with_options(tick_step_ms=duration_ms("tick", tick))

    @classmethod
    def executor(cls, executor: ExecutorName) -> type[Self]:
        if executor not in get_args(ExecutorName):
            raise InvalidError("executor: must be auto, scope or process")
        return cls._with_options(executor=executor)

    @classmethod
    def history(cls, path: str | os.PathLike[str]) -> type[Self]:
        return cls._with_options(history=os.path.abspath(path))

    @classmethod
    def around(cls, factory: Callable[[], object]) -> type[Self]:
        """Run each handler and each read inside the context manager or generator it makes."""
        return cls._with_options(around=(*cls._options.around, _require_wrapper(factory)))

    @classmethod
    def _sync_every(
        cls, interval: Duration | Literal[False], *, allow_empty: bool = False
    ) -> type[Self]:
        interval_ms = None if interval is False else duration_ms("sync", interval)
        return cls._with_options(sync_interval_ms=interval_ms, allow_empty=allow_empty)

    sync = _SyncDescriptor()

    @classmethod
    def background(cls) -> BackgroundSchedule:
        """An instance for a program without asyncio."""
        return BackgroundSchedule(cls())


def _require_function(step: str, function: object) -> object:
    if not callable(function):
        raise TypeError(f"{step} takes a function")
    return function


def _require_wrapper(factory: Callable[[], object]) -> Callable[[], object]:
    """`factory`, made to raise if what it gives would wrap nothing."""
    _require_function("around", factory)

    def make_wrapper() -> object:
        if (manager := tokens.as_manager(factory())) is None:
            raise TypeError("around takes a function that yields, or returns a context manager")
        return manager

    return make_wrapper
