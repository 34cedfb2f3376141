"""ngn ack"""

from __future__ import annotations

import argparse

from ngnd.api.messages import AckRequest
from ngnd.cli import scheduler
from ngnd.cli.context import CommandContext
from ngnd.cli.terminal import add_json_flag, escape_controls, print_json, print_stderr


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "An acknowledged fault no longer fails `ngn status`, and sends no reminders.\n"
        "A new fault, such as the next failure, is reported as usual."
    )
    parser.add_argument(
        "tasks", nargs="+", metavar="TASK", help="a task's key, or a quoted glob of keys"
    )
    parser.add_argument("--reason", default="", metavar="TEXT", help="a note that ngn status shows")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    context = CommandContext(args.root)
    faults = scheduler.send(context, AckRequest(tasks=args.tasks, reason=args.reason)).faults
    if args.json:
        print_json({"acknowledged": faults})
    else:
        for key, kinds in faults.items():
            print(escape_controls(f"acknowledged {key}: {', '.join(kinds)}"))
    if not faults:
        print_stderr("there was no fault to acknowledge")
    return 0
