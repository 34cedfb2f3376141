"""Waiting on the event loop for runs to end."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from ngnd.core.events import EventListener
from ngnd.core.run import Outcome, Run, TaskState
from ngnd.core.task import Task

# A fire that another host has taken closes without an event, so waiters also look this often.
_RECHECK_INTERVAL_S = 0.1


class EndedRuns(EventListener):
    """Hands each run that ends to the coroutines that are waiting for one."""

    def __init__(self) -> None:
        self._queues: set[asyncio.Queue[Run]] = set()

    def ended(self, task: Task, run: Run, outcome: Outcome, task_state: TaskState) -> None:
        for queue in self._queues:
            queue.put_nowait(run)

    @contextlib.contextmanager
    def watch(self) -> Iterator[asyncio.Queue[Run]]:
        """A queue that gets each run that ends while the block lasts."""
        queue = asyncio.Queue[Run]()
        self._queues.add(queue)
        try:
            yield queue
        finally:
            self._queues.remove(queue)

    async def wait_while(self, condition: Callable[[], bool]) -> None:
        """Wait until the condition is false, testing it whenever a run ends."""
        with self.watch() as ended:
            while condition():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_RECHECK_INTERVAL_S):
                        await ended.get()
                while not ended.empty():  # one test serves a burst
                    ended.get_nowait()
