"""The entry point for alerts and pings."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Sequence
from copy import copy
from queue import SimpleQueue
from typing import TYPE_CHECKING

from ngnd.core.events import EventListener
from ngnd.core.problem import Problem
from ngnd.core.run import Outcome, Run, TaskState
from ngnd.core.settings import Settings
from ngnd.core.task import Task
from ngnd.notify import OUTBOX_FILE
from ngnd.notify.recipients import default_channels

if TYPE_CHECKING:
    from ngnd.notify.notes import Component
    from ngnd.notify.worker import AlertWorker, WorkerRequest

log = logging.getLogger("ngnd")

_RESTART_DELAY_S = 5  # after the worker has failed
_CLOSE_TIMEOUT_S = 10


class Notifier(EventListener):
    """Passes the scheduler's events to an `AlertWorker` on another thread. Only `close` blocks.

    The thread starts when there is first something to watch or send. Runs are copied for it,
    since the engine goes on changing them.
    """

    def __init__(self, settings: Settings, host: str) -> None:
        self._settings = settings
        self._host = host
        self._inbox: SimpleQueue[WorkerRequest] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._worker: AlertWorker | None = None
        self._watched_keys: set[str] = set()  # tasks with `notify` or `ping`
        self._worker_error: str | None = None
        self._closing = threading.Event()
        if os.path.exists(os.path.join(settings.locations.state, OUTBOX_FILE)):
            self._start_thread()  # it may hold unsent alerts

    def defined(self, task: Task) -> None:
        if task.notify or task.ping:
            self._watched_keys.add(task.key)
            self._submit(lambda worker: worker.task_defined(task))
        elif task.key in self._watched_keys:
            self.undefined(task.key)

    def undefined(self, key: str) -> None:
        self._watched_keys.discard(key)
        if self._thread:
            self._submit(lambda worker: worker.task_removed(key))

    def started(self, task: Task, run: Run) -> None:
        if task.ping and run.attempt == 1:
            snapshot = copy(run)
            self._submit(lambda worker: worker.run_started(task, snapshot))

    def ended(self, task: Task, run: Run, outcome: Outcome, task_state: TaskState) -> None:
        if task.notify or task.ping:
            snapshot, failures = copy(run), task_state.failures
            self._submit(lambda worker: worker.run_ended(task, snapshot, outcome.tail, failures))

    def overran(self, task: Task, run: Run) -> None:
        if task.notify:
            snapshot = copy(run)
            self._submit(lambda worker: worker.run_overran(task, snapshot))

    def remote_run_ended(self, key: str, task_state: TaskState) -> None:
        """Another host of the fleet has ended one of the task's fires."""
        failures, last_success_at = task_state.failures, task_state.last_success_at
        if key in self._watched_keys:
            self._submit(lambda worker: worker.remote_run_ended(key, failures, last_success_at))

    def remote_run_lost(self, key: str, details: str, failures: int) -> None:
        """A run was lost with another host, and this one has counted the failure."""
        if key in self._watched_keys:
            self._submit(lambda worker: worker.remote_run_lost(key, details, failures))

    def problems_changed(self, problems: Sequence[Problem]) -> None:
        """Takes all current problems. Call it after each load of the tasks, even with none."""
        if self._thread or (problems and default_channels(self._settings)):
            snapshot = tuple(problems)
            self._submit(lambda worker: worker.problems_changed(snapshot))

    def health_changed(self, component: Component, error: str | None) -> None:
        """`error` says why the history or the coordinator is down; None when it is back."""
        if self._thread or (error and default_channels(self._settings)):
            self._submit(lambda worker: worker.health_changed(component, error))

    def configure(self, settings: Settings) -> None:
        self._settings = settings
        if self._thread:
            self._submit(lambda worker: worker.configure(settings, default_channels(settings)))

    def health_errors(self) -> list[str]:
        if error := self._worker_error:
            return [f"no alerts are being sent: {error}; see the log"]
        return list(self._worker.health_errors) if self._worker else []

    def close(self) -> None:
        if self._thread:
            self._submit(lambda worker: worker.stop())
            self._closing.set()
            self._thread.join(_CLOSE_TIMEOUT_S)

    def _submit(self, request: WorkerRequest) -> None:
        self._inbox.put(request)
        if self._thread is None:
            self._start_thread()

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._run_worker, name="alerts", daemon=True)
        thread.start()
        self._thread = thread

    def _run_worker(self) -> None:
        while True:
            try:
                # Imported late, so that a daemon without alerts does not hold their code in memory.
                from ngnd.notify.worker import AlertWorker

                if self._worker is None:
                    settings = self._settings
                    channels = default_channels(settings)
                    self._worker = AlertWorker(settings, self._host, self._inbox, channels)
                self._worker_error = None
                self._worker.run()
                return
            except Exception as error:
                log.exception("the alerts thread failed")
                self._worker_error = type(error).__name__
            if self._closing.wait(_RESTART_DELAY_S):
                return
