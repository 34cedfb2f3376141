"""ngn resume"""

from __future__ import annotations

import argparse

from ngnd.api.messages import ResumeRequest
from ngnd.cli import scheduler
from ngnd.cli.commands.pause import add_task_or_all, task_or_all
from ngnd.cli.context import CommandContext
from ngnd.cli.terminal import add_json_flag, escape_controls, print_json, print_stderr
from ngnd.core import words
from ngnd.core.problem import RefusedError


def configure(parser: argparse.ArgumentParser) -> None:
    add_task_or_all(parser, "end what pause --all began; for all other pauses, give '*'")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    context = CommandContext(args.root)
    resumed = scheduler.send(context, ResumeRequest(task=task_or_all(args))).keys
    if args.json:
        print_json({"resumed": resumed})
    else:
        for key in resumed:
            print(escape_controls(f"resumed {'all tasks' if key == '*' else key}"))
    history = context.history_or_none()
    still_paused = [pause["task"] for pause in history.pauses(context.now)] if history else []
    if args.all and still_paused:
        pauses = words.count(len(still_paused), "pause")
        print_stderr(
            f"{pauses} of individual tasks left; to end them: {context.command('resume', '*')}"
        )
    elif not resumed:
        print_stderr("nothing was paused" if args.all else f"{args.task} was not paused")
    elif "*" in still_paused:
        resume_all = context.command("resume", "--all")
        raise RefusedError(f"{args.task} stays paused, as all tasks are; see: {resume_all}")
    return 0
