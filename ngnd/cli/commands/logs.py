"""ngn logs"""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Iterable

from ngnd.api.history import Row
from ngnd.api.log_rows import whole_lines
from ngnd.cli import arguments, output, times
from ngnd.cli.context import CommandContext, is_remote
from ngnd.cli.terminal import add_json_flag, print_json, print_stderr
from ngnd.core.problem import RefusedError
from ngnd.core.suggest import did_you_mean

_RECENT_RUNS = 100  # more runs than one task starts between two polls
_FLEET_POLL_INTERVAL_S = 1


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "task_or_run", metavar="TASK|RUN", help="a run's id, or a task's key for its latest run"
    )
    parser.add_argument(
        "-f", "--follow", action="store_true", help="keep printing; for a task, later runs too"
    )
    parser.add_argument(
        "-n", "--lines", type=arguments.whole_number, metavar="N", help="only the last N lines"
    )
    parser.add_argument("-t", "--times", action="store_true", help="put the time before each line")
    parser.add_argument("--step", metavar="NAME", help="only the output of this step")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    context = CommandContext(args.root)
    found = context.find_run(args.task_or_run)
    task = args.task_or_run if found is None or found["task"] == args.task_or_run else None
    if found and is_remote(found):
        _print_remote(context, args, found)
        if not (args.follow and task):
            return 0
        print_stderr("following only the runs on this host")
        _follow(context, args, None, task)
        return 0
    if found is None:
        print_stderr(f"{args.task_or_run} has not run yet")
    elif task:
        print_stderr(
            f"run {found['id']}, {times.absolute_and_relative(_start_time(found), context.now)}"
        )
    if found and args.step is not None:
        _require_step(context, found, args.step)
    if args.follow:
        _follow(context, args, found, task)
        return 0
    rows = _logged_rows(context, found, args.lines, args.step) if found else []
    if args.json:
        print_json(list(rows))
        return 0
    output.print_rows(whole_lines(rows), stamped=args.times)
    if found and not context.history.logs(found["id"], limit=1, step=args.step):
        print_stderr(f"no output; {output.summary(found)}")
    elif found and found["status"] != "success":
        print_stderr(output.summary(found))
    return 0


def _print_remote(context: CommandContext, args: argparse.Namespace, run: Row) -> None:
    """Another host's run, of which the coordinator gets the end of the output once it is over."""
    from ngnd.api.fleet_view import log_rows

    on_its_host = f"on {run['host']}: ngn logs {run['id']}"
    if args.step is not None and run["id"]:
        raise RefusedError(
            f"a run's steps are stored only on its own host; {on_its_host} --step {args.step}"
        )
    if args.follow and run["ended_at"] is None:
        print_stderr(f"waiting for run {run['ref']} to end; to watch it, {on_its_host} -f")
    while args.follow and run["ended_at"] is None and context.fleet:
        time.sleep(_FLEET_POLL_INTERVAL_S)
        at = run["scheduled_for"]
        [run] = context.fleet.runs(task=run["task"], since=at, until=at + 1, limit=1)
    rows = log_rows(run, args.lines)
    if args.json and args.follow:
        for row in rows:
            print(json.dumps(row))
        return
    if args.json:
        print_json(rows)
        return
    output.print_rows(rows, stamped=args.times)
    print_stderr(output.summary(run))
    if run["started_at"]:
        print_stderr(f"the fleet keeps only the end of a finished run's output; {on_its_host}")


def _require_step(context: CommandContext, run: Row, name: str) -> None:
    names = [step["name"] for step in context.history.steps(run["id"])]
    may_yet_list_them = not names and run["ended_at"] is None
    if name in names or may_yet_list_them:
        return
    if not names:
        raise RefusedError(f"run {run['id']} has no steps")
    hint = did_you_mean(name, names) or f"; see: {context.command('show', run['id'])}"
    raise RefusedError(f"run {run['id']} has no step {name}{hint}")


def _start_time(run: Row) -> int:
    return int(run["started_at"] or run["scheduled_for"])


def _logged_rows(
    context: CommandContext, run: Row, lines: int | None, step: str | None
) -> Iterable[Row]:
    if lines is None:
        return context.history.iter_logs(run["id"], step=step)
    return context.history.log_tail(run["id"], lines, step=step)


def _follow(
    context: CommandContext, args: argparse.Namespace, first: Row | None, task: str | None
) -> None:
    history = context.history
    printer = output.JsonPrinter() if args.json else output.LivePrinter(stamped=args.times)
    follower = output.LogFollower(history, printer, args.step)
    recent = history.runs(task=task, limit=_RECENT_RUNS) if task else []
    # Runs that are older than `first` and have ended are not shown; all others are.
    newest = first["id"] if first else 0
    seen = {run["id"] for run in recent if run["id"] <= newest and run["ended_at"]}
    if first:
        seen.add(first["id"])
        tail = []
        if args.lines is not None:
            tail = history.log_tail(first["id"], args.lines or 1, step=args.step)
        for row in tail if args.lines else []:
            printer.add(row)
        printer.caught_up()
        follower.watch(first["id"], tail[-1]["seq"] if tail else -1)
    if not context.scheduler_is_alive():
        print_stderr("the scheduler is not running, so nothing new will show until it is")
    while True:
        for ended in follower.poll():
            print_stderr(output.summary(ended))
        if not (task or follower.watched):
            return
        time.sleep(output.POLL_INTERVAL_S)
        if task:
            recent = history.runs(task=task, limit=_RECENT_RUNS)
            for run in reversed(recent):
                if run["id"] not in seen:
                    follower.watch(run["id"])
            seen = {run["id"] for run in recent}
