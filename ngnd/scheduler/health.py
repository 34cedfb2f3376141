"""The facts that core/health.py judges, gathered from a running scheduler."""

from __future__ import annotations

from collections.abc import Container

from ngnd.core.health import Health, TaskFacts, assess_health
from ngnd.core.run import ALL_TASKS
from ngnd.engine.state import ScheduledTask
from ngnd.scheduler.scheduler import Scheduler


def scheduled_task_facts(scheduled: ScheduledTask, paused_keys: Container[str]) -> TaskFacts:
    task = scheduled.task
    runs = [fire.run for fire in scheduled.fires if not fire.run.over]
    return TaskFacts(
        key=task.key,
        enabled=task.enabled,
        failures_in_row=scheduled.task_state.failures,
        paused=task.key in paused_keys or ALL_TASKS in paused_keys,
        running=any(run.status == "running" for run in runs),
        retrying=any(run.attempt > 1 for run in runs),
        faults=scheduled.task_state.faults,
    )


def scheduler_health(scheduler: Scheduler, now: int) -> Health:
    possibly_faulty = [
        scheduled_task_facts(scheduled, scheduler.pauses)
        for scheduled in scheduler.tasks().values()
        if _may_have_fault(scheduled, now)
    ]
    return assess_health(possibly_faulty, scheduler.problems, now, errors=scheduler.health_errors())


def _may_have_fault(scheduled: ScheduledTask, now: int) -> bool:
    state = scheduled.task_state
    if state.failures:
        return True
    return bool(state.faults) and any(fault.at <= now for fault in state.faults)
