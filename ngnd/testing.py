"""Calling a task's functions from a unit test, with no scheduler: see ngn-tasks(7)."""

from __future__ import annotations

import os
from collections.abc import Mapping

from ngnd.runtime.context import TaskContext
from ngnd.runtime.standalone import standalone_context


def context(
    folder: str | os.PathLike[str],
    env: Mapping[str, str] | None = None,
    params: Mapping[str, str] | None = None,
    *,
    key: str = "task",
) -> TaskContext:
    """A real `ctx` whose databases are in `folder`. `key` names the task, and so its database.

    `ctx.env` is a copy of this process's variables, with `env` and `params` on top.
    """
    variables = {**(env or {}), **(params or {})}
    for name, value in variables.items():
        if not isinstance(value, str):
            raise TypeError(f"{name} must be a string, as it is in a run, not {value!r}")
    os.makedirs(folder, exist_ok=True)
    ctx = standalone_context(os.path.realpath(folder), key, params or {})
    ctx.env = {**os.environ, **variables}
    return ctx
