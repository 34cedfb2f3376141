"""Handing changes to the loop in order, a large one in slices, so that no tick waits for it."""

from __future__ import annotations

import asyncio
import functools
from collections import deque
from collections.abc import Callable

from ngnd.core.definitions.reconcile import TaskChanges
from ngnd.system import threads

SLICE = 50  # tasks, which the engine takes in under a millisecond


class Relay:
    """Fed from any thread. It hands on nothing until it is opened, on the loop."""

    def __init__(self, changed: Callable[[TaskChanges], None]) -> None:
        self._changed = changed
        self._loop: asyncio.AbstractEventLoop | None = None
        self._calls: deque[Callable[[], None]] = deque()
        self._busy = False

    def open(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._wake()

    def close(self) -> None:
        """Changes stop here, but whoever waits behind them is still let go."""
        self._changed = lambda change: None
        self.open()

    def send(self, change: TaskChanges) -> None:
        updated, removed, problems = change
        for at in range(0, max(len(updated), len(removed), 1), SLICE):
            part = TaskChanges(updated[at : at + SLICE], removed[at : at + SLICE], problems)
            self.after(functools.partial(self._deliver, part))

    def after(self, call: Callable[[], None]) -> None:
        """Call this on the loop, once all that was sent before has arrived."""
        self._calls.append(call)
        if self._loop:
            threads.post(self._loop, self._wake)

    def _deliver(self, change: TaskChanges) -> None:
        self._changed(change)

    def _wake(self) -> None:
        if not self._busy:
            self._next()

    def _next(self) -> None:
        self._busy = bool(self._calls)
        if self._busy:
            asyncio.get_running_loop().call_soon(self._next)
            self._calls.popleft()()
