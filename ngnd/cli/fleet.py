"""The fleet's part of `runs`, `status` and `kill`."""

from __future__ import annotations

import contextlib
import sqlite3
import time
from typing import Any

from ngnd.cli.table import Cell, print_heading, print_table
from ngnd.core import words
from ngnd.core.problem import RefusedError
from ngnd.core.settings import Settings
from ngnd.fleet.client import FleetClient
from ngnd.fleet.links import Row
from ngnd.system.sqlite import open_readonly

MOST = 20  # rows of a section
KILL_WAIT = 15  # seconds: a host hears within one, and TERM gets ten by default
STYLES = {"up": "green", "silent": "red"}


def _console(settings: Settings) -> contextlib.closing[FleetClient]:
    if not settings.coordinator:
        raise RefusedError(f"there is no fleet; set coordinator in {settings.locations.settings}")
    return contextlib.closing(FleetClient(settings.coordinator))


def runs(settings: Settings, **wanted: Any) -> list[Row]:
    with _console(settings) as console:
        return console.runs(**wanted)


def status(settings: Settings) -> Row:
    with _console(settings) as console:
        try:
            report = console.status()
        except RefusedError as error:
            return {"now": None, "hosts": [], "open": [], "failing": [], "troubles": [str(error)]}
    gone = _removed_keys(settings)
    report["failing"] = [run for run in report["failing"] if run["task"] not in gone]
    health_errors = [f"the latest fire of {_name(run)} failed" for run in report["failing"]]
    for run in report["open"]:
        if run["silent"] and run["status"] == "running":
            until = run["hold_until"] and words.relative(run["hold_until"], report["now"])
            ends = f"times out {until}" if until else "has no timeout"
            health_errors.append(
                f"{_name(run)} is held by a silent host, and {ends}; ngn kill frees it"
            )
    if not any(host["alive"] for host in report["hosts"]):
        health_errors.append("no host of the fleet is up")
    return report | {"troubles": health_errors}


def _removed_keys(settings: Settings) -> set[str]:
    """The shared tables outlive a definition, so this host's history says which are gone."""
    with (
        contextlib.suppress(sqlite3.Error),
        contextlib.closing(open_readonly(settings.db_path)) as db,
    ):
        return {key for (key,) in db.execute("SELECT key FROM tasks WHERE NOT defined")}
    return set()


def _name(run: Row) -> str:
    return f"{run['task']} (run {run['id']} on {run['host']})"


def print_status(report: Row) -> None:
    now = report["now"]
    hosts: list[list[Cell]] = [
        [
            host["host"],
            (host["state"], STYLES.get(host["state"])),
            f"ngnd {host['version']}",
            f"heard {words.relative(host['seen_at'], now)}",
        ]
        for host in report["hosts"]
    ]
    going: list[list[Cell]] = [
        [run["task"], run["host"], f"run {run['id']}", _progress(run, now)]
        for run in report["open"][:MOST]
    ]
    for title, rows in (("Hosts", hosts), (f"Open in the fleet ({len(report['open']):,})", going)):
        if rows:
            print_heading(title, "bold")
            print_table([], rows, indent="  ")


def _progress(run: Row, now: int) -> str:
    if run["status"] == "pending":
        return f"waiting: {run['skip_reason']}"
    return f"for {words.took(run, now)}"


def kill(settings: Settings, task: str) -> list[str]:
    """End a task's runs on every host, and say what became of each."""
    with _console(settings) as console:
        if not (holds := console.holds(task)):
            return []
        console.kill(task)
        left, deadline = {run["scheduled_for"] for run in holds}, time.monotonic() + KILL_WAIT
        while left := left & {run["scheduled_for"] for run in console.holds(task)}:
            if time.monotonic() > deadline:
                break
            time.sleep(0.1)
    return [_fate(run, ended=run["scheduled_for"] not in left) for run in holds]


def _fate(run: Row, *, ended: bool) -> str:
    if run["silent"]:
        return f"gave up {_name(run)} as lost: its host is silent, and will end it if it comes back"
    return f"ended {_name(run)}" if ended else f"asked for the end of {_name(run)}, which goes on"
