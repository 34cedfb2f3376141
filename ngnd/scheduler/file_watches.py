"""Keeps a watcher going for each task that has a `watch`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ngnd.core.events import EventListener
from ngnd.core.run import Outcome, Run, TaskState
from ngnd.core.task import Task
from ngnd.core.watch import FinishedFile
from ngnd.engine.engine import Engine
from ngnd.store.claimed_files import ClaimedFiles
from ngnd.system.threads import ThreadPool

if TYPE_CHECKING:
    from ngnd.scheduler.task_watch import TaskWatch


class FileWatches(EventListener):
    """Follows the engine's tasks. It has no thread until one of them has a `watch`."""

    def __init__(self, engine: Engine, state_dir: str) -> None:
        self._engine = engine
        self._store = ClaimedFiles(os.path.join(state_dir, "watch.sqlite"))
        self._store_thread: ThreadPool | None = None
        self._watches: dict[str, TaskWatch] = {}
        self._running = False

    def start(self) -> None:
        self._running = True
        for scheduled in self._engine.tasks.values():
            if scheduled.defined:
                self.defined(scheduled.task)

    def stop(self) -> None:
        self._running = False
        for key in list(self._watches):
            self.undefined(key)
        if self._store_thread:
            self._store_thread.submit(self._store.close, lambda result, error: None)
            self._store_thread.close()
            self._store_thread = None

    def health_errors(self) -> list[str]:
        return [error for watch in list(self._watches.values()) if (error := watch.error)]

    def defined(self, task: Task) -> None:
        if not (task.timing.file_watch and task.enabled and self._engine.is_scheduled(task)):
            self.undefined(task.key)
        elif self._running:
            self._watch(task)

    def _watch(self, task: Task) -> None:
        # Imported here because few schedulers watch files, and it adds to memory at rest.
        from ngnd.scheduler.task_watch import TaskWatch, config_of

        config, current = config_of(task), self._watches.get(task.key)
        if config is None or (current and current.config == config):
            return
        self.undefined(task.key)
        thread = self._store_thread = self._store_thread or ThreadPool("claimed-files", serial=True)
        self._watches[task.key] = TaskWatch(task.key, config, self._engine, self._store, thread)

    def undefined(self, key: str) -> None:
        if watch := self._watches.pop(key, None):
            watch.stop()

    def ended(self, task: Task, run: Run, outcome: Outcome, task_state: TaskState) -> None:
        if run.request.file is None or run.request.by_hand or run.retried:
            return
        finished = None
        if _may_have_seen_its_file(run):
            finished = FinishedFile(run.request.file, run.ended_at or 0)
            if finished not in task_state.finished_files:
                task_state.finished_files += (finished,)
                self._engine.context.save_task_state(self._engine.tasks[run.task])
        if watch := self._watches.get(run.task):
            watch.fire_ended(run, finished)


def _may_have_seen_its_file(run: Run) -> bool:
    """False if its fire was skipped, or failed with no start, as for lack of what it requires."""
    if run.started_at is not None or run.attempt > 1:
        return True
    return run.status != "skipped" and run.reason != "spawn"
