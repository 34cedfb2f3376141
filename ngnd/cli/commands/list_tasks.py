"""ngn list"""

from __future__ import annotations

import argparse
import gc
import sys
from collections.abc import Collection
from functools import cache

from ngnd.api.task_list import task_object, task_objects_as_json
from ngnd.cli.context import CommandContext
from ngnd.cli.current_tasks import CurrentTasks
from ngnd.cli.table import Cell, print_table
from ngnd.cli.terminal import STATUS_STYLES, add_json_flag, print_json, print_stderr
from ngnd.core import words
from ngnd.core.health import FAULT_STATES

COLUMNS = (
    "key",
    "schedule",
    "timezone",
    "schedule_words",
    "enabled",
    "next_at",
    "last_status",
    "last_ended_at",
)

_STATE_STYLES = {
    **dict.fromkeys(FAULT_STATES, "red"),
    "disabled": "dim",
    "paused": "yellow",
    "retrying": "yellow",
    "running": "cyan",
    "ok": "green",
}
_STATE_CELLS: dict[str, Cell] = {state: (state, style) for state, style in _STATE_STYLES.items()}


def configure(parser: argparse.ArgumentParser) -> None:
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    gc.disable()  # rows hold no cycles, and looking for some would be a fifth of the time
    context = CommandContext(args.root)
    tasks = CurrentTasks(context)
    paused = {pause["task"] for pause in tasks.pauses}
    running = context.history.running_counts() if tasks.from_scheduler else {}
    if args.json and tasks.from_scheduler and not (sys.stdout.isatty() or context.is_delegate):
        objects = task_objects_as_json(context.history, tasks.states, paused, running)
        print("[", end="")
        print(*objects, sep=",", end="]\n")  # not joined, which would copy tens of megabytes twice
    elif args.json:
        print_json([task_object(task, tasks.states, paused, running) for task in tasks.all()])
    elif rows := _table_rows(tasks, paused, running, context.now):
        print_table(["TASK", "SCHEDULE", "NEXT", "STATE", "LAST", "ENDED"], rows, squeeze=(1, 0))
        tasks.warn_if_scheduler_down()
    elif context.is_delegate:
        print_stderr("no task is granted to you")
    else:
        print_stderr(f"no tasks in {context.locations.definitions}")
    if tasks.problems:
        errors = words.count(len(tasks.problems), "error")
        command = context.command("status" if context.is_delegate else "check")
        print_stderr(f"{errors} in definitions or sources; see: {command}")
    return 0


def _table_rows(
    tasks: CurrentTasks, paused: Collection[str], running: Collection[str], now: int
) -> list[tuple[Cell, ...]]:
    # Many tasks share a schedule and a time, so each is put into words once.
    describe_label, for_reader = cache(words.schedule), cache(words.for_reader)
    relative = cache(lambda at: words.relative(at, now))
    state_of = tasks.states.state
    rows: list[tuple[Cell, ...]] = []
    for key, label, zone, in_words, enabled, next_at, status, ended_at in tasks.values(COLUMNS):
        next_cell: Cell
        if not enabled:
            next_cell = ("disabled", "dim")
        elif key in paused or "*" in paused:
            next_cell = ("paused", "yellow")
        else:
            next_cell = relative(next_at)
        if key in running:
            status, ended_at = "running", None
        last_cell: Cell = (status, STATUS_STYLES.get(status)) if status else "-"
        state_cell = _STATE_CELLS[state_of(key, enabled)]
        schedule = for_reader(in_words) if in_words else describe_label(label, zone)
        rows.append((key, schedule, next_cell, state_cell, last_cell, relative(ended_at)))
    return rows
