"""Hooks, which are told of each fire's outcome."""

from __future__ import annotations

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, Protocol

from ngnd.embed import parts
from ngnd.embed.types import TaskEvent


class Notified(Protocol):
    def notify(self, event: TaskEvent, /) -> object: ...


HookLike = Notified | type[Notified] | Callable[[TaskEvent], object]


class Hook(ABC):
    """Anything with `notify(event)` is a hook, sync or async; it need not inherit from this."""

    @abstractmethod
    def notify(self, event: TaskEvent, /) -> object: ...

    @staticmethod
    def combine(*hooks: HookLike) -> type[Combined]:
        """One hook that tells all of these side by side. None can fail or hold up another."""
        members: list[HookLike] = []
        for hook in hooks:
            parts.check(hook, "a hook", "notify")
            nested = isinstance(hook, type) and issubclass(hook, Combined)
            members += getattr(hook, "members", ()) if nested else [hook]
        return type("Combined", (Combined,), {"members": tuple(members)})


class Combined(Hook):
    members: ClassVar[tuple[HookLike, ...]] = ()

    def __init__(self, context: object = None) -> None:
        self.functions = [parts.method(parts.make(h, context), "notify") for h in self.members]

    async def notify(self, event: TaskEvent, /) -> None:
        background_tasks = parts.BackgroundTasks()
        try:
            await asyncio.gather(
                *(parts.Caller(f, background_tasks).tell(event) for f in self.functions)
            )
        finally:
            background_tasks.close()


class LoggerHook(Hook):
    """A line for each fire, to the logger `ngnd.runs`: INFO if it succeeded, and ERROR if not."""

    def __init__(self, logger: logging.Logger | None = None) -> None:
        self._log = logger or logging.getLogger("ngnd.runs")

    def notify(self, event: TaskEvent, /) -> None:
        facts = event.key, event.duration_ms, event.attempt
        if event.ok:
            self._log.info("%s succeeded in %d ms, on attempt %d", *facts)
            return
        self._log.error(
            "%s failed in %d ms, on attempt %d (%s): %r",
            *facts,
            event.reason,
            event.detail or "",
            exc_info=event.raw if isinstance(event.raw, BaseException) else None,
        )
