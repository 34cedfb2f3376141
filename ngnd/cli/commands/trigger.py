"""ngn trigger"""

from __future__ import annotations

import argparse
import contextlib

from ngnd.api.history import OPEN_STATUSES
from ngnd.api.messages import TriggerRequest
from ngnd.api.task_states import TaskStates
from ngnd.cli import output, scheduler, times
from ngnd.cli.context import CommandContext
from ngnd.cli.current_tasks import warn_of_rejections
from ngnd.cli.terminal import add_json_flag, escape_controls, print_json, print_stderr
from ngnd.cli.watch import RunWatcher, fire_failed
from ngnd.core.problem import RefusedError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A pause or an open breaker does not hold it back; overlap and locks do."
    parser.add_argument("task", metavar="TASK", help="the task's key")
    parser.add_argument(
        "--wait", action="store_true", help="show its output as it comes, and fail if it does"
    )
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    context = CommandContext(args.root)
    try:
        return _wait(context, args) if args.wait else _start(context, args)
    finally:
        # Printed last, to be seen: someone who has just saved a file expects this run to test it.
        with contextlib.suppress(RefusedError):
            task, problems = context.history.task(args.task), context.history.problems()
            if task and task["defined"] and problems:
                warn_of_rejections(
                    TaskStates(context.history, times.now()).annotate(task), problems
                )


def _start(context: CommandContext, args: argparse.Namespace) -> int:
    run_id = scheduler.send(context, TriggerRequest(task=args.task)).run_id
    started = context.require_run(run_id) if context.history_or_none() else None
    if args.json:
        print_json(started or {"id": run_id, "task": args.task})
        return 0
    print(escape_controls(output.summary(started) if started else f"triggered {args.task}"))
    if started and started["status"] in OPEN_STATUSES:
        print_stderr(f"To watch it: {context.command('logs', '-f', run_id)}")
    return 0


def _wait(context: CommandContext, args: argparse.Namespace) -> int:
    watcher = RunWatcher(context, quiet=args.json)
    try:
        with scheduler.start_hint(context):
            last = watcher.trigger(TriggerRequest(task=args.task))
    except KeyboardInterrupt:
        if watcher.run_id:
            print_stderr(f"\nit goes on; to end it: {context.command('kill', watcher.run_id)}")
        raise
    if args.json:
        print_json(last)
    return 1 if fire_failed(last) else 0
