"""Choosing the tasks that a pattern on the command line names."""

from __future__ import annotations

from collections.abc import Callable, Collection
from fnmatch import fnmatchcase

from ngnd.core import globs
from ngnd.core.task import Task


def task_matcher(pattern: str, root: str | None) -> Callable[[Task], bool]:
    """Matches a task by its key, or by its file's path below the project or its tasks folder."""
    name_matches = globs.matcher([pattern.removeprefix("./")])

    def task_matches(task: Task) -> bool:
        path = task.origin.file
        relative_path = path.removeprefix(f"{root}/")
        names = (task.key, path, relative_path, relative_path.removeprefix("tasks/"))
        return task.key == pattern or any(name_matches(name) for name in names)

    return task_matches


def is_glob(pattern: str) -> bool:
    return any(char in pattern for char in "*?[")


def select_keys(pattern: str, keys: Collection[str], *, literally: bool = False) -> list[str]:
    """The key that is `pattern`, or else those that match it as a glob, sorted.

    A key is not a path, so `*` matches a `/` too.
    """
    if pattern in keys:
        return [pattern]
    return [] if literally else sorted(key for key in keys if fnmatchcase(key, pattern))
