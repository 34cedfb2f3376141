"""ngn kill"""

from __future__ import annotations

import argparse
import contextlib
import os
from typing import TYPE_CHECKING

from ngnd.api.client import DaemonDownError
from ngnd.api.messages import KillRequest
from ngnd.cli import scheduler
from ngnd.cli.context import CommandContext, is_remote, parse_run_id
from ngnd.cli.terminal import add_json_flag, escape_controls, print_json
from ngnd.core.problem import RefusedError

if TYPE_CHECKING:
    from ngnd.core.settings import Settings


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Its processes get TERM, then KILL after kill_after. Waits until they have ended."
    )
    parser.add_argument(
        "task_or_run", metavar="TASK|RUN", help="a run's id, or a task's key to end all its runs"
    )
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    context = CommandContext(args.root)
    run_id = parse_run_id(args.task_or_run)
    named = context.find_host_run(args.task_or_run)
    if named and not is_remote(named):
        run_id = named["id"]
    killed: list[int]
    if named and is_remote(named):
        killed, elsewhere = (
            [],
            _kill_in_fleet(context.settings, named["task"], named["scheduled_for"]),
        )
    elif run_id is None:
        killed, elsewhere = _kill_task(context, args.task_or_run)
    else:
        killed, elsewhere = scheduler.send(context, KillRequest(run_id=run_id)).run_ids, []
    if args.json:
        print_json({"killed": killed, "elsewhere": elsewhere})
    else:
        for line in [*(_describe_ended(context, each) for each in killed), *elsewhere]:
            print(escape_controls(line))
    if killed or elsewhere:
        return 0
    if run_id is not None:
        raise RefusedError(
            f"run {run_id} has already ended: {context.require_run(run_id)['status']}"
        )
    if named:
        raise RefusedError(f"run {args.task_or_run} has already ended")
    raise RefusedError(f"{args.task_or_run} is not running")


def _describe_ended(context: CommandContext, run_id: int) -> str:
    with contextlib.suppress(RefusedError):  # the history may be unreadable; the kill still counts
        if run := context.history.run(run_id):
            return f"ended run {run_id} of {run['task']}"
    return f"ended run {run_id}"


def _kill_task(context: CommandContext, task: str) -> tuple[list[int], list[str]]:
    """The runs that were ended here, and a sentence for each on another host."""
    settings = None
    if os.path.exists(context.locations.settings):
        with contextlib.suppress(RefusedError):  # a bad edit must not stand in the way of a kill
            settings = context.settings
    if not (settings and settings.coordinator):
        return scheduler.send(context, KillRequest(task=task)).run_ids, []
    killed = []
    with contextlib.suppress(DaemonDownError):
        killed = scheduler.client(context).send(KillRequest(task=task)).run_ids
    return killed, _kill_in_fleet(settings, task)


def _kill_in_fleet(settings: Settings, task: str, fire: int | None = None) -> list[str]:
    """A sentence for each run that was asked to end through the coordinator."""
    from ngnd.api import fleet
    from ngnd.cli.fleet import describe_kill

    return [describe_kill(each) for each in fleet.kill(settings, task, fire)]
