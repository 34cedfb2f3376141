"""Tells the program what the engine does: events for its hooks, and counts for `status`."""

from __future__ import annotations

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ngnd.core.events import EventListener
from ngnd.core.health import TaskFacts, active_faults, task_health
from ngnd.core.run import MISSED, UNCLAIMED, Outcome, Run, TaskState
from ngnd.core.task import HandlerTarget, Task
from ngnd.core.timing import Instant
from ngnd.embed.callbacks import BackgroundTasks, GuardedCallback
from ngnd.embed.config import ScheduleOptions
from ngnd.embed.types import (
    TaskDefinition,
    TaskEvent,
    TaskRun,
    TaskStatus,
    definition_of,
    error_event,
    event_of,
    to_datetime,
)
from ngnd.engine.state import ScheduledTask
from ngnd.system import clock

log = logging.getLogger("ngnd")

MAX_RECENT_RUNS = 1000  # kept in memory, for `runs()` with no history and no URL


@dataclass(slots=True)
class _RunCounts:
    """What one task has done since the schedule started."""

    last_run_at: Instant | None = None
    last_ok: bool | None = None
    runs: int = 0
    failures: int = 0
    skips: int = 0


class ProgramReporter(EventListener):
    """Calls the program's hooks, `on_error` and `not_found`, and counts runs for `status()`."""

    def __init__(
        self,
        options: ScheduleOptions,
        hooks: Sequence[Callable[..., object]],
        background: BackgroundTasks,
    ) -> None:
        self._registry, self._background = options.registry, background
        self._hooks = [GuardedCallback(hook, background) for hook in hooks]
        self._on_error = GuardedCallback(options.on_error, background) if options.on_error else None
        self._not_found = (
            GuardedCallback(options.not_found, background) if options.not_found else None
        )
        self._counts: defaultdict[str, _RunCounts] = defaultdict(_RunCounts)
        self._last_failed_attempts: dict[int, TaskEvent] = {}  # of fires that will be retried
        self._recent_runs: deque[Run] = deque(maxlen=MAX_RECENT_RUNS)
        self._one_off_keys: set[str] = set()

    def defined(self, task: Task) -> None:
        if task.timing.one_off_times:
            self._one_off_keys.add(task.key)

    def undefined(self, key: str) -> None:
        if key in self._one_off_keys:  # such keys have no end, and are seldom used again
            self._one_off_keys.remove(key)
            self._counts.pop(key, None)

    def started(self, task: Task, run: Run) -> None:
        self._counts[run.task].last_run_at = run.started_at

    def ended(self, task: Task, run: Run, outcome: Outcome, task_state: TaskState) -> None:
        self._recent_runs.append(run)
        counts, ok = self._counts[run.task], run.status == "success"
        if run.status == "skipped":
            counts.skips += run.fires
            level = logging.WARNING if run.skip_reason in (MISSED, UNCLAIMED) else logging.INFO
            log.log(level, "%s skipped: %s (%s)", run.task, run.skip_reason, run.detail or "-")
            return
        previous_attempt = (
            self._last_failed_attempts.pop(run.retry_of, None) if run.retry_of else None
        )
        if not run.retried:
            counts.runs += 1
            counts.last_ok = ok
            if not ok:
                counts.failures += 1
        if ok and not self._hooks:
            return
        if previous_attempt and run.started_at is None:  # the retry never started
            self._notify_hooks(previous_attempt)
        elif ok:
            self._notify_hooks(event_of(run, outcome))
        else:
            self._report_failure(task, run, event_of(run, outcome))

    def _report_failure(self, task: Task, run: Run, event: TaskEvent) -> None:
        if run.retried:
            self._last_failed_attempts[run.fire_id] = event
        if not (self._hooks or self._on_error):  # a failure is never silent
            error = event.raw if isinstance(event.raw, BaseException) else None
            log.error("%s failed (%s): %r", run.task, event.reason, event.detail, exc_info=error)
        self._background.start(self._call_failure_handlers(task, event, final=not run.retried))

    async def _call_failure_handlers(self, task: Task, event: TaskEvent, *, final: bool) -> None:
        target = task.target
        key = target.key if isinstance(target, HandlerTarget) else None
        if self._not_found and key and not self._registry.resolve(key):
            await self._not_found.call_and_log_errors(key, definition_of(task))
        if self._on_error:
            await self._on_error.call_and_log_errors(event, definition_of(task))
        if final:
            self._notify_hooks(event)

    def _notify_hooks(self, event: TaskEvent) -> None:
        for hook in self._hooks:
            self._background.start(hook.call_and_log_errors(event))

    async def report_error(self, key: str | None, detail: str, raw: object = None) -> None:
        """Report an error of the source, an entry or the coordinator."""
        log.warning("%s", detail)
        if self._on_error:
            event = error_event(key, clock.now(), detail, raw)
            await self._on_error.call_and_log_errors(event, TaskDefinition(event.key))

    def report_lost(self, key: str, fire: Instant) -> None:
        """Report a one-off job whose instance has died, and so could not report it."""
        detail = "the instance that ran it has died, so its outcome is unknown"
        log.error("%s was lost: %s", key, detail)
        event = error_event(key, clock.now(), detail)
        event = replace(event, scheduled_for=to_datetime(fire), reason="lost")
        if self._on_error:
            self._background.start(self._on_error.call_and_log_errors(event, TaskDefinition(key)))
        self._notify_hooks(event)

    def recent_runs(
        self, open_runs: Sequence[Run], key: str | None, status: str | None, limit: int
    ) -> list[dict[str, Any]]:
        """The newest of the runs that are open or have ended lately, as rows."""
        runs = {
            run.id: run
            for run in (*self._recent_runs, *open_runs)
            if key in (None, run.task) and status in (None, run.status)
        }
        return [
            {name: getattr(runs[run_id], name) for name in TaskRun.__dataclass_fields__}
            for run_id in sorted(runs, reverse=True)[:limit]
        ]

    def task_status(
        self, scheduled: ScheduledTask, facts: TaskFacts, now: Instant, *, schedule_running: bool
    ) -> TaskStatus:
        task, due = scheduled.task, scheduled.next_due
        counts = self._counts.get(task.key) or _RunCounts()
        return TaskStatus(
            key=task.key,
            enabled=task.enabled,
            expression=task.timing.label,
            timezone=task.timezone,
            next_at=to_datetime(due) if due and schedule_running else None,
            running=any(fire.run.started_at or fire.run.attempt > 1 for fire in scheduled.fires),
            last_run_at=to_datetime(counts.last_run_at) if counts.last_run_at else None,
            last_ok=counts.last_ok,
            runs=counts.runs,
            failures=counts.failures,
            skips=counts.skips,
            state=task_health(facts, now),
            faults=tuple(fault.kind for fault in active_faults(facts, now)),
        )
