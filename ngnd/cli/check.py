"""ngn check"""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Sequence
from functools import cache

from ngnd.cli.defined import as_row, read_definitions
from ngnd.cli.history import Reader
from ngnd.cli.table import print_table
from ngnd.cli.terminal import add_json_flag, print_json, remark
from ngnd.core import words
from ngnd.core.problem import RefusedError
from ngnd.core.task import Task
from ngnd.sources.settings_file import load_settings


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A file that is named is read whatever its extension. Exits 1 on any error."
    parser.add_argument(
        "paths", nargs="*", metavar="PATH", help="files or folders (default: every source)"
    )
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    reader = Reader(args.root)
    found, problems = read_definitions(reader.place, args.paths)
    tasks = [as_row(task, reader.now) for task in found]
    _warn_of_this_host(reader, found)
    if args.json:
        print_json({"tasks": tasks, "errors": [problem._asdict() for problem in problems]})
        return 1 if problems else 0
    if tasks and not problems:
        schedule = cache(words.schedule)
        rows = [
            (
                task["key"],
                schedule(task["schedule"], task["timezone"]),
                words.relative(task["next_at"], reader.now) if task["enabled"] else "disabled",
            )
            for task in tasks
        ]
        print_table(["TASK", "SCHEDULE", "NEXT"], rows, squeeze=(1, 0))
    for problem in problems:
        remark(str(problem))
    errors = words.count(len(problems), "error") if problems else "no errors"
    remark(f"{words.count(len(tasks), 'valid task')}, {errors}")
    return 1 if problems else 0


def _warn_of_this_host(reader: Reader, tasks: Sequence[Task]) -> None:
    """Only a warning, since definitions are often checked far from the host that runs them."""
    from ngnd.executor.host import Host, survey

    barest = Host(None, None, frozenset())
    doubtful = [task for task in tasks if barest.veto(task)]
    if not doubtful or (reader.place.root is None and os.getuid() != 0):
        return  # the service's scopes are not this user's to ask about
    with contextlib.suppress(RefusedError):
        host = survey(load_settings(reader.place, only="executor").executor)
        for task in doubtful:
            if reason := host.veto(task):
                remark(f"warning: this host would refuse {task.key}: {reason}")
