"""ngn events"""

from __future__ import annotations

import argparse

from ngnd.api.events import find_events, has_events
from ngnd.api.history import Row
from ngnd.cli import arguments, times
from ngnd.cli.context import CommandContext, NoHistoryError
from ngnd.cli.table import Cell, print_table
from ngnd.cli.terminal import add_json_flag, print_json, print_stderr
from ngnd.core.audit import describe_actor

_ACTION_STYLES = {"rejected": "red", "removed": "yellow", "kill": "yellow", "pause": "yellow"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("task", nargs="?", metavar="TASK", help="only this task's events")
    parser.add_argument(
        "--limit",
        type=arguments.whole_number,
        default=20,
        metavar="N",
        help="how many to list (default: 20)",
    )
    parser.add_argument(
        "--since",
        type=arguments.past_instant,
        metavar="WHEN",
        help="only events since WHEN, such as 2h, 7d or 2030-01-31T02:30",
    )
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    context = CommandContext(args.root)
    empty_message = "no events match" if args.since else "no events yet"
    try:
        history = context.history
    except NoHistoryError as error:
        events, empty_message = [], str(error)
    else:
        # A definition that has only ever been rejected has events, but no task.
        if args.task is not None and not has_events(history, args.task):
            context.require_task(args.task)
        events = find_events(history, task=args.task, since=args.since, limit=args.limit + 1)
    shown = events[: args.limit]
    if args.json:
        print_json(shown)
    elif shown:
        rows = [_cells(event, context.now) for event in shown]
        print_table(["WHEN", "TASK", "EVENT", "BY", "DETAIL"], rows, squeeze=(4, 1))
    if not events:
        print_stderr(empty_message)
    elif len(events) > args.limit and not args.json:
        print_stderr(f"these are the newest {args.limit}; --limit shows more")
    return 0


def _cells(event: Row, now: int) -> list[Cell]:
    run = f"run {event['task_run_id']}" if event["task_run_id"] else ""
    return [
        times.short_local(event["at"], now),
        "all tasks" if event["task"] == "*" else event["task"] or "-",
        (event["action"], _ACTION_STYLES.get(event["action"])),
        describe_actor(event["account"], event["login"], event["via"]) or "-",
        ": ".join(filter(None, [run, event["detail"].partition("\n")[0]])),
    ]
