"""ngn pause"""

from __future__ import annotations

import argparse

from ngnd.api.messages import PauseRequest
from ngnd.cli import arguments, scheduler, times
from ngnd.cli.context import CommandContext
from ngnd.cli.terminal import add_json_flag, escape_controls, print_json, print_stderr


def add_task_or_all(parser: argparse.ArgumentParser, all_help: str) -> None:
    group = parser.add_mutually_exclusive_group(required=True)
    group.add_argument("task", nargs="?", metavar="TASK", help="the task's key")
    group.add_argument("--all", action="store_true", help=all_help)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Runs under way go on, and trigger still works. Paused fires are never made up."
    add_task_or_all(parser, "every task, and any that is added meanwhile")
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
    context = CommandContext(args.root)
    task = "*" if args.all else args.task
    scheduler.send(context, PauseRequest(task=task, duration_ms=args.duration, reason=args.reason))
    until = context.now + args.duration if args.duration else None
    pause = {"task": task, "since": context.now, "until": until, "reason": args.reason}
    if args.json:
        print_json(pause)
    else:
        print(
            escape_controls(
                f"paused {args.task or 'all tasks'} {times.describe_pause(pause, context.now)}"
            )
        )
        print_stderr(f"To resume: {context.command('resume', args.task or '--all')}")
    return 0
