"""A definition as a parser hands it on: fields as written, not yet checked."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ngnd.core.definitions.blocks import Block as Block
from ngnd.core.definitions.blocks import PartError as PartError
from ngnd.core.problem import InvalidError, Problem
from ngnd.core.task import PythonTarget
from ngnd.core.triggers.registry import trigger_field_names


class Definition(NamedTuple):
    fields: Mapping[str, Any]
    file: str = ""
    line: int | None = None
    key: str | None = None  # unless the fields have one
    typed: bool = False  # by a person, so a bare number is no duration
    script: PythonTarget | None = None

    def with_schedule(self, schedule: str) -> Definition:
        """This definition with `schedule` in place of its own trigger."""
        names = trigger_field_names()
        fields = {name: value for name, value in self.fields.items() if name not in names}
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
