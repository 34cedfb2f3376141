"""Definitions as rows: of a table, or of a JSON list."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from ngnd.core.definitions.definition import Definition, DefinitionError
from ngnd.core.definitions.fields import FIELDS
from ngnd.core.definitions.keys import KEY
from ngnd.core.definitions.located import LocatedDict
from ngnd.core.definitions.reconcile import require_list
from ngnd.core.definitions.values import Schema
from ngnd.core.problem import InvalidError, Problem

MAX_PARTS = 1_000_000  # of JSON, counted before parsing: each may take 80 bytes
DEFAULT_QUERY = (
    "SELECT key, expression, target, timezone, enabled, retry, timeout, options"
    " FROM task_definitions"
)
_OPENING = re.compile(r"[ \t\r\n]*\[[ \t\r\n]*")
_BETWEEN = re.compile(r"[ \t\r\n]*(?:,[ \t\r\n]*|(\][ \t\r\n]*\Z))")


def read_json(text: str, most: int = MAX_PARTS) -> Any:
    """Objects become blocks, so that a name given twice is noticed."""
    _refuse_many_parts(text, most)
    try:
        return _decode(text)
    except json.JSONDecodeError as error:
        raise InvalidError(f"is not valid JSON: {error.msg}, at character {error.pos}") from None
    except (ValueError, RecursionError):
        raise InvalidError("is not valid JSON, or is nested too deeply") from None


def json_items(text: str) -> Iterator[str]:
    """The text of each item of a list. Parsed all at once, a long one takes ten times its size."""
    _refuse_many_parts(text, MAX_PARTS)
    skip = json.JSONDecoder().raw_decode
    gap = _OPENING.match(text)
    with contextlib.suppress(ValueError, RecursionError):
        while gap:
            end = skip(text, gap.end())[1]
            yield text[gap.end() : end]
            if (gap := _BETWEEN.match(text, end)) and gap[1]:
                return
    if require_list(read_json(text)):  # which says what is wrong, unless the list is empty
        raise InvalidError("is not valid JSON")


def _refuse_many_parts(text: str, most: int) -> None:
    if len(text) > most and sum(text.count(mark) for mark in "[{,") > most:
        raise InvalidError(f"has more than {most:,} parts; split it")


def _block(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(plain := dict(pairs)) == len(pairs):
        return plain
    block = LocatedDict(None)
    for name, value in pairs:
        block.put(name, value, 0)
    return block


_decode = json.JSONDecoder(object_pairs_hook=_block).decode  # `loads` makes one for each call


def _takes(schema: Schema, kind: str) -> bool:
    return schema.get("type") == kind or any(_takes(one, kind) for one in schema.get("anyOf", ()))


# A column can hold a mapping or a list only as JSON.
_JSON_COLUMNS = {
    name: tuple(
        start
        for start, kind in (("{", "object"), ("[", "array"))
        if _takes(field.kind.schema, kind)
    )
    for name, field in FIELDS.items()
} | {"options": ("",), "target": ("",), "command": ('["',), "condition": ('["',)}


class RowParser:
    """A row's columns are fields, and `options` holds more. NULL and '' leave a field unset."""

    def __init__(self, place: str = "row") -> None:
        self._place = place

    def parse(self, entry: Any) -> Definition:
        if hasattr(entry, "_asdict"):  # a named tuple, or SQLAlchemy's row
            entry = entry._asdict()
        elif hasattr(entry, "keys") and not isinstance(entry, dict):  # sqlite3's, or asyncpg's
            entry = dict(entry)
        if not isinstance(entry, dict):
            problem = Problem(self._place, None, None, "an entry is not an object of fields")
            raise DefinitionError([problem])
        try:
            key = KEY.read(entry.get("key"), False)
        except InvalidError:
            key = None
        # A task's data folder is found from this, so a key must not add steps to the path.
        file = f"{self._place}#{key.replace('/', '%2F')}" if key else self._place
        fields, problems = LocatedDict(None), []
        fields.repeats = entry.repeats if isinstance(entry, LocatedDict) else None
        for name, value in entry.items():
            try:
                if value is not None and value != "":
                    _put(fields, name, _value(name, value))
            except InvalidError as error:
                problems.append(Problem(file, None, name, str(error), key))
        if problems:
            raise DefinitionError(problems, fields, key_is_certain=key is not None)
        return Definition(fields, file)


def _value(name: str, value: Any) -> object:
    if isinstance(value, str):
        is_json = value.lstrip().startswith(_JSON_COLUMNS.get(name, ()))
        return read_json(value, MAX_PARTS // 10) if is_json else value
    if isinstance(value, timedelta):
        return f"{value // timedelta(milliseconds=1)}ms"
    return float(value) if type(value).__name__ == "Decimal" else value  # spares its import


def _put(fields: LocatedDict, name: str, value: Any) -> None:
    if name != "options":
        fields.put(name, value, 0)
    elif isinstance(value, dict):
        fields.repeats = fields.repeats or getattr(value, "repeats", None)
        for name, item in value.items():
            if item is not None:
                fields.put(name, item, 0)
    elif value is not None:
        raise InvalidError('must be a JSON object of fields, such as {"overlap": "allow"}')
