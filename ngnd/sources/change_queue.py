"""Passing changes to the loop in order, a large one in batches, so that no tick waits for it."""

from __future__ import annotations

import asyncio
import functools
from collections import deque
from collections.abc import Callable

from ngnd.core.definitions.reconcile import TaskChanges
from ngnd.system import threads

TASKS_PER_BATCH = 50  # the engine applies this many in under a millisecond


class ChangeQueue:
    """Takes changes from any thread, and delivers one batch on each turn of the loop.

    It holds them all until `open` is called, on the loop.
    """

    def __init__(self) -> None:
        self._on_change: Callable[[TaskChanges], None] | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._callbacks: deque[Callable[[], None]] = deque()
        self._delivering = False

    def open(self, on_change: Callable[[TaskChanges], None] | None) -> None:
        self._on_change = on_change
        self._loop = asyncio.get_running_loop()
        self._start_delivering()

    def close(self) -> None:
        """Drop changes from now on. Callbacks are still called, so that no waiter hangs."""
        self.open(None)

    def put(self, change: TaskChanges) -> None:
        updated, removed = change.updated, change.removed
        # A change to the problems alone still needs one batch.
        for start in range(0, max(len(updated), len(removed), 1), TASKS_PER_BATCH):
            end = start + TASKS_PER_BATCH
            batch = change._replace(updated=updated[start:end], removed=removed[start:end])
            self.call_when_delivered(functools.partial(self._deliver, batch))

    def call_when_delivered(self, callback: Callable[[], None]) -> None:
        """Call this on the loop, once all that was put before it has been delivered."""
        self._callbacks.append(callback)
        if self._loop:
            threads.post(self._loop, self._start_delivering)

    def _deliver(self, change: TaskChanges) -> None:
        if self._on_change:
            self._on_change(change)

    def _start_delivering(self) -> None:
        if not self._delivering:
            self._call_next()

    def _call_next(self) -> None:
        self._delivering = bool(self._callbacks)
        if self._delivering:
            asyncio.get_running_loop().call_soon(self._call_next)
            callback = self._callbacks.popleft()
            callback()
