"""Finding the commands of a task whose program is not on this host."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from functools import cache

from ngnd.cli.preflight import is_missing, run_briefly
from ngnd.core.definitions.lint import Mistake, commands_of, shell_of, steps_by_field
from ngnd.core.settings import Settings
from ngnd.core.task import Task
from ngnd.system.programs import DEFAULT_PATH

# A name that is followed by `(` begins a shell function's definition, and is not a program.
_LEADING_PROGRAM = re.compile(r"\s*([\w./+-]+)(?=\s|$)(?!\s*\()")
_PROGRAM_NAME = re.compile(r"\w[\w.+-]*")


def missing_programs(task: Task, settings: Settings) -> Iterator[Mistake]:
    """These are only warnings, because a program may be installed before the task runs."""
    step_variables = {field: dict(step.env) for field, step in steps_by_field(task)}
    for field, argv in commands_of(task):
        path = _search_path(task, dict(task.env) | step_variables.get(field, {}), settings)
        for program in (argv[0], _program_in_script(argv)):
            if why := _why_not_found(program, path):
                yield Mistake(field, f"{task.key} cannot start yet: its program {program} {why}")


def _why_not_found(program: str, search_path: str | None) -> str | None:
    if program.startswith("/"):
        return "does not exist" if is_missing(program) else None
    if search_path and _PROGRAM_NAME.fullmatch(program) and not _is_found(program, search_path):
        return "is not on its PATH; install it, or give its full path"
    return None


def _program_in_script(argv: tuple[str, ...]) -> str:
    """The program that a shell script begins with, or "" if it may have a fallback."""
    if not shell_of(argv) or "||" in argv[-1]:
        return ""
    found = _LEADING_PROGRAM.match(argv[-1])
    return found[1] if found else ""


def _search_path(task: Task, variables: dict[str, str], settings: Settings) -> str | None:
    """The job's PATH. None if a file may set it, or if it depends on the job's folder."""
    if "PATH" in variables:
        folders = variables["PATH"].split(":")
    elif all(map(is_missing, filter(None, (*task.env_file, settings.env_file)))):
        folders = DEFAULT_PATH.split(":")
        if settings.locations.root is not None:  # a project passes on its own variables
            folders += filter(os.path.isabs, os.get_exec_path())
    else:
        return None
    if task.python:
        folders.append(os.path.dirname(task.python))
    return ":".join(folders) if all(map(os.path.isabs, folders)) else None


@cache
def _is_found(name: str, search_path: str) -> bool:
    """Also true if the caller may not look in one of the folders."""
    paths = (f"{folder}/{name}" for folder in search_path.split(":"))
    return not all(map(is_missing, paths)) or name in _shell_words()


@cache
def _shell_words() -> list[str]:
    """The shell's own commands and keywords."""
    return run_briefly(["bash", "-c", "compgen -b -k"]).stdout.split()
