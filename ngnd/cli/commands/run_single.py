"""ngn run:single"""

from __future__ import annotations

import argparse
import os

from ngnd.cli.commands.run import foreground
from ngnd.cli.terminal import print_stderr
from ngnd.core import words
from ngnd.core.definitions.definition import DefinitionError
from ngnd.core.locations import project
from ngnd.core.problem import RefusedError
from ngnd.core.settings import Settings
from ngnd.sources.check import read_task_file
from ngnd.system.sqlite import MEMORY


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It ignores ngn.yaml and .env, keeps no history, and shares no locks."
    parser.add_argument("file", metavar="FILE", help="a task file, Python or YAML")
    parser.add_argument(
        "-t", "--timing", metavar="CRON", help="the schedule, in place of the file's own; quote it"
    )


def run(args: argparse.Namespace) -> int:
    root = os.path.abspath(args.root or ".")
    settings = Settings(locations=project(root), db_path=MEMORY)
    try:
        task = read_task_file(os.path.join(root, args.file), settings, timing=args.timing)
    except DefinitionError as error:
        for problem in error.problems:
            print_stderr(str(problem))
        return 1
    if not task.enabled:
        raise RefusedError(f"{args.file} says enabled: false, so it would never run")
    when = words.for_reader(task.schedule_words)
    headline = f"Scheduling {args.file} {when}; nothing is recorded"
    return foreground(settings, lambda _: headline, fixed_tasks=[task])
