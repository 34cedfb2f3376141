"""ngn resume"""

from __future__ import annotations

import argparse

from ngnd.api.messages import ResumeRequest
from ngnd.cli import scheduler
from ngnd.cli.commands.pause import add_task_or_all
from ngnd.cli.context import CommandContext
from ngnd.cli.terminal import add_json_flag, escape_controls, print_json, print_stderr
from ngnd.core.problem import RefusedError


def configure(parser: argparse.ArgumentParser) -> None:
    add_task_or_all(parser, "end every pause")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    context = CommandContext(args.root)
    resumed = scheduler.send(context, ResumeRequest(task="*" if args.all else args.task)).keys
    if args.json:
        print_json({"resumed": resumed})
    else:
        for key in resumed:
            print(escape_controls(f"resumed {'all tasks' if key == '*' else key}"))
    if not resumed:
        print_stderr("nothing was paused" if args.all else f"{args.task} was not paused")
    elif _all_tasks_are_paused(context):
        resume_all = context.command("resume", "--all")
        raise RefusedError(f"{args.task} stays paused, as all tasks are; see: {resume_all}")
    return 0


def _all_tasks_are_paused(context: CommandContext) -> bool:
    history = context.history_or_none()
    pauses = history.pauses(context.now) if history else []
    return any(pause["task"] == "*" for pause in pauses)
