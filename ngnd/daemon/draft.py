"""The task that runs code from the dashboard's editor."""

from __future__ import annotations

import dataclasses
import os

from ngnd.core.problem import RefusedError
from ngnd.core.settings import Settings
from ngnd.core.task import Task
from ngnd.sources.check import read_task_file

DRAFT_KEY = "@live"


def draft_task(code: str, settings: Settings) -> Task:
    """Read `code` as if it were a task file of the project. This may block."""
    if settings.locations.root is None:
        raise RefusedError("the live editor is for projects only")
    path = os.path.join(settings.locations.definitions, "_live.py")
    task = read_task_file(path, settings, code=code, timing="@manual")
    return dataclasses.replace(task, key=DRAFT_KEY, overlap="allow", notify=None, ping=None)
