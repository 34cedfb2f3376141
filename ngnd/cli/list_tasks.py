"""ngn list"""

from __future__ import annotations

import argparse
from functools import cache

from ngnd.cli.defined import Defined
from ngnd.cli.history import Reader
from ngnd.cli.table import Cell, print_table
from ngnd.cli.terminal import STATUS_STYLES, add_json_flag, print_json, remark
from ngnd.core import words
from ngnd.store import queries
from ngnd.store.queries import Row

TABLE_COLUMNS = "key, enabled, schedule, timezone, next_at, last_status, last_ended_at"


def configure(parser: argparse.ArgumentParser) -> None:
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    reader = Reader(args.root)
    defined = Defined(reader)
    tasks = defined.all("*" if args.json else TABLE_COLUMNS)
    paused = {row["task"] for row in defined.pauses}
    open_runs = queries.open_runs(reader.db, reader.now) if defined.live else []
    running = {run["task"] for run in open_runs if run["status"] == "running"}
    for task in tasks:
        task.pop("shown", None)
        task["enabled"] = bool(task["enabled"])
        task["paused"] = task["key"] in paused or "*" in paused
        task["running"] = task["key"] in running
    if args.json:
        print_json(tasks)
    elif tasks:
        _print_tasks(tasks, reader.now)
        defined.remark_if_down()
    else:
        remark(f"no tasks in {reader.place.definitions}")
    if defined.problems:
        errors = words.count(len(defined.problems), "error")
        remark(f"{errors} in definitions or sources; see: {reader.command('check')}")
    return 0


def _print_tasks(tasks: list[Row], now: int) -> None:
    schedule = cache(words.schedule)
    relative = cache(lambda at: words.relative(at, now))
    rows = [
        (
            task["key"],
            schedule(task["schedule"], task["timezone"]),
            _held(task) or relative(task["next_at"]),
            *_last(task, relative(task["last_ended_at"])),
        )
        for task in tasks
    ]
    print_table(["TASK", "SCHEDULE", "NEXT", "LAST", "ENDED"], rows, squeeze=(1, 0))


def _held(task: Row) -> Cell | None:
    if not task["enabled"]:
        return "disabled", "dim"
    return ("paused", "yellow") if task["paused"] else None


def _last(task: Row, ended: str) -> tuple[Cell, Cell]:
    if task["running"]:
        return ("running", STATUS_STYLES["running"]), "-"
    return (task["last_status"] or "-", STATUS_STYLES.get(task["last_status"])), ended
