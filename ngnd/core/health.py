"""Whether all is well: the one answer behind every status report.

`ngn status`, the `systemctl status` line, the metrics, `Schedule.status()` and the dashboard each
gather facts, from the history or from the engine, and leave the judgement to this module.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from ngnd.core.problem import SOURCE_KEY, Problem

TaskHealth = Literal["disabled", "failing", "paused", "running", "ok"]


class TaskFacts(NamedTuple):
    """What a task's state is decided from."""

    key: str
    enabled: bool
    failures_in_row: int
    paused: bool = False
    running: bool = False


def task_health(task: TaskFacts) -> TaskHealth:
    """The first state that applies. Faults come before `paused` and `running`."""
    if not task.enabled:
        return "disabled"
    if task.failures_in_row > 0:
        return "failing"
    if task.paused:
        return "paused"
    if task.running:
        return "running"
    return "ok"


class Health(NamedTuple):
    """Every fault of one scheduler and its tasks."""

    failing_tasks: list[str]  # keys, in the order given
    rejected_definitions: int  # a definition with several mistakes counts once
    failing_sources: int
    overdue_runs: int  # runs that have outlasted their task's next fire
    errors: Sequence[str]  # such as a history that cannot be written
    scheduler_fault: str | None  # why nothing is being scheduled

    @property
    def ok(self) -> bool:
        return not (
            self.failing_tasks
            or self.rejected_definitions
            or self.failing_sources
            or self.overdue_runs
            or self.errors
            or self.scheduler_fault
        )


def assess_health(
    tasks: Iterable[TaskFacts],
    problems: Iterable[Problem],
    *,
    overdue_runs: int = 0,
    errors: Sequence[str] = (),
    scheduler_fault: str | None = None,
) -> Health:
    """Count the faults. For speed, `tasks` may leave out those whose latest fire did not fail."""
    origins = {(problem.file, problem.key) for problem in problems}
    failing_sources = sum(key == SOURCE_KEY for _, key in origins)
    return Health(
        failing_tasks=[task.key for task in tasks if task_health(task) == "failing"],
        rejected_definitions=len(origins) - failing_sources,
        failing_sources=failing_sources,
        overdue_runs=overdue_runs,
        errors=errors,
        scheduler_fault=scheduler_fault,
    )
