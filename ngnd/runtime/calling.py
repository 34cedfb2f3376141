"""Calling users' functions, which may be plain or async and may leave arguments out."""

from __future__ import annotations

import sys
from types import AsyncGeneratorType, FunctionType, GeneratorType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from collections.abc import Callable
    from typing import Any

# Flags of a code object, as in `inspect`, which is slow to import.
CO_VARARGS = 0x04
_CO_COROUTINE = 0x80
_PROVIDED_NAMES = ("ctx", "handle", "index")  # parameters that get an argument even if optional


class FunctionCaller:
    """Calls plain or async functions to completion.

    The async ones share one event loop, so that a hook can use what the task opened.
    """

    def __init__(self) -> None:
        self._loop: AbstractEventLoop | None = None

    def loop(self) -> AbstractEventLoop:
        if self._loop is None:
            import asyncio

            self._loop = asyncio.new_event_loop()
        return self._loop

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        value = function(*arguments)
        if value is not None and is_awaitable(value):
            value = self.loop().run_until_complete(resolve(value))
        return value

    def close(self) -> None:
        if self._loop is None:
            return
        import asyncio

        loop, self._loop = self._loop, None
        unfinished = asyncio.all_tasks(loop)
        for task in unfinished:
            task.cancel()
        if unfinished:
            loop.run_until_complete(asyncio.wait(unfinished))
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()


def is_awaitable(value: object) -> bool:
    """Whether a function's result still has to be awaited. Raises for a generator."""
    if isinstance(value, (GeneratorType, AsyncGeneratorType)):
        raise TypeError(f"{value.__name__} is a generator, so it did not run; return, do not yield")
    # A queue's Summary can always be awaited, but once `settled` it is a plain result.
    return hasattr(type(value), "__await__") and not getattr(value, "settled", False)


async def resolve(value: Any) -> Any:
    """Await `value`, and whatever that gives, until a plain result is left."""
    while is_awaitable(value):
        value = await value
    return value


def running_loop() -> AbstractEventLoop | None:
    if "asyncio" not in sys.modules:
        return None
    import asyncio

    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def fit_arguments(
    function: Any, arguments: tuple[object, ...], needed: int = 0
) -> tuple[object, ...]:
    """As many of `arguments` as `function` asks for.

    A parameter with a default, as in `lambda job, n=n`, keeps it, unless it is among the first
    `needed` or is named for what we pass.
    """
    if type(function) is FunctionType and not function.__code__.co_flags & CO_VARARGS:
        code = function.__code__  # spares most runs the import of inspect
        names = code.co_varnames[: code.co_argcount]
        required = len(names) - len(function.__defaults__ or ())
    else:
        import inspect

        try:
            parameters = inspect.signature(function).parameters.values()
        except ValueError:  # a built-in with no signature
            return arguments[:needed]
        if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
            return arguments[: needed or None]
        positional = [
            parameter
            for parameter in parameters
            if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        ]
        names = tuple(parameter.name for parameter in positional)
        required = sum(parameter.default is parameter.empty for parameter in positional)
    last_named = max(
        (index + 1 for index, name in enumerate(names) if name in _PROVIDED_NAMES), default=0
    )
    return arguments[: max(required, last_named, min(needed, len(names)))]


def is_async(function: object) -> bool:
    if type(function) is FunctionType:
        return bool(function.__code__.co_flags & _CO_COROUTINE)
    from inspect import iscoroutinefunction

    return iscoroutinefunction(function) or iscoroutinefunction(type(function).__call__)
