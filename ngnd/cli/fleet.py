"""Printing the fleet's part of `status` and `kill`."""

from __future__ import annotations

from ngnd.api.fleet import RemoteKill, run_label
from ngnd.api.history import Row
from ngnd.cli.table import Cell, print_heading, print_table
from ngnd.core import words

MAX_OPEN_ROWS = 20
HOST_STYLES = {"up": "green", "silent": "red"}


def print_status(report: Row) -> None:
    now = report["now"]
    hosts: list[list[Cell]] = [
        [
            host["host"],
            (host["state"], HOST_STYLES.get(host["state"])),
            f"ngnd {host['version']}",
            f"heard {words.relative(host['seen_at'], now)}",
            ", ".join(host["labels"]),
        ]
        for host in report["hosts"]
    ]
    open_runs: list[list[Cell]] = [
        [run["task"], run["host"], f"run {run['id']}", _progress(run, now)]
        for run in report["open"][:MAX_OPEN_ROWS]
    ]
    sections = {"Hosts": hosts, f"Open in the fleet ({len(report['open']):,})": open_runs}
    for title, rows in sections.items():
        if rows:
            print_heading(title, "bold")
            print_table([], rows, indent="  ")


def _progress(run: Row, now: int) -> str:
    if run["status"] == "pending":
        return f"waiting: {run['skip_reason']}"
    return f"for {words.run_duration(run, now)}"


def describe_kill(kill: RemoteKill) -> str:
    label = run_label(kill.run)
    if kill.run["silent"]:
        return f"recorded {label} as lost: its host is silent, and will end it if it comes back"
    return f"ended {label}" if kill.ended else f"asked {label} to end, but it is still running"
