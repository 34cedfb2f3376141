"""A definition as a parser hands it on: fields as written, not yet checked."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ngnd.core.problem import InvalidError, Problem
from ngnd.core.task import PythonTarget

SCHEDULES = ("schedule", "expression", "timing", "every", "after")

Path = Sequence[str | int]  # the way from a definition's top to one of its values


class Block(dict[str, Any]):
    """A mapping from a file, which knows the line of each name."""

    __slots__ = ("line", "lines", "repeats")

    def __init__(self, line: int | None) -> None:
        self.line = line
        self.lines: dict[str, int] = {}
        self.repeats: dict[str, int] | None = None  # name -> the line where it stands again

    def put(self, name: str, value: object, line: int) -> None:
        if name not in self.lines:
            self.lines[name] = line
        elif not self.repeats:  # one is enough to refuse the block
            self.repeats = {name: line}
        self[name] = value


class Blank(str):
    """YAML's ways to write nothing: `null`, `~`, or no value at all. A field may want the text."""

    __slots__ = ()


class Definition(NamedTuple):
    fields: Mapping[str, Any]
    file: str = ""
    line: int | None = None
    key: str | None = None  # unless the fields have one
    typed: bool = False  # by a person, so a bare number is no duration
    script: PythonTarget | None = None

    def with_schedule(self, schedule: str) -> Definition:
        fields = {name: value for name, value in self.fields.items() if name not in SCHEDULES}
        block = Block(self.line)
        block.update(fields, schedule=schedule)
        if isinstance(self.fields, Block):
            block.lines = {name: self.fields.lines[name] for name in fields}
            block.repeats = self.fields.repeats
        return self._replace(fields=block)

    def pack(self) -> str:
        lines = self.fields.lines if isinstance(self.fields, Block) else {}
        return _encode([*self, lines if any(lines.values()) else None])

    @classmethod
    def unpack(cls, packed: str) -> Definition:
        fields, file, line, key, typed, script, lines = json.loads(packed)
        block = Block(line)
        block.update(fields)
        block.lines = lines or {}
        return cls(block, file, line, key, typed, script and PythonTarget(*script))


def _plain(value: Any) -> object:
    return [value.path, value.code, value.shown_code]


_encode = json.JSONEncoder(separators=(",", ":"), default=_plain, check_circular=False).encode


class DefinitionError(InvalidError):
    """`fields` are those that could be read. `sure`: its key cannot be a slip in another's."""

    def __init__(
        self, problems: Iterable[Problem], fields: Mapping[str, Any] = {}, sure: bool = False
    ) -> None:
        self.problems, self.fields, self.sure = tuple(problems), fields, sure
        super().__init__("\n".join(map(str, self.problems)))


def file_error(file: str, line: int | None, message: str) -> DefinitionError:
    return DefinitionError([Problem(file, line, None, message)])


class PartError(InvalidError):
    """A fault inside a value."""

    def __init__(self, path: Path, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.path, self.line = tuple(path), line

    @classmethod
    def below(cls, name: str | int, error: InvalidError) -> PartError:
        if isinstance(error, PartError):
            return cls((name, *error.path), str(error), error.line)
        return cls((name,), str(error))

    def problem(self, top: object, file: str, line: int | None, key: str | None = None) -> Problem:
        for step in self.path:
            if isinstance(top, list) and isinstance(step, int):
                top = top[step]
            elif isinstance(top, Block) and isinstance(step, str):
                line, top = top.lines.get(step) or line, top.get(step)
        field = ".".join(step for step in self.path if isinstance(step, str))
        return Problem(file, self.line or line, field or None, str(self), key)
