"""ngn trigger"""

from __future__ import annotations

import argparse
import contextlib

from ngnd.api.messages import TriggerRequest
from ngnd.api.task_states import TaskStates
from ngnd.cli import starting, times
from ngnd.cli.context import CommandContext
from ngnd.cli.current_tasks import warn_of_rejections
from ngnd.core.problem import RefusedError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It runs even if paused or its breaker is open. Overlap and locks still apply."
    parser.add_argument("task", metavar="TASK", help="the task's key")
    starting.add_param_option(parser)
    parser.add_argument(
        "--for",
        dest="for_time",
        metavar="TIME",
        help="the date or ISO time that the run is for, in the task's zone (default: now)",
    )
    starting.add_run_options(parser)


def run(args: argparse.Namespace) -> int:
    context = CommandContext(args.root)
    request = TriggerRequest(
        task=args.task, params=starting.given_params(args), for_time=args.for_time, alone=args.alone
    )
    try:
        return starting.start_run(context, args, request)
    finally:
        # Printed last, to be seen: someone who has just saved a file expects this run to test it.
        with contextlib.suppress(RefusedError):
            task, problems = context.history.task(args.task), context.history.problems()
            if task and task["defined"] and problems:
                warn_of_rejections(
                    TaskStates(context.history, times.now()).annotate(task), problems
                )
