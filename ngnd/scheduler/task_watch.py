"""One task's `watch`, on the loop: between its watcher, the engine and the claimed files.

A file is always claimed in one of three places, so that no crash repeats it: in its open run, then
in its task's `finished_files`, both of which are in the ledger, and at last in `ClaimedFiles`.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Sequence

from ngnd.core.run import Run, RunRequest
from ngnd.core.task import Task
from ngnd.core.watch import FinishedFile, WatchedFile
from ngnd.engine.engine import Engine
from ngnd.sources.watch.backlog import FileBacklog
from ngnd.sources.watch.watcher import FolderWatcher, WatcherConfig
from ngnd.store.claimed_files import ClaimedFiles
from ngnd.system import threads

log = logging.getLogger("ngnd")

MAX_PARALLEL_FILES = 16  # with `overlap: allow`

_BLOCKED_RETRY_S = 1.0  # while a pause, a blackout or a run by hand holds the files back
_MAX_SKIPPED_RETRY_S = 60.0  # each try that is skipped leaves a row, so they slow down to this
_SAVE_DELAY_S = 0.2  # claims are saved together, since each save costs an fsync
_STORE_RETRY_S = 5.0


def config_of(task: Task) -> WatcherConfig | None:
    if (watch := task.timing.file_watch) is None:
        return None
    max_running = MAX_PARALLEL_FILES if task.overlap == "allow" else 1
    return WatcherConfig(watch, task.user, task.group, max_running)


class TaskWatch:
    """Fires a task for each file that its watcher offers. It implements `WatcherEvents`."""

    def __init__(
        self,
        key: str,
        config: WatcherConfig,
        engine: Engine,
        store: ClaimedFiles,
        store_thread: threads.ThreadPool,
    ) -> None:
        self.config = config
        self._key = key
        self._engine = engine
        self._store = store
        self._store_thread = store_thread
        self._loop = asyncio.get_running_loop()
        self._watcher: FolderWatcher | None = None
        self._stopped = False
        self._folder_error: str | None = None
        self._store_error: str | None = None
        self._skipped_retry_s = _BLOCKED_RETRY_S
        self._unsaved: dict[FinishedFile, WatchedFile] = {}
        self._gone: list[str] = []
        self._is_saving = False
        self._load()

    @property
    def error(self) -> str | None:
        if error := self._store_error or self._folder_error:
            return f"{self._key} watches {self.config.watch.glob}: {error}"
        return None

    def stop(self) -> None:
        self._stopped = True
        if self._watcher:
            self._watcher.stop()

    def fire_ended(self, run: Run, finished: FinishedFile | None) -> None:
        """`finished` is None if the fire ended before its job could start."""
        if self._watcher is None or run.request.file is None:
            return
        if finished:
            self._skipped_retry_s = _BLOCKED_RETRY_S
            self._watcher.finish(finished)
        else:
            self._watcher.give_back(run.request.file, self._skipped_retry_s)
            self._skipped_retry_s = min(2 * self._skipped_retry_s, _MAX_SKIPPED_RETRY_S)

    # Starting

    def _load(self) -> None:
        if not self._stopped:
            self._store_thread.submit(lambda: self._store.load(self._key), self._start_watcher)

    def _start_watcher(self, claimed: list[WatchedFile], error: BaseException | None) -> None:
        if self._stopped:
            return
        if self._store_failed(error):
            self._loop.call_later(_STORE_RETRY_S, self._load)
            return
        scheduled = self._engine.tasks[self._key]
        open_runs = [fire.run for fire in scheduled.fires if not fire.run.over]
        running = [
            run.request.file for run in open_runs if run.request.file and not run.request.by_hand
        ]
        self._watcher = FolderWatcher(self.config, FileBacklog(claimed, running), self)
        for finished in scheduled.task_state.finished_files:
            self._watcher.finish(finished)
        self._watcher.start()

    # WatcherEvents, which are called in the watcher's thread

    def file_ready(self, file: WatchedFile) -> None:
        threads.post(self._loop, self._fire, file)

    def file_claimed(self, finished: FinishedFile, file: WatchedFile, gone: Sequence[str]) -> None:
        threads.post(self._loop, self._save_soon, {finished: file}, gone)

    def error_changed(self, error: str | None) -> None:
        self._folder_error = error
        if error:
            log.warning("%s", self.error)

    def _fire(self, file: WatchedFile) -> None:
        if self._stopped or self._watcher is None:
            return
        if not self._engine.offer_fire(self._key, RunRequest("watch", file=file)):
            self._watcher.give_back(file, _BLOCKED_RETRY_S)

    # Saving claims

    def _save_soon(self, files: dict[FinishedFile, WatchedFile], gone: Sequence[str]) -> None:
        self._unsaved |= files
        self._gone += gone
        if self._unsaved and not self._is_saving:
            self._is_saving = True
            self._loop.call_later(
                _STORE_RETRY_S if self._store_error else _SAVE_DELAY_S, self._save
            )

    def _save(self) -> None:
        if self._stopped:  # the task's state still has them, for the next watcher
            return
        files, gone = self._unsaved, self._gone
        self._unsaved, self._gone = {}, []

        def done(result: None, error: BaseException | None) -> None:
            self._is_saving = False
            if self._stopped:
                return
            if self._store_failed(error):
                self._unsaved = files | self._unsaved
            else:
                scheduled = self._engine.tasks[self._key]
                state = scheduled.task_state
                state.finished_files = tuple(
                    one for one in state.finished_files if one not in files
                )
                self._engine.context.save_task_state(scheduled)
            self._save_soon({}, ())

        self._store_thread.submit(
            lambda: self._store.save(self._key, [*files.values()], gone), done
        )

    def _store_failed(self, error: BaseException | None) -> bool:
        self._store_error = f"{self._store.path}: {error}" if error else None
        return error is not None
