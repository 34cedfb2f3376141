"""ngn list"""

from __future__ import annotations

import argparse
import gc
import json
import sqlite3
import sys
from collections.abc import Collection
from functools import cache
from operator import itemgetter
from typing import Any

from ngnd.cli.defined import Defined
from ngnd.cli.history import Reader
from ngnd.cli.table import Cell, print_columns
from ngnd.cli.terminal import STATUS_STYLES, add_json_flag, print_json, remark
from ngnd.core import words
from ngnd.store import queries

COLUMNS = ("key", "schedule", "timezone", "enabled", "next_at", "last_status", "last_ended_at")
LISTED = "FROM tasks WHERE defined ORDER BY key"


def configure(parser: argparse.ArgumentParser) -> None:
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    gc.disable()  # rows hold no cycles, and looking for some would be a fifth of the time
    reader = Reader(args.root)
    defined = Defined(reader)
    paused = {row["task"] for row in defined.pauses}
    open_runs = queries.open_runs(reader.db, reader.now) if defined.live else []
    running = {run["task"] for run in open_runs if run["status"] == "running"}
    if args.json and defined.live:
        _print_history_as_json(reader.db, paused, running)
    elif args.json:
        print_json([_as_object(task, paused) for task in defined.all()])
    elif rows := _rows(reader, defined):
        _print_tasks(rows, paused, running, reader.now)
        defined.remark_if_down()
    else:
        remark(f"no tasks in {reader.locations.definitions}")
    if defined.problems:
        errors = words.count(len(defined.problems), "error")
        remark(f"{errors} in definitions or sources; see: {reader.command('check')}")
    return 0


def _as_object(task: queries.Row, paused: Collection[str]) -> queries.Row:
    task.pop("shown", None)
    is_paused = task["key"] in paused or "*" in paused
    return task | {"enabled": bool(task["enabled"]), "paused": is_paused, "running": False}


def _print_history_as_json(
    db: sqlite3.Connection, paused: Collection[str], running: Collection[str]
) -> None:
    """The same objects, written by SQLite in a third of the time."""
    among = "key IN (SELECT value FROM json_each(?))"
    flags = {"enabled": "enabled", "paused": f"? OR {among}", "running": among}
    parts = {name: name for name, *_ in db.execute("SELECT * FROM tasks LIMIT 0").description}
    for name, test in flags.items():
        parts[name] = f"CASE WHEN {test} THEN json('true') ELSE json('false') END"
    pairs = ", ".join(f"'{name}', {value}" for name, value in parts.items())
    arguments = "*" in paused, json.dumps([*paused]), json.dumps([*running])
    rows = db.execute(f"SELECT json_object({pairs}) {LISTED}", arguments)
    objects = [text if text.isascii() else json.dumps(json.loads(text)) for (text,) in rows]
    if sys.stdout.isatty():
        print_json([*map(json.loads, objects)])
    else:
        print("[", ",".join(objects), "]", sep="")


def _rows(reader: Reader, defined: Defined) -> list[tuple[Any, ...]]:
    if defined.live:
        return reader.db.execute(f"SELECT {', '.join(COLUMNS)} {LISTED}").fetchall()
    return [*map(itemgetter(*COLUMNS), defined.all())]


def _print_tasks(
    rows: list[tuple[Any, ...]], paused: Collection[str], running: Collection[str], now: int
) -> None:
    keys, schedules, zones, enabled, next_at, statuses, ended_at = (
        [*map(itemgetter(index), rows)] for index in range(len(COLUMNS))
    )
    relative = cache(lambda at: words.relative(at, now))
    status = cache(lambda name: (name, STATUS_STYLES.get(name)) if name else "-")
    coming: list[Cell] = [*map(relative, next_at)]
    last: list[Cell] = [*map(status, statuses)]
    ended = [*map(relative, ended_at)]
    for index, key in enumerate(keys):
        if not enabled[index]:
            coming[index] = "disabled", "dim"
        elif key in paused or "*" in paused:
            coming[index] = "paused", "yellow"
        if key in running:
            last[index], ended[index] = status("running"), "-"
    cells = keys, map(cache(words.schedule), schedules, zones), coming, last, ended
    print_columns(["TASK", "SCHEDULE", "NEXT", "LAST", "ENDED"], cells, squeeze=(1, 0))
