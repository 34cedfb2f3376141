"""ngn logs"""

from __future__ import annotations

import argparse
import json
import time
from collections.abc import Iterable
from functools import partial

from ngnd.cli import arguments, output, times
from ngnd.cli.history import Reader, run_id
from ngnd.cli.terminal import add_json_flag, print_json, remark
from ngnd.store import queries
from ngnd.store.queries import Row

_RECENT = 100  # more runs than one task starts between two looks


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("which", metavar="TASK|RUN", help="a run's id, or a task for its latest")
    parser.add_argument(
        "-f", "--follow", action="store_true", help="go on as it comes; for a task, run after run"
    )
    parser.add_argument(
        "-n", "--lines", type=arguments.whole_number, metavar="N", help="only the last N lines"
    )
    parser.add_argument("-t", "--times", action="store_true", help="put the time before each line")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    reader = Reader(args.root)
    found = reader.find_run(args.which)
    task = args.which if run_id(args.which) is None else None
    if found is None:
        remark(f"{args.which} has not run yet")
    elif task:
        remark(f"run {found['id']}, {times.moment(_when(found), reader.now)}")
    if args.follow:
        _follow(reader, args, found, task)
        return 0
    rows = _so_far(reader, found, args.lines) if found else []
    if args.json:
        print_json(list(rows))
        return 0
    output.print_rows(rows, stamped=args.times)
    if found and not queries.logs(reader.db, found["id"], limit=1):
        remark(f"no output; {output.summary(found)}")
    elif found and found["status"] != "success":
        remark(output.summary(found))
    return 0


def _when(run: Row) -> int:
    return int(run["started_at"] or run["scheduled_for"])


def _so_far(reader: Reader, run: Row, lines: int | None) -> Iterable[Row]:
    if lines is None:
        return output.read_all(reader.db, run["id"])
    return queries.log_tail(reader.db, run["id"], lines)


def _print_json_lines(rows: Iterable[Row]) -> None:
    for row in rows:
        print(json.dumps(row))


def _follow(reader: Reader, args: argparse.Namespace, first: Row | None, task: str | None) -> None:
    db = reader.db
    emit = _print_json_lines if args.json else partial(output.print_rows, stamped=args.times)
    follower = output.Follower(db, emit)
    recent = queries.runs(db, task=task, limit=_RECENT) if task else []
    # Rows up to the first that are over by now are the past; all others are to be shown.
    newest = first["id"] if first else 0
    seen = {run["id"] for run in recent if run["id"] <= newest and run["ended_at"]}
    if first:
        seen.add(first["id"])
        tail = [] if args.lines is None else queries.log_tail(db, first["id"], args.lines or 1)
        emit(tail if args.lines else [])
        follower.watch(first["id"], tail[-1]["seq"] if tail else -1)
    if not reader.scheduler_is_alive():
        remark("the scheduler is not running, so nothing new will show until it is")
    while True:
        for ended in follower.poll():
            remark(output.summary(ended))
        if not (task or follower.watched):
            return
        time.sleep(output.POLL)
        if task:
            recent = queries.runs(db, task=task, limit=_RECENT)
            for run in reversed(recent):
                if run["id"] not in seen:
                    follower.watch(run["id"])
            seen = {run["id"] for run in recent}
