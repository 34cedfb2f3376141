"""ngn check"""

from __future__ import annotations

import argparse
import contextlib
import gc
import os
from collections.abc import Iterator, Sequence
from functools import cache

from ngnd.api.definitions import task_row
from ngnd.cli import scheduler
from ngnd.cli.context import CommandContext
from ngnd.cli.current_tasks import read_definitions
from ngnd.cli.table import print_table
from ngnd.cli.terminal import add_json_flag, print_json, print_stderr
from ngnd.core import words
from ngnd.core.problem import Problem, RefusedError
from ngnd.core.task import FileTarget, Task
from ngnd.executor.host import HostCapabilities, probe_host
from ngnd.sources.folder import is_ignored
from ngnd.sources.settings_file import load_settings


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A file that is named is read whatever its extension. Exits 1 on any error."
    parser.add_argument(
        "paths", nargs="*", metavar="PATH", help="files or folders (default: every source)"
    )
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    gc.disable()  # there may be very many tasks, and they hold no reference cycles
    context = CommandContext(args.root)
    found, problems = read_definitions(context.locations, args.paths)
    refused = _refused_here(context, found)
    if not (args.paths or context.locations.root):
        # The service's own tasks must run here. Others may be for another host, so only warn.
        problems += refused.values()
        found, refused = [task for task in found if task.key not in refused], {}
    warnings = [
        f"this host would refuse {key}: {problem.field}: {problem.message}"
        for key, problem in refused.items()
    ]
    warnings += _missing_paths(found)
    if not args.paths:
        warnings += _unread_files(context.locations.definitions)
    for warning in warnings:
        print_stderr(f"warning: {warning}")
    tasks = [task_row(task, context.now) for task in found]
    if args.json:
        print_json({"tasks": tasks, "errors": [problem._asdict() for problem in problems]})
        return 1 if problems else 0
    if tasks and not problems:
        schedule = cache(words.schedule)
        rows = [
            (
                task["key"],
                schedule(task["schedule"], task["timezone"]),
                words.relative(task["next_at"], context.now) if task["enabled"] else "disabled",
            )
            for task in tasks
        ]
        print_table(["TASK", "SCHEDULE", "NEXT"], rows, squeeze=(1, 0))
    for problem in problems:
        print_stderr(str(problem))
    errors = words.count(len(problems), "error") if problems else "no errors"
    print_stderr(f"{words.count(len(tasks), 'valid task')}, {errors}")
    if not args.paths:
        scheduler.warn_if_settings_not_reloaded(context)
    return 1 if problems else 0


def _refused_here(context: CommandContext, tasks: Sequence[Task]) -> dict[str, Problem]:
    """The tasks that ask for more than this host can enforce."""
    minimal_host = HostCapabilities(None, None, frozenset())
    demanding = [task for task in tasks if minimal_host.why_cannot_run(task)]
    if not demanding or (context.locations.root is None and os.getuid() != 0):
        return {}  # only root can probe the service's scopes
    refused = {}
    with contextlib.suppress(RefusedError):
        host = probe_host(load_settings(context.locations, only="executor").executor)
        for task in demanding:
            if reason := host.why_cannot_run(task):
                field, _, message = reason.partition(": ")
                origin = task.origin
                refused[task.key] = Problem(origin.file, origin.line, field, message, task.key)
    return refused


def _missing_paths(tasks: Sequence[Task]) -> Iterator[str]:
    """Warnings for missing files that a run needs. Not errors, as they may exist by then."""

    @cache
    def is_missing(path: str) -> bool:
        try:
            os.stat(path)
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        return False

    for task in tasks:
        if not task.enabled:
            continue
        program = task.target.argv[0] if isinstance(task.target, FileTarget) else None
        paths = [("its program", program), ("cwd", task.cwd), ("env_file", task.env_file)]
        paths += [(f"secrets.{name}", path) for name, path in task.secrets]
        for what, path in paths:
            if path and path.startswith("/") and is_missing(path):
                yield f"{task.key} cannot start yet: {what} {path} does not exist"


def _unread_files(folder: str) -> Iterator[str]:
    """Warnings for files named as in /etc/cron.d, which would silently never run."""
    with contextlib.suppress(OSError):
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            name = entry.name
            looks_like_definition = (
                os.path.splitext(name)[1] in ("", ".conf", ".cron") and not name.isupper()
            )
            is_plain_file = entry.is_file() and not entry.stat().st_mode & 0o111
            if looks_like_definition and is_plain_file and not is_ignored(name):
                yield f"{entry.path} is not read; a definition's name ends in .yaml or .py"
