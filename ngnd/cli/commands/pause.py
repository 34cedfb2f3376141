"""ngn pause"""

from __future__ import annotations

import argparse

from ngnd.api.messages import PauseRequest
from ngnd.cli import arguments, scheduler, times
from ngnd.cli.context import CommandContext
from ngnd.cli.terminal import add_json_flag, escape_controls, print_json, print_stderr


def add_task_or_all(parser: argparse.ArgumentParser, all_help: str) -> None:
    group = parser.add_mutually_exclusive_group(required=True)
    group.add_argument(
        "task", nargs="?", metavar="TASK", help="a task's key, or a quoted glob of keys"
    )
    group.add_argument("--all", action="store_true", help=all_help)


def task_or_all(args: argparse.Namespace) -> str:
    """What a request names. There a lone `*` is the pause of all, so the glob is sent as `**`."""
    if args.all:
        return "*"
    return "**" if args.task == "*" else str(args.task)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Runs continue, and trigger still works. Skipped fires are never caught up."
    add_task_or_all(parser, "pause every task, including any that is added during the pause")
    end = parser.add_mutually_exclusive_group()
    end.add_argument(
        "--for",
        dest="duration",
        type=arguments.duration,
        metavar="DURATION",
        help="resume automatically after this long, such as 2h",
    )
    end.add_argument(
        "--until",
        type=arguments.iso_time,
        metavar="TIME",
        help="resume automatically at this time, such as 2030-01-31T06:00, in the local zone",
    )
    parser.add_argument("--reason", default="", metavar="TEXT", help="a note that ngn status shows")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    if args.duration == 0:
        args.misuse("--for must be above zero; leave it out to pause until resumed")
    context = CommandContext(args.root)
    request = PauseRequest(task=task_or_all(args), duration_ms=args.duration, reason=args.reason)
    if args.until:
        request.until = round(args.until.timestamp() * 1000)
        request.duration_ms = request.until - context.now  # for a scheduler of release 0.1
        if request.duration_ms <= 0:
            args.misuse(f"--until {times.local(request.until)} has passed; give a later time")
    keys = scheduler.send(context, request).keys or [request.task]
    until = context.now + request.duration_ms if request.duration_ms else None
    pause = {"task": args.task or "*", "since": context.now, "until": until, "reason": args.reason}
    if args.json:
        print_json(pause | {"paused": keys})
        return 0
    terms = times.describe_pause(pause, context.now)
    for key in keys:
        print(escape_controls(f"paused {'all tasks' if args.all else key} {terms}"))
    print_stderr(f"To resume: {context.command('resume', args.task or '--all')}")
    return 0
