"""The facts that core/health.py judges, gathered from a running scheduler."""

from __future__ import annotations

from collections.abc import Container

from ngnd.core.health import Health, TaskFacts, assess_health
from ngnd.core.run import ALL_TASKS
from ngnd.engine.state import ScheduledTask
from ngnd.scheduler.scheduler import Scheduler


def scheduled_task_facts(scheduled: ScheduledTask, paused_keys: Container[str]) -> TaskFacts:
    task = scheduled.task
    return TaskFacts(
        key=task.key,
        enabled=task.enabled,
        failures_in_row=scheduled.task_state.failures,
        paused=task.key in paused_keys or ALL_TASKS in paused_keys,
        running=any(fire.run.status == "running" for fire in scheduled.fires),
    )


def scheduler_health(scheduler: Scheduler) -> Health:
    """Overdue runs are not counted: only the history tells which they are."""
    possibly_failing = [
        scheduled_task_facts(scheduled, scheduler.pauses)
        for scheduled in scheduler.tasks().values()
        if scheduled.task_state.failures
    ]
    return assess_health(possibly_failing, scheduler.problems)
