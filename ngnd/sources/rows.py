"""Definitions as rows: of a table, or of a JSON list."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from datetime import date, timedelta
from typing import Any

from ngnd.core.definitions.definition import Definition, DefinitionError
from ngnd.core.definitions.fields import FIELDS
from ngnd.core.definitions.keys import KEY
from ngnd.core.definitions.located import LocatedDict
from ngnd.core.definitions.reconcile import require_list
from ngnd.core.definitions.values import Schema
from ngnd.core.problem import InvalidError, Problem

# Limits on the values in a JSON text. They are counted before parsing: each may take 80 bytes.
MAX_PARTS = 1_000_000
MAX_COLUMN_PARTS = 100_000
COLUMNS = ("key", "expression", "target", "timezone", "enabled", "retry", "timeout", "options")
DEFAULT_QUERY = f"SELECT {', '.join(COLUMNS)} FROM task_definitions"
_LIST_START = re.compile(r"[ \t\r\n]*\[[ \t\r\n]*")
_COMMA_OR_LIST_END = re.compile(r"[ \t\r\n]*(?:,[ \t\r\n]*|(\][ \t\r\n]*\Z))")


def read_json(text: str, max_parts: int = MAX_PARTS) -> Any:
    """Parse JSON. An object with a repeated name becomes a `LocatedDict`, which records that."""
    _refuse_many_parts(text, max_parts)
    try:
        return _decode(text)
    except json.JSONDecodeError as error:
        raise InvalidError(f"is not valid JSON: {error.msg}, at character {error.pos}") from None
    except (ValueError, RecursionError):
        raise InvalidError("is not valid JSON, or is nested too deeply") from None


def json_items(text: str) -> Iterator[str]:
    """The text of each item of a list. Parsed all at once, a long one takes ten times its size."""
    _refuse_many_parts(text, MAX_PARTS)
    decode_item = json.JSONDecoder().raw_decode
    separator = _LIST_START.match(text)
    with contextlib.suppress(ValueError, RecursionError):
        while separator:
            end = decode_item(text, separator.end())[1]
            yield text[separator.end() : end]
            if (separator := _COMMA_OR_LIST_END.match(text, end)) and separator[1]:
                return
    if require_list(read_json(text)):  # raises the precise error, unless the list is empty
        raise InvalidError("is not valid JSON")


def _refuse_many_parts(text: str, max_parts: int) -> None:
    if len(text) > max_parts and sum(text.count(mark) for mark in "[{,") > max_parts:
        raise InvalidError(f"has more than {max_parts:,} parts; split it")


def _make_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(plain := dict(pairs)) == len(pairs):
        return plain
    located = LocatedDict(None)
    for name, value in pairs:
        located.put(name, value, 0)
    return located


_decode = json.JSONDecoder(object_pairs_hook=_make_object).decode  # `loads` makes one for each call


def _accepts(schema: Schema, kind: str) -> bool:
    return schema.get("type") == kind or any(_accepts(one, kind) for one in schema.get("anyOf", ()))


def _json_prefixes(schema: Schema) -> tuple[str, ...]:
    starts = {"object": "{", "array": "["}
    return tuple(start for kind, start in starts.items() if _accepts(schema, kind))


# A column can hold a mapping or a list only as JSON. Its text is parsed if it starts like this.
_JSON_PREFIXES = {name: _json_prefixes(field.kind.schema) for name, field in FIELDS.items()} | {
    "options": ("",),  # always
    "target": ("",),
    "command": ('["',),  # a shell command may start with `[ -f`
    "condition": ('["',),
    "finally": ('["', '{"'),  # or with `{ `
}


class RowParser:
    """Turns a database row or a JSON object into a definition.

    Its columns are fields, and `options` holds more as JSON. NULL and '' leave a field unset.
    """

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
        # A task's data folder is derived from this, so a key must not add path components.
        file = f"{self._place}#{key.replace('/', '%2F')}" if key else self._place
        fields, problems = LocatedDict(None), []
        fields.repeats = entry.repeats if isinstance(entry, LocatedDict) else None
        for name, value in entry.items():
            try:
                if value is not None and value != "":
                    _add_column(fields, name, _column_value(name, value))
            except InvalidError as error:
                problems.append(Problem(file, None, name, str(error), key))
        if problems:
            raise DefinitionError(problems, fields, key_is_certain=key is not None)
        return Definition(fields, file)


def _column_value(name: str, value: Any) -> object:
    if isinstance(value, str):
        is_json = value.lstrip().startswith(_JSON_PREFIXES.get(name, ()))
        return read_json(value, MAX_COLUMN_PARTS) if is_json else value
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, timedelta):
        return f"{value // timedelta(milliseconds=1)}ms"
    return float(value) if type(value).__name__ == "Decimal" else value  # without importing decimal


def _add_column(fields: LocatedDict, name: str, value: Any) -> None:
    if name != "options":
        fields.put(name, value, 0)
    elif isinstance(value, dict):
        fields.repeats = fields.repeats or getattr(value, "repeats", None)
        for name, item in value.items():
            if item is not None:
                fields.put(name, item, 0)
    elif value is not None:
        raise InvalidError('must be a JSON object of fields, such as {"overlap": "allow"}')
