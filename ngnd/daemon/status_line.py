"""What `systemctl status` shows of the scheduler, and the watchdog."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence

from ngnd.core import words
from ngnd.core.events import EventListener
from ngnd.core.faults import FAILING, Fault
from ngnd.core.problem import SOURCE_KEY
from ngnd.core.run import ALL_TASKS, Outcome, Run, TaskState
from ngnd.core.task import Task
from ngnd.scheduler.health import scheduler_health
from ngnd.scheduler.scheduler import Scheduler
from ngnd.system import clock, service
from ngnd.system.local_time import format_local_time

SEND_DELAY_S = 0.2  # so that a burst of changes gives one line
MIN_INTERVAL_S = 5.0  # between two lines that runs cause
MAX_PROBLEM_CHARS = 300


class StatusLine(EventListener):
    """Keeps systemd's one-line status of the service up to date, and pings its watchdog."""

    def __init__(self, scheduler: Scheduler, health_errors: Callable[[], Sequence[str]]) -> None:
        self._scheduler = scheduler
        self._health_errors = health_errors
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._sent_at = 0.0

    def ready(self) -> None:
        service.notify(READY=1, STATUS=self.text())
        if period_s := service.watchdog_period():
            self._loop.call_later(period_s, self._ping_watchdog, period_s)

    def _ping_watchdog(self, period_s: float) -> None:
        service.notify(WATCHDOG=1, STATUS=self.text())
        self._loop.call_later(period_s, self._ping_watchdog, period_s)

    def started(self, task: Task, run: Run) -> None:
        self.send_soon()

    def ended(self, task: Task, run: Run, outcome: Outcome, task_state: TaskState) -> None:
        self.send_soon()

    def fault_raised(self, task: Task, fault: Fault) -> None:
        self.send_soon()

    def fault_cleared(self, task: Task, fault: Fault) -> None:
        self.send_soon()

    def acknowledged(self, task: Task, faults: Sequence[Fault]) -> None:
        self._sent_at = 0.0  # whoever did it may look at once
        if self._timer and self._timer.when() > self._loop.time() + SEND_DELAY_S:
            self._timer.cancel()
            self._timer = None
        self.send_soon()

    def send_soon(self) -> None:
        if self._timer is None:
            when = max(self._loop.time() + SEND_DELAY_S, self._sent_at + MIN_INTERVAL_S)
            self._timer = self._loop.call_at(when, self.send)

    def send(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        self._sent_at = self._loop.time()
        service.notify(STATUS=self.text())

    def text(self) -> str:
        scheduler = self._scheduler
        health = scheduler_health(scheduler, clock.now())
        task_count = len(scheduler.tasks())
        open_runs = scheduler.open_runs()
        running = sum(run.status == "running" for run in open_runs)
        counts = [
            "1 task" if task_count == 1 else f"{task_count} tasks",
            f"{running} running",
        ]
        for kind, tasks in health.tasks_by_fault().items():
            if tasks or kind == FAILING:
                counts.append(f"{len(tasks)} {kind}")
        if retrying := len({run.task for run in open_runs if run.attempt > 1}):
            counts.append(f"{retrying} retrying")
        if pauses := scheduler.pauses:
            counts.append("all paused" if ALL_TASKS in pauses else f"{len(pauses)} paused")
        parts = [", ".join(counts), *self._health_errors()]
        if health.failing_sources:
            first = next(problem for problem in health.problems if problem.key == SOURCE_KEY)
            sources = words.count(health.failing_sources, "failing source")
            parts.append(f"{sources}: {str(first)[:MAX_PROBLEM_CHARS]}")
        if health.rejected_definitions:
            first = next(problem for problem in health.problems if problem.key != SOURCE_KEY)
            rejected = f"{health.rejected_definitions} rejected"
            parts.append(f"{rejected}: {str(first)[:MAX_PROBLEM_CHARS]}")
        if upcoming := scheduler.next_due:
            when = format_local_time(upcoming[0], "%Y-%m-%d %H:%M:%S %Z")
            parts.append(f"next: {upcoming[1]} at {when}")
        return "; ".join(parts)
