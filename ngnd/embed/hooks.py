"""Hooks, which are told of each fire's outcome."""

from __future__ import annotations

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, Protocol

from ngnd.embed.callbacks import BackgroundTasks, GuardedCallback
from ngnd.embed.components import check_component, instantiate, method_of
from ngnd.embed.types import TaskEvent


class SupportsNotify(Protocol):
    """Any object that can be used as a hook."""

    def notify(self, event: TaskEvent, /) -> object: ...


HookLike = SupportsNotify | type[SupportsNotify] | Callable[[TaskEvent], object]


class Hook(ABC):
    """Anything with `notify(event)` is a hook, sync or async; it need not inherit from this."""

    @abstractmethod
    def notify(self, event: TaskEvent, /) -> object: ...

    @staticmethod
    def combine(*hooks: HookLike) -> type[CombinedHook]:
        """One hook that tells all of these side by side. None can fail or hold up another."""
        members: list[HookLike] = []
        for hook in hooks:
            check_component(hook, "a hook", "notify")
            if isinstance(hook, type) and issubclass(hook, CombinedHook):
                members += hook.members
            else:
                members.append(hook)
        return type("CombinedHook", (CombinedHook,), {"members": tuple(members)})


class CombinedHook(Hook):
    """The base of the classes that `Hook.combine` returns. It notifies all of its `members`."""

    members: ClassVar[tuple[HookLike, ...]] = ()

    def __init__(self, context: object = None) -> None:
        self.functions = [method_of(instantiate(hook, context), "notify") for hook in self.members]

    async def notify(self, event: TaskEvent, /) -> None:
        background = BackgroundTasks()
        callbacks = [GuardedCallback(function, background) for function in self.functions]
        try:
            await asyncio.gather(*(callback.call_and_log_errors(event) for callback in callbacks))
        finally:
            background.close()


class LoggerHook(Hook):
    """A line for each fire, to the logger `ngnd.runs`: INFO if it succeeded, and ERROR if not."""

    def __init__(self, logger: logging.Logger | None = None) -> None:
        self._log = logger or logging.getLogger("ngnd.runs")

    def notify(self, event: TaskEvent, /) -> None:
        arguments = event.key, event.duration_ms, event.attempt
        if event.ok:
            self._log.info("%s succeeded in %d ms, on attempt %d", *arguments)
            return
        self._log.error(
            "%s failed in %d ms, on attempt %d (%s): %r",
            *arguments,
            event.reason,
            event.detail or "",
            exc_info=event.raw if isinstance(event.raw, BaseException) else None,
        )
