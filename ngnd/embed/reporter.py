"""Tells the program what the engine does: events for its hooks, and counts for `status`."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ngnd.core.events import EventListener
from ngnd.core.run import MISSED, UNCLAIMED, Outcome, Run, TaskState
from ngnd.core.task import HandlerTarget, Task
from ngnd.core.timing import Instant
from ngnd.embed.parts import BackgroundTasks, Caller
from ngnd.embed.plan import Plan
from ngnd.embed.types import (
    TaskDefinition,
    TaskEvent,
    TaskStatus,
    definition_of,
    event_of,
    health_error_event,
    moment,
)
from ngnd.engine.state import ScheduledTask
from ngnd.system import clock

log = logging.getLogger("ngnd")


@dataclass(slots=True)
class _Tally:
    last_run_at: Instant | None = None
    last_ok: bool | None = None
    runs: int = 0
    failures: int = 0
    skips: int = 0


class Reporter(EventListener):
    def __init__(
        self, plan: Plan, hooks: Sequence[Callable[..., object]], background_tasks: BackgroundTasks
    ) -> None:
        self._registry, self._background_tasks = plan.registry, background_tasks
        self._hooks = [Caller(hook, background_tasks) for hook in hooks]
        self._on_error = Caller(plan.on_error, background_tasks) if plan.on_error else None
        self._not_found = Caller(plan.not_found, background_tasks) if plan.not_found else None
        self._tallies: defaultdict[str, _Tally] = defaultdict(_Tally)
        self._retrying: dict[int, TaskEvent] = {}  # by fire: its latest failed attempt

    def started(self, task: Task, run: Run) -> None:
        self._tallies[run.task].last_run_at = run.started_at

    def ended(self, task: Task, run: Run, outcome: Outcome, task_state: TaskState) -> None:
        tally, ok = self._tallies[run.task], run.status == "success"
        if run.status == "skipped":
            tally.skips += run.fires
            level = logging.WARNING if run.skip_reason in (MISSED, UNCLAIMED) else logging.INFO
            log.log(level, "%s skipped: %s (%s)", run.task, run.skip_reason, run.detail or "-")
            return
        earlier = self._retrying.pop(run.retry_of, None) if run.retry_of else None
        if not run.retried:
            tally.runs, tally.failures, tally.last_ok = (
                tally.runs + 1,
                tally.failures + (not ok),
                ok,
            )
        if ok and not self._hooks:
            return
        if earlier and run.started_at is None:  # the retry never came, so that one was the last
            self._notify(earlier)
        elif ok:
            self._notify(event_of(run, outcome))
        else:
            self._note_failure(task, run, event_of(run, outcome))

    def _note_failure(self, task: Task, run: Run, event: TaskEvent) -> None:
        if run.retried:
            self._retrying[run.retry_of or run.id] = event
        if not (self._hooks or self._on_error):  # a failure is never silent
            error = event.raw if isinstance(event.raw, BaseException) else None
            log.error("%s failed (%s): %r", run.task, event.reason, event.detail, exc_info=error)
        self._background_tasks.start(self._failed(task, event, final=not run.retried))

    async def _failed(self, task: Task, event: TaskEvent, *, final: bool) -> None:
        target = task.target
        key = target.key if isinstance(target, HandlerTarget) else None
        if self._not_found and key and not self._registry.resolve(key):
            await self._not_found.tell(key, definition_of(task))
        if self._on_error:
            await self._on_error.tell(event, definition_of(task))
        if final:
            self._notify(event)

    def _notify(self, event: TaskEvent) -> None:
        for hook in self._hooks:
            self._background_tasks.start(hook.tell(event))

    async def health_error(self, key: str | None, detail: str, raw: object = None) -> None:
        """Report a fault of the source, an entry or the coordinator."""
        log.warning("%s", detail)
        if self._on_error:
            event = health_error_event(key, clock.now(), detail, raw)
            await self._on_error.tell(event, TaskDefinition(event.key))

    def status(self, scheduled: ScheduledTask, *, going: bool) -> TaskStatus:
        task, due = scheduled.task, scheduled.next_due
        tally = self._tallies.get(task.key) or _Tally()
        return TaskStatus(
            key=task.key,
            enabled=task.enabled,
            expression=task.timing.label,
            timezone=task.timezone,
            next_at=moment(due) if due and going else None,
            running=any(fire.run.started_at or fire.run.attempt > 1 for fire in scheduled.fires),
            last_run_at=moment(tally.last_run_at) if tally.last_run_at else None,
            last_ok=tally.last_ok,
            runs=tally.runs,
            failures=tally.failures,
            skips=tally.skips,
        )
