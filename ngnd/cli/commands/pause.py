"""ngn pause"""

from __future__ import annotations

import argparse

from ngnd.cli import arguments, scheduler, times
from ngnd.cli.history import Reader
from ngnd.cli.terminal import add_json_flag, clean, print_json, remark


def add_target(parser: argparse.ArgumentParser, all_help: str) -> None:
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("task", nargs="?", metavar="TASK", help="the task's key")
    which.add_argument("--all", action="store_true", help=all_help)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Runs under way go on, and trigger still works. Paused fires are never made up."
    add_target(parser, "every task, and any that is added meanwhile")
    parser.add_argument(
        "--for",
        dest="duration",
        type=arguments.duration,
        metavar="DURATION",
        help="resume by itself after this long, such as 2h",
    )
    parser.add_argument("--reason", default="", metavar="TEXT", help="shown by ngn status")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    if args.duration == 0:
        args.misuse("--for must be longer than nothing; leave it out to pause until resumed")
    reader = Reader(args.root)
    task = "*" if args.all else args.task
    scheduler.ask(reader, "pause", task=task, duration=args.duration, reason=args.reason)
    until = args.duration and reader.now + args.duration
    pause = {"task": task, "since": reader.now, "until": until, "reason": args.reason}
    if args.json:
        print_json(pause)
    else:
        print(clean(f"paused {args.task or 'all tasks'} {times.pause(pause, reader.now)}"))
        remark(f"To resume: {reader.command('resume', args.task or '--all')}")
    return 0
