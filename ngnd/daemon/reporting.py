"""Passing the scheduler's condition on to the log, the alerts and `systemctl status`."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Literal

from ngnd.core.audit import AuditEvent
from ngnd.core.problem import Problem
from ngnd.core.run import TaskState
from ngnd.daemon.status_line import StatusLine
from ngnd.notify.notifier import Notifier
from ngnd.scheduler.config import SchedulerObserver

log = logging.getLogger("ngnd")


class DaemonReporter(SchedulerObserver):
    """Logs each change in the scheduler's condition, alerts on it and updates the status line."""

    def __init__(
        self, notifier: Notifier, status_line: StatusLine, on_idle: Callable[[], None]
    ) -> None:
        self._notifier = notifier
        self._status_line = status_line
        self._on_idle = on_idle
        self.on_events: Callable[[Sequence[AuditEvent]], None] = lambda events: None

    def problems_reported(self, current: Sequence[Problem], previous: Sequence[Problem]) -> None:
        self._notifier.problems_changed(current)
        if current == previous:
            self._status_line.send_soon()
            return
        known = set(previous)
        for problem in current:
            if problem not in known:
                log.error("%s", problem)
        fixed_files = {problem.file for problem in previous} - {problem.file for problem in current}
        for file in sorted(fixed_files):
            log.info("%s: the problem is gone", file)
        self._status_line.send()

    def events_recorded(self, events: Sequence[AuditEvent]) -> None:
        self.on_events(events)

    def pauses_changed(self) -> None:
        self._status_line.send()

    def health_changed(self, part: Literal["history", "coordinator"], error: str | None) -> None:
        self._notifier.health_changed(part, error)
        if part == "coordinator":  # it logs its own outages
            return
        if error:
            log.error("%s", error)
        else:
            log.info("the history can be written again")
        self._status_line.send()

    def ledger_rebuilt(self, notice: str | None) -> None:
        if notice:
            self._notifier.ledger_rebuilt(notice)
        self._status_line.send()

    def remote_run_ended(self, key: str, task_state: TaskState) -> None:
        self._notifier.remote_run_ended(key, task_state)

    def remote_run_lost(self, key: str, reason: str, failures: int) -> None:
        self._notifier.remote_run_lost(key, reason, failures)

    def became_idle(self) -> None:
        self._on_idle()
