"""Whether all is well: the one answer behind every status report.

`ngn status`, `ngn list`, the `systemctl status` line, the metrics, `Schedule.status()` and the
dashboard each gather facts, from the history or from the engine, and leave the judgement to this
module.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, get_args

from ngnd.core import words
from ngnd.core.faults import BEHIND, FAILING, OVERDUE, REJECTED, STALE, Fault, rejection_line
from ngnd.core.problem import SOURCE_KEY, Problem
from ngnd.core.units import format_duration

TaskHealth = Literal[
    "disabled", "rejected", "failing", "behind", "stale", "paused", "retrying", "running", "ok"
]
TASK_STATES: tuple[TaskHealth, ...] = get_args(TaskHealth)  # the first that applies is the state
FAULT_STATES = (REJECTED, FAILING, BEHIND, STALE)

_FAILURE = Fault(FAILING, since=0, at=0)


class TaskFacts(NamedTuple):
    """What a task's state is decided from."""

    key: str
    enabled: bool
    failures_in_row: int
    paused: bool = False
    running: bool = False
    retrying: bool = False  # an attempt after the first is waiting or running
    faults: Sequence[Fault] = ()


def present_faults(task: TaskFacts, now: int) -> list[Fault]:
    """The faults that have taken effect, acknowledged or not, the most serious first."""
    if not task.enabled:
        return []
    faults = [fault for fault in task.faults if fault.at <= now]
    if task.failures_in_row > 0 and all(fault.kind != FAILING for fault in faults):
        faults.append(_FAILURE)
    return sorted(faults, key=_rank)


def _rank(fault: Fault) -> int:
    return FAULT_STATES.index(fault.kind) if fault.kind in FAULT_STATES else len(FAULT_STATES)


def active_faults(task: TaskFacts, now: int) -> list[Fault]:
    """The present faults that nobody has acknowledged. Any one makes `ngn status` fail."""
    return [fault for fault in present_faults(task, now) if not fault.is_acknowledged]


def task_health(task: TaskFacts, now: int) -> TaskHealth:
    """The first state that applies."""
    applies = {fault.kind: True for fault in active_faults(task, now)} | {
        "disabled": not task.enabled,
        "paused": task.paused,
        "retrying": task.retrying,
        "running": task.running,
    }
    return next((state for state in TASK_STATES if applies.get(state)), "ok")


class Health(NamedTuple):
    """Every fault of one scheduler and its tasks."""

    faults: dict[str, list[Fault]]  # the active ones, by task key, in the order given
    acknowledged: dict[str, list[Fault]]
    problems: list[Problem]  # with sources and definitions, less those that are acknowledged
    errors: Sequence[str]  # such as a history that cannot be written
    scheduler_fault: str | None  # why nothing is being scheduled

    @property
    def ok(self) -> bool:
        return not (self.faults or self.problems or self.errors or self.scheduler_fault)

    @property
    def rejected_definitions(self) -> int:
        """A definition with several mistakes counts once."""
        return len({(each.file, each.key) for each in self.problems if each.key != SOURCE_KEY})

    @property
    def failing_sources(self) -> int:
        return len({each.file for each in self.problems if each.key == SOURCE_KEY})

    def tasks_by_fault(self) -> dict[str, dict[str, Fault]]:
        """What a report lists: by kind of fault and then by task key, without the rejections.

        Of `failing`, `behind` and `stale` a task is under the first alone, as the others follow
        from it. The kinds that are states come first, even if no task has them.
        """
        by_kind: dict[str, dict[str, Fault]] = {FAILING: {}, BEHIND: {}, STALE: {}}
        for key, faults in self.faults.items():
            states = [fault for fault in faults if fault.kind in (FAILING, BEHIND, STALE)]
            others = [fault for fault in faults if fault.kind not in FAULT_STATES]
            for fault in states[:1] + others:
                by_kind.setdefault(fault.kind, {})[key] = fault
        return by_kind


def assess_health(
    tasks: Iterable[TaskFacts],
    problems: Iterable[Problem],
    now: int,
    *,
    errors: Sequence[str] = (),
    scheduler_fault: str | None = None,
) -> Health:
    """Sort out the faults. For speed, `tasks` may leave out those that can have none."""
    active: dict[str, list[Fault]] = {}
    acknowledged: dict[str, list[Fault]] = {}
    for task in tasks:
        for fault in present_faults(task, now):
            group = acknowledged if fault.is_acknowledged else active
            group.setdefault(task.key, []).append(fault)
    # One mistake in a file can hold back several tasks, and each must be acknowledged.
    accepted = _rejection_lines(acknowledged) - _rejection_lines(active)
    open_problems = [problem for problem in problems if rejection_line(problem) not in accepted]
    return Health(active, acknowledged, open_problems, errors, scheduler_fault)


def _rejection_lines(faults_by_task: dict[str, list[Fault]]) -> set[str]:
    return {
        line
        for faults in faults_by_task.values()
        for fault in faults
        if fault.kind == REJECTED
        for line in fault.detail.split("\n")
    }


def describe_fault(fault: Fault, now: int) -> str:
    """What is wrong, in words that follow the task's key and the fault's kind."""
    if fault.kind == BEHIND and fault.fires:
        dropped = (
            f"{fault.fires:,} fires were dropped, the first"
            if fault.fires > 1
            else "a fire was dropped"
        )
        return f"{dropped} {words.relative(fault.since, now)} ({fault.detail})"
    if fault.kind == STALE:
        waited, limit = now - fault.since, fault.at - fault.since
        return (
            f"no success for {words.short_duration(waited)}; the limit is {format_duration(limit)}"
        )
    if fault.kind == OVERDUE:
        return f"run {fault.run_id} has outlasted its next fire"
    return fault.detail


def describe_acknowledgement(faults: Sequence[Fault], now: int) -> str:
    """Which of a task's faults were acknowledged, and when and why the latest was."""
    latest = max(faults, key=lambda fault: fault.acked_at or 0)
    text = f"{', '.join(fault.kind for fault in faults)}, {words.relative(latest.acked_at, now)}"
    return f"{text}: {latest.ack_reason}" if latest.ack_reason else text
