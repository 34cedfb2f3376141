"""ngn reload"""

from __future__ import annotations

import argparse

from ngnd.api.messages import ReloadRequest
from ngnd.cli import scheduler
from ngnd.cli.context import CommandContext
from ngnd.cli.terminal import add_json_flag, print_json, print_stderr
from ngnd.core import words


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Waits until the changes are applied, and exits 1 if anything was rejected."
    parser.add_argument(
        "--allow-empty", action="store_true", help="confirm that a source is meant to be empty"
    )
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    reply = scheduler.send(CommandContext(args.root), ReloadRequest(allow_empty=args.allow_empty))
    problems = reply.problems
    if args.json:
        print_json({"tasks": reply.task_count, "errors": [each._asdict() for each in problems]})
    else:
        for problem in problems:
            print_stderr(str(problem))
        errors = f", {words.count(len(problems), 'error')}" if problems else ""
        print(f"reloaded: {words.count(reply.task_count, 'task')}{errors}")
    return 1 if problems else 0
