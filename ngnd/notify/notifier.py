"""The entry point for alerts and pings."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import replace
from queue import SimpleQueue
from typing import TYPE_CHECKING

from ngnd.core.events import EventListener
from ngnd.core.faults import BEHIND, LOST_WORK, REJECTED, STALE, Fault
from ngnd.core.problem import Problem
from ngnd.core.run import Outcome, Run, TaskState
from ngnd.core.settings import Settings
from ngnd.core.task import Task
from ngnd.notify import OUTBOX_FILE
from ngnd.notify.chains import ChainIndex
from ngnd.notify.recipients import MAIL_TO_ROOT, can_mail_root, default_channels
from ngnd.system import clock

if TYPE_CHECKING:
    from ngnd.notify.notes import Component
    from ngnd.notify.worker import AlertWorker, WorkerRequest

log = logging.getLogger("ngnd")

_RESTART_DELAY_S = 5  # after the worker has failed
_CLOSE_TIMEOUT_S = 10


class Notifier(EventListener):
    """Passes the scheduler's events to an `AlertWorker` on another thread. Only `close` blocks.

    The thread starts when there is first something to watch or send. Runs are copied for it,
    since the engine goes on changing them. It hears of a task that has no `notify` only from that
    task's first fault until its next success, so mail to root costs nothing while all is well.

    `find_task` gives a task's current definition, if it has one.
    """

    def __init__(
        self, settings: Settings, host: str, find_task: Callable[[str], Task | None]
    ) -> None:
        self._settings = settings
        self._host = host
        self._find_task = find_task
        self._inbox: SimpleQueue[WorkerRequest] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._worker: AlertWorker | None = None
        self._chains = ChainIndex()
        self._watched_keys: set[str] = set()  # the tasks that the worker knows
        self._root_mail_keys: set[str] = set()  # those that have a fault and no `notify`
        self._worker_error: str | None = None
        self._closing = threading.Event()
        if os.path.exists(os.path.join(settings.locations.state, OUTBOX_FILE)):
            self._resume()

    def _resume(self) -> None:
        """Start the thread if the last scheduler left anything to send."""
        # Imported late, so that a daemon without alerts does not hold their code in memory.
        from ngnd.notify.notes import AlertNotes
        from ngnd.notify.outbox import AlertOutbox

        with contextlib.closing(AlertOutbox(self._settings.locations.state)) as outbox:
            unsent, notes = outbox.sync(), AlertNotes(outbox)
            keys = notes.keys_with_incidents()
            has_work = unsent or keys or outbox.error or notes.has_scheduler_faults()
        self._watched_keys.update(keys)
        if keys and can_mail_root(self._settings):
            self._root_mail_keys.update(keys)
        if has_work:
            self._start_thread()

    # Definitions

    def defined(self, task: Task) -> None:
        self._chains.add(task)
        if task.notify:
            self._root_mail_keys.discard(task.key)
        self._update_watch(task)

    def undefined(self, key: str) -> None:
        self._chains.remove(key)
        self._root_mail_keys.discard(key)
        self._unwatch(key)

    def _update_watch(self, task: Task) -> None:
        if watched := self._as_watched(task):
            self._watched_keys.add(task.key)
            self._submit(lambda worker: worker.task_defined(watched))
        elif task.key in self._watched_keys:
            self._unwatch(task.key)

    def _unwatch(self, key: str) -> None:
        self._watched_keys.discard(key)
        if self._thread:
            self._submit(lambda worker: worker.task_removed(key))

    def _as_watched(self, task: Task) -> Task | None:
        """The task as the worker is to see it. None if it has neither alerts nor pings."""
        if task.notify is None and task.key in self._root_mail_keys:
            return replace(task, notify=MAIL_TO_ROOT)
        return task if task.ping or (task.notify and task.notify.to) else None

    def _begin_root_mail(self, key: str) -> None:
        """A task has a fault. If it has no `notify`, root is told."""
        task = self._find_task(key)
        if not task or task.notify or key in self._root_mail_keys:
            return
        if can_mail_root(self._settings):
            self._root_mail_keys.add(key)
            self._update_watch(task)

    def _end_root_mail(self, key: str) -> None:
        if key in self._root_mail_keys and (task := self._find_task(key)):
            self._root_mail_keys.remove(key)
            self._update_watch(task)

    # Runs

    def started(self, task: Task, run: Run) -> None:
        if (task.ping or (task.notify and task.notify.slow)) and not run.request.is_quiet:
            snapshot = copy(run)
            self._submit(lambda worker: worker.run_started(task, snapshot))

    def adopted(self, run: Run) -> None:
        """An earlier scheduler started this run, and it is still going."""
        task = self._find_task(run.task)
        if task and task.notify and task.notify.slow and not run.request.is_quiet:
            snapshot = copy(run)
            self._submit(lambda worker: worker.run_adopted(task, snapshot))

    def ended(self, task: Task, run: Run, outcome: Outcome, task_state: TaskState) -> None:
        if run.request.is_side_run:
            return
        if run.status == "failure" and not run.request.is_quiet:
            self._begin_root_mail(task.key)
        if not (watched := self._as_watched(task)):
            return
        snapshot, failures, dropped = copy(run), task_state.failures, _fires_behind(task_state)
        self._submit(
            lambda worker: worker.run_ended(watched, snapshot, outcome.tail, failures, dropped)
        )
        has_lost_work = any(fault.kind in LOST_WORK for fault in task_state.faults)
        if run.status == "success" and not dropped and not has_lost_work:
            self._end_root_mail(task.key)

    def overran(self, task: Task, run: Run) -> None:
        if task.notify and task.notify.overrun and not run.request.is_quiet:
            snapshot = copy(run)
            self._submit(lambda worker: worker.run_overran(task, snapshot))

    def remote_run_ended(self, key: str, task_state: TaskState) -> None:
        """Another host of the fleet has ended one of the task's fires."""
        failures = task_state.failures
        last_success_at = None if _fires_behind(task_state) else task_state.last_success_at
        if failures:  # so that root is not told a second time, from here
            self._begin_root_mail(key)
        if key in self._watched_keys:
            self._submit(lambda worker: worker.remote_run_ended(key, failures, last_success_at))

    def remote_run_lost(self, key: str, details: str, failures: int) -> None:
        """A run was lost with another host, and this one has counted the failure."""
        self._begin_root_mail(key)
        if key in self._watched_keys:
            self._submit(lambda worker: worker.remote_run_lost(key, details, failures))

    # Faults

    def fault_raised(self, task: Task, fault: Fault) -> None:
        if fault.elsewhere:
            return
        if fault.kind in (BEHIND, *LOST_WORK):
            self._begin_root_mail(task.key)
        if task.key in self._watched_keys or (fault.kind == REJECTED and self._thread):
            self._submit(lambda worker: worker.fault_raised(task, fault))

    def fault_cleared(self, task: Task, fault: Fault) -> None:
        if fault.kind == STALE and task.key in self._watched_keys:
            self._submit(lambda worker: worker.no_longer_stale(task.key))
        elif fault.kind == BEHIND and task.key in self._watched_keys:
            self._submit(lambda worker: worker.no_longer_behind(task.key))
        elif fault.kind in LOST_WORK and task.key in self._watched_keys:
            self._submit(lambda worker: worker.lost_work_cleared(task.key, fault.kind))

    def acknowledged(self, task: Task, faults: Sequence[Fault]) -> None:
        if self._thread:
            kinds = [fault.kind for fault in faults]
            self._submit(lambda worker: worker.acknowledged(task, kinds))

    # The scheduler

    def problems_changed(self, problems: Sequence[Problem]) -> None:
        """Takes all current problems. Call it after each load of the tasks, even with none."""
        if self._thread or (problems and default_channels(self._settings)):
            snapshot = tuple(problems)
            self._submit(lambda worker: worker.problems_changed(snapshot))

    def health_changed(self, component: Component, error: str | None) -> None:
        """`error` says why the history or the coordinator is down; None when it is back."""
        if self._thread or (error and default_channels(self._settings)):
            self._submit(lambda worker: worker.health_changed(component, error))

    def ledger_rebuilt(self, details: str) -> None:
        """The ledger was missing or damaged at this start. `details` says what that has cost."""
        if default_channels(self._settings):
            self._submit(lambda worker: worker.ledger_rebuilt(details))

    def configure(self, settings: Settings) -> None:
        self._settings = settings
        if self._thread:
            self._submit(lambda worker: worker.configure(settings))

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
                    self._worker = AlertWorker(
                        self._settings, self._host, self._inbox, self._chains
                    )
                self._worker_error = None
                self._worker.run()
                return
            except Exception as error:
                log.exception("the alerts thread failed")
                self._worker_error = type(error).__name__
            if self._closing.wait(_RESTART_DELAY_S):
                return


def _fires_behind(task_state: TaskState) -> int:
    """How many fires have been dropped since the last success, if they have left it behind."""
    now = clock.now()
    return sum(each.fires for each in task_state.faults if each.kind == BEHIND and each.at <= now)
