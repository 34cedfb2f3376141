"""Calling users' functions, which may be plain or async and may leave arguments out."""

from __future__ import annotations

import sys
from types import AsyncGeneratorType, FunctionType, GeneratorType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from collections.abc import Callable
    from typing import Any

VARARGS, COROUTINE = 0x04, 0x80  # flags of a code object
OURS = ("ctx", "handle", "index")


class Caller:
    """Runs calls to their end. Async ones share a loop, so a hook can use what the task opened."""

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
        left = asyncio.all_tasks(loop)
        for task in left:
            task.cancel()
        if left:
            loop.run_until_complete(asyncio.wait(left))
        loop.run_until_complete(loop.shutdown_asyncgens())
        loop.close()


def is_awaitable(value: object) -> bool:
    if isinstance(value, (GeneratorType, AsyncGeneratorType)):
        raise TypeError(f"{value.__name__} is a generator, so it did not run; return, do not yield")
    return hasattr(type(value), "__await__") and not getattr(value, "settled", False)


async def resolve(value: Any) -> Any:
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


def fit(function: Any, arguments: tuple[object, ...], needed: int = 0) -> tuple[object, ...]:
    """As many of `arguments` as `function` asks for.

    A parameter with a default, as in `lambda job, n=n`, keeps it, unless it is among the first
    `needed` or is named for what we pass.
    """
    if type(function) is FunctionType and not function.__code__.co_flags & VARARGS:
        code = function.__code__  # spares most runs the import of inspect
        names = code.co_varnames[: code.co_argcount]
        required = len(names) - len(function.__defaults__ or ())
    else:
        import inspect

        try:
            found = inspect.signature(function).parameters.values()
        except ValueError:  # a built-in that does not say
            return arguments[:needed]
        if any(each.kind is each.VAR_POSITIONAL for each in found):
            return arguments[: needed or None]
        positional = [each for each in found if each.kind <= each.POSITIONAL_OR_KEYWORD]
        names = tuple(each.name for each in positional)
        required = sum(each.default is each.empty for each in positional)
    named = max((at + 1 for at, name in enumerate(names) if name in OURS), default=0)
    return arguments[: max(required, named, min(needed, len(names)))]


def is_async(function: object) -> bool:
    if type(function) is FunctionType:
        return bool(function.__code__.co_flags & COROUTINE)
    from inspect import iscoroutinefunction

    return iscoroutinefunction(function) or iscoroutinefunction(type(function).__call__)
