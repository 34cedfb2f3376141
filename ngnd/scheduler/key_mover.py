"""Moving a shared task's `ctx.kv` values from this host's history to the coordinator."""

from __future__ import annotations

import asyncio
import logging
import sqlite3
from collections.abc import Awaitable, Callable

from ngnd.core.task import Task
from ngnd.core.timing import Instant
from ngnd.fleet import key_moves
from ngnd.fleet.coordinator import DatabaseCoordinator
from ngnd.store import stored_values

log = logging.getLogger("ngnd")

_RETRY_INTERVAL_S = 5


class KeyMover:
    """Looks for values whenever a shared task is loaded. Its `ctx.kv` waits for the move."""

    def __init__(
        self,
        fleet: DatabaseCoordinator,
        history_path: str,
        flush_history: Callable[[], Awaitable[None]],
    ) -> None:
        self.error: str | None = None
        self._fleet = fleet
        self._path = history_path
        self._flush_history = flush_history
        self._waiting: dict[str, Task] = {}
        self._worker: asyncio.Task[None] | None = None

    def add(self, task: Task) -> None:
        self._waiting[task.key] = task
        self._fleet.keys.held_back.add(task.key)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.get_running_loop().create_task(self._run())

    def close(self) -> None:
        if self._worker:
            self._worker.cancel()

    async def _run(self) -> None:
        while self._waiting:
            try:
                await self._move_all(dict(self._waiting))
                self.error = None
            except sqlite3.Error as error:
                self.error = f"ctx.kv cannot be moved from {self._path} to the coordinator: {error}"
                await asyncio.sleep(_RETRY_INTERVAL_S)

    async def _move_all(self, tasks: dict[str, Task]) -> None:
        await self._flush_history()
        latest = await asyncio.to_thread(stored_values.latest_writes, self._path, tasks)
        for key in tasks.keys() - latest.keys():
            self._finish(tasks[key])
        moved_until = await key_moves.read_moved_until(self._fleet.send) if latest else {}
        for key, written_at in latest.items():
            if written_at > (since := moved_until.get(key, -1)):
                await self._move(tasks[key], since, written_at)
            self._finish(tasks[key])

    async def _move(self, task: Task, since: Instant, until: Instant) -> None:
        after, count = None, 0
        read_page = stored_values.read_page
        while page := await asyncio.to_thread(read_page, self._path, task.key, since, after):
            await key_moves.copy_values(self._fleet.send, task, page)
            after, count = page[-1].name, count + len(page)
        await key_moves.mark_moved(self._fleet.send, task, until)
        log.info("%s: ctx.kv is now in the coordinator (%d from this host)", task.key, count)

    def _finish(self, task: Task) -> None:
        if self._waiting[task.key] is task:  # otherwise it has been edited meanwhile
            del self._waiting[task.key]
            self._fleet.keys.release(task.key)
