"""ngn trigger"""

from __future__ import annotations

import argparse
import contextlib

from ngnd.cli import output, scheduler
from ngnd.cli.defined import remark_if_last_good
from ngnd.cli.history import Reader
from ngnd.cli.terminal import add_json_flag, clean, print_json, remark
from ngnd.cli.watch import Watch, failed
from ngnd.core.problem import RefusedError
from ngnd.store import queries


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A pause or an open breaker does not hold it back; overlap and locks do."
    parser.add_argument("task", metavar="TASK", help="the task's key")
    parser.add_argument(
        "--wait", action="store_true", help="show its output as it comes, and fail if it does"
    )
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    reader = Reader(args.root)
    try:
        return _wait(reader, args) if args.wait else _start(reader, args)
    finally:
        # Last, where it is seen: whoever has just saved a file takes this run for a trial of it.
        with contextlib.suppress(RefusedError):
            if task := queries.task(reader.db, args.task):
                remark_if_last_good(task, reader.problems() if task["defined"] else [])


def _start(reader: Reader, args: argparse.Namespace) -> int:
    number = scheduler.ask(reader, "trigger", task=args.task)["run"]
    started = reader.run(number) if reader.has_history else None
    if args.json:
        print_json(started or {"id": number, "task": args.task})
        return 0
    print(clean(output.summary(started) if started else f"triggered {args.task}"))
    if started and started["status"] in queries.OPEN:
        remark(f"To watch it: {reader.command('logs', '-f', number)}")
    return 0


def _wait(reader: Reader, args: argparse.Namespace) -> int:
    watch = Watch(reader, quiet=args.json)
    try:
        with scheduler.helpful(reader):
            last = watch.trigger(args.task)
    except KeyboardInterrupt:
        if watch.run_id:
            remark(f"\nit goes on; to end it: {reader.command('kill', watch.run_id)}")
        raise
    if args.json:
        print_json(last)
    return 1 if failed(last) else 0
