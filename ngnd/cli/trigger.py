"""ngn trigger"""

from __future__ import annotations

import argparse

from ngnd.cli import output, scheduler
from ngnd.cli.history import Reader
from ngnd.cli.terminal import add_json_flag, clean, print_json, remark
from ngnd.cli.watch import Watch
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
    if args.wait:
        return _wait(reader, args)
    started = reader.run(scheduler.ask(reader, "trigger", task=args.task)["run"])
    if args.json:
        print_json(started)
        return 0
    print(clean(output.summary(started)))
    if started["status"] in queries.OPEN:
        remark(f"To watch it: {reader.command('logs', '-f', started['id'])}")
    return 0


def _wait(reader: Reader, args: argparse.Namespace) -> int:
    watch = Watch(reader, quiet=args.json)
    try:
        with scheduler.helpful(reader, args.task):
            last = watch.trigger(args.task, "manual")
    except KeyboardInterrupt:
        if watch.run_id:
            remark(f"\nit goes on; to end it: {reader.command('kill', watch.run_id)}")
        raise
    if args.json:
        print_json(last)
    return 1 if last["status"] == "failure" else 0
