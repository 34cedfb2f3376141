"""ngn runs"""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from ngnd.api.history import STATUSES, Row
from ngnd.cli import arguments, output, times
from ngnd.cli.context import CommandContext, NoHistoryError
from ngnd.cli.table import Cell, print_table
from ngnd.cli.terminal import STATUS_STYLES, add_json_flag, print_json, print_stderr
from ngnd.core import words
from ngnd.core.problem import RefusedError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("task", nargs="?", metavar="TASK", help="only this task's runs")
    parser.add_argument(
        "--limit",
        type=arguments.whole_number,
        default=20,
        metavar="N",
        help="how many to list (default: 20)",
    )
    parser.add_argument(
        "--status",
        choices=STATUSES,
        metavar="STATUS",
        help=f"only runs with this status: {', '.join(STATUSES)}",
    )
    parser.add_argument(
        "--since",
        type=arguments.past_instant,
        metavar="WHEN",
        help="only runs scheduled since WHEN, such as 2h, 7d or 2030-01-31T02:30",
    )
    parser.add_argument(
        "--until",
        type=arguments.past_instant,
        metavar="WHEN",
        help="only runs scheduled before WHEN",
    )
    scope = parser.add_mutually_exclusive_group()
    scope.add_argument(
        "--fleet", action="store_true", help="in a fleet, only the runs of shared tasks"
    )
    scope.add_argument("--local", action="store_true", help="in a fleet, only this host's history")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    context = CommandContext(args.root)
    if args.since is not None and args.until is not None and args.until <= args.since:
        raise RefusedError(
            f"--until ({times.local(args.until)}) is not after --since ({times.local(args.since)})"
        )
    is_filtered = any(value is not None for value in (args.status, args.since, args.until))
    empty_message = "no runs match" if is_filtered else "no runs yet"
    try:
        rows = _find_runs(context, args)
    except NoHistoryError as error:
        rows, empty_message = [], str(error)
    shown = rows[: args.limit]
    if args.json:
        print_json(shown)
    elif shown:
        print_runs(shown, context.now)
    if not rows:
        print_stderr(empty_message)
    elif len(rows) > args.limit and not args.json and is_filtered:
        print_stderr(
            f"these are the newest {args.limit}{_total(context, args)}; --limit shows more"
        )
    return 0


def _total(context: CommandContext, args: argparse.Namespace) -> str:
    if args.fleet or context.is_delegate:
        return ""
    if context.fleet and not args.local:
        return ""
    from ngnd.api import run_search  # not at start-up: seldom needed

    keys = None if args.task is None else [args.task]
    wanted = run_search.RunFilter(keys, args.status, args.since, args.until)
    count = run_search.count_runs(context.history, wanted)
    if count.is_exact:
        return f" of {count.number:,}"
    return f" of over {count.number:,}" if count.number > args.limit else ""


def _find_runs(context: CommandContext, args: argparse.Namespace) -> list[Row]:
    filters = {"task": args.task, "status": args.status, "since": args.since, "until": args.until}
    if args.fleet:
        from ngnd.api import fleet

        return fleet.runs(context.settings, **filters, limit=args.limit + 1)
    if args.task is not None:
        context.require_task(args.task)
    if not args.local:
        shared = context.ask_fleet(lambda fleet: fleet.runs(**filters, limit=args.limit + 1))
        if shared is not None:
            return shared
    return context.history.runs(**filters, limit=args.limit + 1)


def print_runs(runs: Sequence[Row], now: int, *, indent: str = "") -> None:
    header = ["RUN", "TASK", "STATUS", "WHEN", "AGO", "TOOK", "NOTE"]
    rows: list[list[Cell]] = []
    for run in runs:
        at = run["started_at"] or run["scheduled_for"]
        rows.append(
            [
                output.run_name(run),
                run["task"],
                (run["status"], STATUS_STYLES.get(run["status"])),
                times.short_local(at, now),
                (words.rough_duration(now - at), "dim"),
                words.run_duration(run, now),
                _note(run),
            ]
        )
    print_table(header, rows, right=(0, 4, 5), squeeze=(len(header) - 1, 1), indent=indent)


def _note(run: Row) -> str:
    notes = [words.run_explanation(run).partition("\n")[0][:200]]
    if run.get("retried") or run["attempt"] > 1:
        notes.insert(0, f"try {run['attempt']}")
    elif run.get("trigger", "schedule") != "schedule":
        notes.append(f"({run['trigger']})")
    if run.get("side_run"):
        is_other_time = run["for_time"] != run["scheduled_for"]
        when = f" for {times.local(run['for_time'], '%F %R')}" if is_other_time else ""
        notes.append(f"side run{when}")
    separator = ": " if notes[0].startswith("try ") else " "
    return separator.join(filter(None, notes))
