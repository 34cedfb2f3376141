"""Parsed values that know their line in a file, and the error that points to one of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ngnd.core.problem import InvalidError, Problem

ValuePath = Sequence[str | int]  # the names and list indexes that lead to a value in a definition


class LocatedDict(dict[str, Any]):
    """A mapping from a file, which knows the line of each name."""

    __slots__ = ("line", "lines", "repeats")

    def __init__(self, line: int | None) -> None:
        self.line = line
        self.lines: dict[str, int] = {}
        # A name that is given twice, with its second line.
        self.repeats: dict[str, int] | None = None

    def put(self, name: str, value: object, line: int) -> None:
        if name not in self.lines:
            self.lines[name] = line
        elif not self.repeats:  # one is enough to refuse the block
            self.repeats = {name: line}
        self[name] = value


class YamlNull(str):
    """A YAML null (`null`, `~` or no value at all) that keeps its text, as `cwd: ~` needs."""

    __slots__ = ()


class FieldError(InvalidError):
    """An invalid value, with the path that leads to it inside its definition."""

    def __init__(self, path: ValuePath, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.path, self.line = tuple(path), line

    @classmethod
    def below(cls, name: str | int, error: InvalidError) -> FieldError:
        """The same error, as seen from the mapping or list that has the value under `name`."""
        if isinstance(error, FieldError):
            return cls((name, *error.path), str(error), error.line)
        return cls((name,), str(error))

    def problem(self, top: object, file: str, line: int | None, key: str | None = None) -> Problem:
        """The error as a problem, at the line that its path leads to inside `top`."""
        for step in self.path:
            if isinstance(top, list) and isinstance(step, int):
                top = top[step]
            elif isinstance(top, LocatedDict) and isinstance(step, str):
                line, top = top.lines.get(step) or line, top.get(step)
        field = ".".join(step for step in self.path if isinstance(step, str))
        return Problem(file, self.line or line, field or None, str(self), key)
