"""What is wrong with something that a person wrote, and how to fix it."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import NamedTuple

SOURCE_KEY = "@schedule"  # the key under which a failing source is reported


class Problem(NamedTuple):
    """One mistake in a definition, a source or the settings, and where it is."""

    file: str
    line: int | None
    field: str | None
    message: str  # the fault, then the likely fix
    key: str | None = None

    def __str__(self) -> str:
        place = self.file if self.line is None else f"{self.file}:{self.line}"
        return ": ".join(part for part in (place, self.field, self.message) if part)


class ProblemIndex:
    """Finds the problems that concern a task."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self._by_key: dict[str, list[Problem]] = {}
        self._keyless_by_file: dict[str | None, list[Problem]] = {}
        for problem in problems:
            if problem.key is None:
                self._keyless_by_file.setdefault(problem.file, []).append(problem)
            else:
                self._by_key.setdefault(problem.key, []).append(problem)

    def of_task(self, key: str, file: str | None) -> list[Problem]:
        """A file that cannot be parsed gives no key, so its problems concern all of its tasks."""
        return self._by_key.get(key) or self._keyless_by_file.get(file, [])


class InvalidError(ValueError):
    """A value that cannot be used. The message has the fault, then the likely fix."""


class RefusedError(Exception):
    """Something that ngnd will not or cannot do. Commands print the message and exit 1."""


def refuse_if_rejected(key: str, problems: Iterable[Problem]) -> None:
    """Raise RefusedError if `key` is missing because its definition was rejected.

    A file that cannot be parsed gives no key, so its name is compared instead.
    """
    for problem in problems:
        stem = os.path.splitext(problem.file)[0]
        if problem.key == key or (problem.key is None and stem.endswith(f"/{key}")):
            raise RefusedError(f"the definition of {key} is rejected: {problem}")
