"""What `systemctl status` shows of the scheduler, and the watchdog."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence

from ngnd.core.events import EventListener
from ngnd.core.run import ALL_TASKS, Outcome, Run, TaskState
from ngnd.core.task import Task
from ngnd.scheduler.scheduler import Scheduler
from ngnd.system import service

SOON, REST = 0.2, 5.0  # seconds before a new line, and between two


class StatusLine(EventListener):
    def __init__(self, scheduler: Scheduler, health_errors: Callable[[], Sequence[str]]) -> None:
        self._scheduler, self._health_errors = scheduler, health_errors
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._sent_at = 0.0

    def ready(self) -> None:
        service.notify(READY=1, STATUS=self.text())
        if period := service.watchdog_period():
            self._loop.call_later(period, self._feed_watchdog, period)

    def _feed_watchdog(self, period: float) -> None:
        service.notify(WATCHDOG=1, STATUS=self.text())
        self._loop.call_later(period, self._feed_watchdog, period)

    def started(self, task: Task, run: Run) -> None:
        self.stale()

    def ended(self, task: Task, run: Run, outcome: Outcome, task_state: TaskState) -> None:
        self.stale()

    def stale(self) -> None:
        if self._timer is None:
            when = max(self._loop.time() + SOON, self._sent_at + REST)
            self._timer = self._loop.call_at(when, self.send)

    def send(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._sent_at = None, self._loop.time()
        service.notify(STATUS=self.text())

    def text(self) -> str:
        scheduler, pauses = self._scheduler, self._scheduler.pauses
        slots = scheduler.tasks().values()
        running = sum(run.status == "running" for run in scheduler.open_runs())
        failing = sum(
            scheduled.task_state.failures > 0 and scheduled.task.enabled for scheduled in slots
        )
        counts = f"{len(slots)} task{'s' * (len(slots) != 1)}, {running} running, {failing} failing"
        if pauses:
            counts += f", {'all' if ALL_TASKS in pauses else len(pauses)} paused"
        parts = [counts, *self._health_errors()]
        if scheduler.problems:
            files = len({problem.file for problem in scheduler.problems})
            parts.append(f"{files} rejected: {str(scheduler.problems[0])[:300]}")
        if upcoming := scheduler.next_due:
            when = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(upcoming[0] // 1000))
            parts.append(f"next: {upcoming[1]} at {when}")
        return "; ".join(parts)
