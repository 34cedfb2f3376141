"""Finding the tasks whose commands another scheduler runs too."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from ngnd.core.locations import SERVICE_USER
from ngnd.core.task import FileTarget, StepsTarget, Task
from ngnd.core.triggers.manual import ManualTrigger

Job = TypeVar("Job")


def also_run_elsewhere(
    tasks: Iterable[Task], jobs: Iterable[tuple[str | Sequence[str], str | None, Job]]
) -> Iterator[tuple[Task, Job]]:
    """Each scheduled task with each job that runs one of its commands, wherever output goes.

    `jobs` has a command, as text or arguments; its user, or None for any; and the job itself.
    """
    by_command: dict[str, list[tuple[str | None, Job]]] = {}
    for command, user, job in jobs:
        by_command.setdefault(_comparable(command), []).append((user, job))
    for task in tasks:
        if not task.enabled or task.timing == ManualTrigger():
            continue
        found: list[Job] = []
        for argv, task_user in _commands(task):
            for user, job in by_command.get(_comparable(argv), ()):
                is_default = task_user in (SERVICE_USER, None)
                if (is_default or user in (task_user, None)) and job not in found:
                    found.append(job)
                    yield task, job


def _commands(task: Task) -> Iterator[tuple[Sequence[str], str | None]]:
    if isinstance(task.target, FileTarget):
        yield task.target.argv, task.user
    elif isinstance(task.target, StepsTarget):
        yield from ((step.argv, step.user or task.user) for step in task.target.steps)


def _comparable(command: str | Sequence[str]) -> str:
    """Without its shell, extra spaces, last redirections, or a standard folder of programs."""
    if not isinstance(command, str):
        command = command[-1] if list(command[-2:-1]) == ["-c"] else shlex.join(command)
    text = re.sub(r"^(/usr)?(/local)?/s?bin/", "", " ".join(command.split()))
    return re.sub(r"( ?[12&]?>>? ?[^ >]+){1,3}$", "", text)
