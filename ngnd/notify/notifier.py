"""The engine's listener for alerts and pings. It only passes word to the clerk's thread.

There is no thread, file or further import until something has to be watched or sent.
"""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Sequence
from copy import copy
from queue import SimpleQueue
from typing import TYPE_CHECKING

from ngnd.core.problem import Problem
from ngnd.core.run import Outcome, Run, TaskState
from ngnd.core.settings import Settings
from ngnd.core.task import Task
from ngnd.notify import OUTBOX

if TYPE_CHECKING:
    from ngnd.notify.clerk import Clerk, Errand
    from ngnd.notify.watch import Part

log = logging.getLogger("ngnd")

_RESTART = 5  # seconds before a clerk that has failed is set to work again


class Notifier:
    def __init__(self, settings: Settings, host: str) -> None:
        self._settings, self._host = settings, host
        self._inbox: SimpleQueue[Errand] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._clerk: Clerk | None = None
        self._watched: set[str] = set()
        self._fault: str | None = None
        self._closing = threading.Event()
        if os.path.exists(os.path.join(settings.locations.state, OUTBOX)):
            self._tell(lambda clerk: None)

    def defined(self, task: Task) -> None:
        if task.notify or task.ping:
            self._watched.add(task.key)
            self._tell(lambda clerk: clerk.defined(task))
        elif task.key in self._watched:
            self.undefined(task.key)

    def undefined(self, key: str) -> None:
        self._watched.discard(key)
        if self._thread:
            self._tell(lambda clerk: clerk.undefined(key))

    def started(self, task: Task, run: Run) -> None:
        if task.ping and run.attempt == 1:
            row = copy(run)
            self._tell(lambda clerk: clerk.started(task, row))

    def logged(self, task: Task, run: Run, records: Sequence[object]) -> None:
        """Output reaches an alert with the outcome, not as it is written."""

    def ended(self, task: Task, run: Run, outcome: Outcome, task_state: TaskState) -> None:
        if task.notify or task.ping:
            row, failures = copy(run), task_state.failures
            self._tell(lambda clerk: clerk.ended(task, row, outcome.tail, failures))

    def overran(self, task: Task, run: Run) -> None:
        if task.notify:
            row = copy(run)
            self._tell(lambda clerk: clerk.overran(task, row))

    def learned(self, key: str, task_state: TaskState) -> None:
        """Another host of the fleet has ended one of the task's fires."""
        failures, success = task_state.failures, task_state.last_success_at
        if key in self._watched:
            self._tell(lambda clerk: clerk.learned(key, failures, success))

    def lost(self, key: str, why: str, failures: int) -> None:
        """A run was lost with another host, and this one has counted the failure."""
        if key in self._watched:
            self._tell(lambda clerk: clerk.lost(key, why, failures))

    def problems(self, problems: Sequence[Problem]) -> None:
        """All that is wrong now. Call it after `defined`, and at least once."""
        if self._thread or (problems and _fallback(self._settings)):
            current = tuple(problems)
            self._tell(lambda clerk: clerk.problems(current))

    def health_error(self, text: str | None, part: Part = "history") -> None:
        """Why the history or the coordinator is out, or None once it is back."""
        if self._thread or (text and _fallback(self._settings)):
            self._tell(lambda clerk: clerk.health_error(part, text))

    def configure(self, settings: Settings) -> None:
        self._settings = settings
        if self._thread:
            self._tell(lambda clerk: clerk.configure(settings, _fallback(settings)))

    def health_errors(self) -> list[str]:
        if fault := self._fault:
            return [f"no alerts are being sent: {fault}; see the log"]
        return list(self._clerk.health_errors) if self._clerk else []

    def close(self) -> None:
        if self._thread:
            self._tell(lambda clerk: clerk.leave())
            self._closing.set()
            self._thread.join(10)

    def _tell(self, errand: Errand) -> None:
        self._inbox.put(errand)
        if self._thread is None:
            thread = threading.Thread(target=self._work, name="alerts", daemon=True)
            thread.start()
            self._thread = thread

    def _work(self) -> None:
        while True:
            try:
                from ngnd.notify.clerk import Clerk

                if self._clerk is None:
                    settings = self._settings
                    self._clerk = Clerk(settings, self._host, self._inbox, _fallback(settings))
                self._fault = None
                return self._clerk.run()
            except Exception as error:
                log.exception("the alerts thread failed")
                self._fault = type(error).__name__
            if self._closing.wait(_RESTART):
                return None


def _fallback(settings: Settings) -> Sequence[str]:
    """Where to send what concerns no task that names a channel."""
    default = settings.defaults.get("notify")
    named = default.value.get("to") if default and default.value else None
    return tuple(named or settings.channels)
