"""Entering the tokens and `around` wrappers that are generators or context managers."""

from __future__ import annotations

from contextlib import AsyncExitStack as AsyncExitStack
from contextlib import ExitStack as ExitStack
from contextlib import asynccontextmanager, contextmanager
from types import AsyncGeneratorType, GeneratorType

TYPE_CHECKING = False  # spares each job the import of typing
if TYPE_CHECKING:
    from asyncio import AbstractEventLoop
    from collections.abc import Coroutine
    from typing import Any

_NEEDS_ASYNC_HANDLER = "an async token needs an async handler; write the handler `async def`"


def as_manager(value: Any) -> Any:
    """The context manager, sync or async, that a token stands for. None for a plain value."""
    if isinstance(value, GeneratorType):
        return contextmanager(lambda: value)()
    if isinstance(value, AsyncGeneratorType):
        return asynccontextmanager(lambda: value)()
    kind = type(value)
    if hasattr(kind, "acquire") and hasattr(kind, "release") and not hasattr(kind, "close"):
        return None  # a lock or a semaphore: entering it would keep the handlers out
    return value if hasattr(kind, "__enter__") or hasattr(kind, "__aenter__") else None


def enter(stack: ExitStack, value: object, loop: AbstractEventLoop | None) -> object:
    """Enter a token from a thread, until `stack` closes. An async one is entered on `loop`."""
    if (manager := as_manager(value)) is None:
        return value
    if not hasattr(manager, "__enter__"):
        if loop is None:
            raise TypeError(_NEEDS_ASYNC_HANDLER)
        return _or_token(stack.enter_context(_OnLoop(manager, loop)), manager, value)
    return _or_token(stack.enter_context(manager), manager, value)


async def enter_async(stack: AsyncExitStack, value: object) -> object:
    """Enter a token on the running loop, until `stack` closes."""
    if (manager := as_manager(value)) is None:
        return value
    if hasattr(manager, "__aenter__"):
        return _or_token(await stack.enter_async_context(manager), manager, value)
    return _or_token(stack.enter_context(manager), manager, value)


def _or_token(entered: object, manager: object, token: object) -> object:
    """Some classes return nothing from `__enter__`, and are meant to be used themselves."""
    return token if entered is None and manager is token else entered


class _OnLoop:
    """An async context manager as a sync one, for a thread other than its loop's."""

    def __init__(self, manager: Any, loop: AbstractEventLoop) -> None:
        self._manager = manager
        self._loop = loop

    def __enter__(self) -> Any:
        return self._wait_for(self._manager.__aenter__())

    def __exit__(self, *error: object) -> Any:
        return self._wait_for(self._manager.__aexit__(*error))

    def _wait_for(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        import asyncio  # already loaded wherever there is a loop, and slow to import elsewhere

        try:
            is_on_loop = asyncio.get_running_loop() is self._loop
        except RuntimeError:
            is_on_loop = False
        if is_on_loop:  # waiting here would block the loop for ever
            coroutine.close()
            raise TypeError(_NEEDS_ASYNC_HANDLER)
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
