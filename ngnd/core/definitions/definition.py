"""A definition as a parser hands it on: fields as written, not yet checked."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ngnd.core.definitions.located import LocatedDict
from ngnd.core.json_text import compact_json
from ngnd.core.problem import InvalidError, Problem
from ngnd.core.task import PythonTarget
from ngnd.core.triggers.registry import trigger_field_names


class Definition(NamedTuple):
    """The fields of one task as a source has them, and where they are."""

    fields: Mapping[str, Any]
    file: str = ""
    line: int | None = None
    key: str | None = None  # unless the fields have one
    handwritten: bool = False  # not a row, so a bare number is no duration
    script: PythonTarget | None = None
    # In a last good version: the entries that each `except` file had.
    except_files: Mapping[str, Sequence[str]] | None = None

    def with_schedule(self, schedule: str) -> Definition:
        """This definition with `schedule` in place of its own trigger."""
        names = trigger_field_names()
        fields = {name: value for name, value in self.fields.items() if name not in names}
        block = LocatedDict(self.line)
        block.update(fields, schedule=schedule)
        if isinstance(self.fields, LocatedDict):
            block.lines = {name: self.fields.lines[name] for name in fields}
            block.repeats = self.fields.repeats
        return self._replace(fields=block)

    def pack(self) -> str:
        """JSON from which a last good version is built again. The order is a stored format."""
        lines = self.fields.lines if isinstance(self.fields, LocatedDict) else {}
        script = self.script
        return compact_json(
            [
                self.fields,
                self.file,
                self.line,
                self.key,
                self.handwritten,
                [script.path, script.code, script.redacted_code] if script else None,
                lines if any(lines.values()) else None,
                *([self.except_files] if self.except_files else ()),
            ]
        )

    @classmethod
    def unpack(cls, packed: str) -> Definition:
        values, file, line, key, handwritten, packed_script, lines, *more = json.loads(packed)
        fields = LocatedDict(line)
        fields.update(values)
        fields.lines = lines or {}
        script = None
        if packed_script:
            path, code, redacted_code = packed_script
            script = PythonTarget(path=path, code=code, redacted_code=redacted_code)
        return cls(fields, file, line, key, handwritten, script, more[0] if more else None)


class DefinitionError(InvalidError):
    """A definition, or a whole file of them, cannot be used.

    `fields` are those that could still be read. `key_is_certain` says that its key cannot be a
    mistyped edit of another task's.
    """

    def __init__(
        self,
        problems: Iterable[Problem],
        fields: Mapping[str, Any] = {},
        key_is_certain: bool = False,
    ) -> None:
        self.problems, self.fields, self.key_is_certain = tuple(problems), fields, key_is_certain
        super().__init__("\n".join(map(str, self.problems)))


def file_error(file: str, line: int | None, message: str) -> DefinitionError:
    """An error about a whole file, not one of its fields."""
    return DefinitionError([Problem(file, line, None, message)])
