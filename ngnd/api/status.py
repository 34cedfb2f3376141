"""How a scheduler and its tasks are doing, for `ngn status` and the dashboard."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from ngnd.api.client import ControlClient, DaemonDownError
from ngnd.api.history import History, Row
from ngnd.api.messages import StatusRequest
from ngnd.api.task_states import TaskStates
from ngnd.core.faults import FAILING, OVERDUE
from ngnd.core.health import Health, assess_health, describe_fault
from ngnd.core.locations import Locations
from ngnd.core.problem import SOURCE_KEY, Problem, RefusedError

STATUS_TIMEOUT_S = 10


class SchedulerState(NamedTuple):
    """Whether a scheduler is running, and what it says of itself."""

    condition: Literal["running", "on_demand", "unresponsive", "crashed", "stopped"]
    details: Row  # pid, host, executor, started_at and version; empty if it is stopped
    health_errors: Sequence[str] = ()
    control_error: str | None = None  # why this caller cannot send it requests

    @property
    def is_up(self) -> bool:
        return self.condition in ("running", "on_demand")

    @property
    def fault(self) -> str | None:
        """Why nothing is being scheduled."""
        pid = self.details.get("pid")
        return {
            "running": None,
            "on_demand": "the scheduler was started only for run:once, and schedules nothing",
            "unresponsive": f"the scheduler (pid {pid}) does not answer",
            "crashed": f"the scheduler is not running: pid {pid} has died",
            "stopped": "the scheduler is not running",
        }[self.condition]


def scheduler_state(
    locations: Locations,
    get_history: Callable[[], History | None],
    timeout_s: float = STATUS_TIMEOUT_S,
) -> SchedulerState:
    """Ask the scheduler. If it does not answer, or may not be asked, go by the history."""
    try:
        reply = ControlClient(locations.socket).send(StatusRequest(), timeout_s)
    except DaemonDownError as error:
        state = recorded_state(get_history(), str(error))
        return state._replace(condition="unresponsive") if state.is_up else state
    except RefusedError as error:  # the caller may not use the socket
        state = recorded_state(get_history(), str(error))
    else:
        details = reply.to_wire()
        del details["troubles"]
        if reply.schedule is False:
            return SchedulerState("on_demand", details, reply.health_errors)
        return SchedulerState("running", details, reply.health_errors)
    if state.is_up:
        with contextlib.suppress(OSError):
            return state._replace(health_errors=_read_health_errors(locations.health_errors))
    return state


def _read_health_errors(path: str) -> list[str]:
    try:
        with open(path) as file:
            return file.read().splitlines()
    except PermissionError:  # they can name any task
        return (
            ["the scheduler has a health error, which only root and adm can read"]
            if os.path.getsize(path)
            else []
        )


def recorded_state(history: History | None, control_error: str) -> SchedulerState:
    """The scheduler's state as far as the history can tell, which is not whether it answers."""
    row = history.daemon() if history else None
    if row is None:
        return SchedulerState("stopped", {}, (), control_error)
    is_alive = row.pop("alive")
    return SchedulerState("running" if is_alive else "crashed", row, (), control_error)


class StatusReport:
    """The health of a scheduler and its tasks, with the rows that it was decided from.

    Make it, and read its tasks, within one snapshot of the history.
    """

    def __init__(
        self,
        history: History | None,
        scheduler: SchedulerState,
        now: int,
        more_errors: Sequence[str] = (),
    ) -> None:
        self._history = history
        self.scheduler = scheduler
        self.task_count, self.disabled_count = history.task_counts() if history else (0, 0)
        self.states = TaskStates(history, now)
        self.pauses = history.pauses(now) if history else []
        self.health: Health = assess_health(
            self.states.possibly_faulty,
            history.problems() if history else [],
            now,
            errors=[*scheduler.health_errors, *more_errors],
            scheduler_fault=scheduler.fault,
        )
        self.problems: list[Problem] = self.health.problems
        self.faults = self.health.tasks_by_fault()
        overdue_tasks = self.faults.get(OVERDUE, {})
        open_runs = history.open_runs() if history else []
        for run in open_runs:
            fault = overdue_tasks.get(run["task"])
            run["overdue"] = fault is not None and run["id"] <= (fault.run_id or 0)
        self.running = [run for run in open_runs if run["status"] == "running"]
        self.pending = [run for run in open_runs if run["status"] == "pending"]
        self.overdue = [run for run in open_runs if run["overdue"]]
        self.retrying_count = len({run["task"] for run in open_runs if run["attempt"] > 1})

    def tasks_with(self, kind: str, limit: int | None = None) -> list[Row]:
        """The rows of the tasks that are listed under a kind of fault, the latest to run first."""
        if self._history is None:
            return []
        rows = map(self._history.task, itertools.islice(self.faults.get(kind, ()), limit))
        return [self.states.annotate(row) for row in rows if row]

    def causes(self, failing_tasks: Sequence[Row]) -> Iterator[str]:
        """A sentence for each fault."""
        if self.health.scheduler_fault:
            yield self.health.scheduler_fault
        yield from self.health.errors
        for problem in self.problems:
            what = "a source fails" if problem.key == SOURCE_KEY else "a definition is rejected"
            yield f"{what}: {problem}"
        for task in failing_tasks:
            name = failed_run_name(task)
            where = f"run {name}" if name else "on another host"
            yield f"the latest fire of {task['key']} failed ({where})"
        for run in self.overdue:
            yield f"run {run['id']} of {run['task']} has outlasted its next fire"
        for kind, faults in self.faults.items():
            if kind not in (FAILING, OVERDUE):
                for key, fault in faults.items():
                    yield f"{key} is {kind}: {describe_fault(fault, self.states.now)}"


def failed_on_this_host(task: Row) -> bool:
    """In a fleet, `failures_in_row` counts every host's fires, but the last run is this host's."""
    return bool(task["last_status"] == "failure")


def failed_run_name(task: Row) -> str | None:
    """How to name a failing task's latest run in a command. None if it is not known here."""
    if run := task.get("fleet_run"):
        return str(run["ref"])
    return str(task["last_run_id"]) if failed_on_this_host(task) else None
