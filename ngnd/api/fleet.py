"""Reading a fleet's state from its coordinator, and ending runs on other hosts."""

from __future__ import annotations

import contextlib
import time
from typing import NamedTuple

from ngnd.api.definitions import fire_after
from ngnd.api.fleet_view import run_reference
from ngnd.api.history import History, Row
from ngnd.core import words
from ngnd.core.fleet import shared_behind_fault
from ngnd.core.health import describe_fault
from ngnd.core.problem import RefusedError
from ngnd.core.settings import Settings
from ngnd.fleet.client import FleetClient

KILL_TIMEOUT_S = 15  # a host hears within one second, and TERM gets ten by default
KILL_POLL_S = 0.1


class RemoteKill(NamedTuple):
    """A run on any host that was asked to end, and whether it did."""

    run: Row
    ended: bool


def _connect(settings: Settings) -> contextlib.closing[FleetClient]:
    return contextlib.closing(FleetClient(_url(settings)))


def _url(settings: Settings) -> str:
    if not settings.coordinator:
        raise RefusedError(f"there is no fleet; set coordinator in {settings.locations.settings}")
    return settings.coordinator


def runs(
    settings: Settings,
    *,
    task: str | None,
    status: str | None,
    since: int | None,
    until: int | None = None,
    limit: int,
) -> list[Row]:
    with _connect(settings) as client:
        fires = client.runs(task=task, status=status, since=since, until=until, limit=limit)
    return [fire | {"ref": run_reference(fire)} for fire in fires]


def runs_at(url: str, *, task: str | None, status: str | None, limit: int) -> list[Row]:
    """For a program, which has its coordinator's URL but no settings."""
    with contextlib.closing(FleetClient(url)) as client:
        return client.runs(task=task, status=status, limit=limit)


def status(settings: Settings, history: History | None, *, scheduler_is_up: bool) -> Row:
    """The `fleet` object of `ngn status --json`.

    A scheduler that is up has put the fleet's dropped fires in its own history, which reports them.
    """
    with _connect(settings) as client:
        try:
            report = client.status()
            report["behind"] = _behind(client, history, report["now"]) if history else []
        except RefusedError as error:
            lists: Row = {name: [] for name in ("hosts", "open", "failing", "behind")}
            return {"now": None, **lists, "troubles": [str(error)]}
    # The shared tables outlive a definition, so this host's history says which are gone.
    removed = history.removed_task_keys() if history else set()
    report["failing"] = [run for run in report["failing"] if run["task"] not in removed]
    errors = [f"the latest fire of {run_label(run)} failed" for run in report["failing"]]
    if not scheduler_is_up:
        errors += [f"{each['task']} is behind: {each['detail']}" for each in report["behind"]]
    for run in report["open"]:
        if run["silent"] and run["status"] == "running":
            timeout = "has no timeout"
            if run["hold_until"]:
                timeout = f"times out {words.relative(run['hold_until'], report['now'])}"
            errors.append(
                f"{run_label(run)} is held by a silent host, and {timeout}; ngn kill frees it"
            )
    if not any(host["alive"] for host in report["hosts"]):
        errors.append("no host of the fleet is up")
    return report | {"troubles": errors}


def _behind(client: FleetClient, history: History, now: int) -> list[Row]:
    tasks = {task["key"]: task for task in history.tasks() if task["enabled"]}
    behind = []
    for state in client.task_states([key for key, task in tasks.items() if not task["each_host"]]):
        if drops := state.drops:
            timed_by = (drops.upstream_skip_reason and drops.upstream) or state.key
            next_fire = fire_after(tasks.get(timed_by, tasks[state.key]), drops.latest)
            fault = shared_behind_fault(state, next_fire, jitter=0)
            if fault.is_active(now):
                detail = describe_fault(fault, now)
                behind.append({"task": state.key, "fires": fault.fires, "detail": detail})
    return sorted(behind, key=lambda each: each["task"])


def run_label(run: Row) -> str:
    return f"{run['task']} (run {run['id']} on {run['host']})"


def kill(settings: Settings, task: str, fire: int | None = None) -> list[RemoteKill]:
    return kill_at(_url(settings), task, fire)


def kill_at(url: str, task: str, fire: int | None = None) -> list[RemoteKill]:
    """End a task's runs on every host, or that of one fire, and wait a while for them to end."""
    with contextlib.closing(FleetClient(url)) as client:
        open_runs = [run for run in client.holds(task) if fire in (None, run["scheduled_for"])]
        if not open_runs:
            return []
        client.kill(task, fire)
        remaining = {run["scheduled_for"] for run in open_runs}
        deadline = time.monotonic() + KILL_TIMEOUT_S
        while True:
            remaining &= {run["scheduled_for"] for run in client.holds(task)}
            if not remaining or time.monotonic() > deadline:
                break
            time.sleep(KILL_POLL_S)
    return [RemoteKill(run, ended=run["scheduled_for"] not in remaining) for run in open_runs]
