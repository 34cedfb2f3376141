"""Reading a fleet's state from its coordinator, and ending runs on other hosts."""

from __future__ import annotations

import contextlib
import time
from typing import NamedTuple

from ngnd.api.database import DatabaseError, open_history
from ngnd.api.history import Row
from ngnd.core import words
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
        return client.runs(task=task, status=status, since=since, until=until, limit=limit)


def runs_at(url: str, *, task: str | None, status: str | None, limit: int) -> list[Row]:
    """For a program, which has its coordinator's URL but no settings."""
    with contextlib.closing(FleetClient(url)) as client:
        return client.runs(task=task, status=status, limit=limit)


def status(settings: Settings) -> Row:
    """The `fleet` object of `ngn status --json`."""
    with _connect(settings) as client:
        try:
            report = client.status()
        except RefusedError as error:
            return {"now": None, "hosts": [], "open": [], "failing": [], "troubles": [str(error)]}
    removed = _removed_task_keys(settings)
    report["failing"] = [run for run in report["failing"] if run["task"] not in removed]
    errors = [f"the latest fire of {run_label(run)} failed" for run in report["failing"]]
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


def _removed_task_keys(settings: Settings) -> set[str]:
    """The shared tables outlive a definition, so this host's history says which are gone."""
    with contextlib.suppress(DatabaseError, OSError, RefusedError):
        if history := open_history(settings.db_path):
            with contextlib.closing(history):
                return history.removed_task_keys()
    return set()


def run_label(run: Row) -> str:
    return f"{run['task']} (run {run['id']} on {run['host']})"


def kill(settings: Settings, task: str) -> list[RemoteKill]:
    return kill_at(_url(settings), task)


def kill_at(url: str, task: str) -> list[RemoteKill]:
    """End a task's runs on every host, and wait a while for them to end."""
    with contextlib.closing(FleetClient(url)) as client:
        open_runs = client.holds(task)
        if not open_runs:
            return []
        client.kill(task)
        remaining = {run["scheduled_for"] for run in open_runs}
        deadline = time.monotonic() + KILL_TIMEOUT_S
        while True:
            remaining &= {run["scheduled_for"] for run in client.holds(task)}
            if not remaining or time.monotonic() > deadline:
                break
            time.sleep(KILL_POLL_S)
    return [RemoteKill(run, ended=run["scheduled_for"] not in remaining) for run in open_runs]
