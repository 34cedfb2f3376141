"""YAML as blocks, lists and text. No scalar gets a type here: its field decides that.

It works from the parser's events, since libyaml's composer recurses without a limit.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import yaml
from yaml import AliasEvent, MappingEndEvent, MappingStartEvent, ScalarEvent, SequenceEndEvent

from ngnd.core.definitions.definition import Definition, DefinitionError, file_error
from ngnd.core.definitions.located import LocatedDict, YamlNull
from ngnd.core.definitions.values import NO_BREAK_SPACE
from ngnd.core.problem import Problem

MAX_DEPTH = 16
MAX_VALUES = 500_000  # in a file, counting an alias as all that it stands for
MAX_TEXT_CHARS = 16 << 20  # counted likewise
MAX_MAPPINGS = 150_000  # as written; each takes far more memory than its text

_Parser = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_BLANKS = frozenset(("", "~", "null", "Null", "NULL"))
_FIELD_LINE = re.compile(r"\s*(?:- )?([a-z_]+):[ \t]+(\S.*)")
_ENABLED = re.compile(rb"^enabled:[ \t]+(\w+)[ \t]*(?:#.*)?\r?$", re.MULTILINE)
_TOO_DEEP = f"this is nested more than {MAX_DEPTH} deep"
_TOO_LARGE = (
    f"with its aliases written out, the file has over {MAX_VALUES:,} values"
    f" or {MAX_TEXT_CHARS >> 20}M of text; split it"
)
_TOO_MANY_MAPPINGS = f"the file has over {MAX_MAPPINGS:,} mappings; split it"
_QUOTE_ADVICE = "put the value in quotes"


def yaml_definitions(data: bytes, file: str, key: str) -> list[Definition]:
    """The definitions in a YAML file. One that is alone in the file has `key` by default."""
    try:
        parts = yaml_documents(data, file)
    except DefinitionError as error:
        # Whoever is stopping a task in a hurry should not have to fix its file first.
        stated = _ENABLED.findall(data)
        error.fields = {"enabled": stated[-1].decode()} if stated else {}
        raise
    found: list[LocatedDict] = []
    for line, document in parts:
        for item in document if isinstance(document, list) else [document]:
            if not isinstance(item, LocatedDict):
                raise file_error(
                    file, line, "this is not a task; write lines such as `schedule: ...`"
                )
            found.append(item)
            if len(found) > MAX_MAPPINGS:  # through aliases
                raise file_error(file, line, _TOO_MANY_MAPPINGS)
    fallback = key if len(found) == 1 else None
    return [Definition(block, file, block.line, fallback, True) for block in found]


def yaml_documents(data: bytes, file: str) -> list[tuple[int, Any]]:
    """Each document that holds anything, with its first line."""
    found = []
    try:
        reader = _YamlReader(_Parser(data).get_event, file)
        while (event := reader.next_event()) is not None:
            if isinstance(event, yaml.DocumentStartEvent):
                first = reader.next_event()
                if not isinstance(value := reader.read_value(first, 0), YamlNull):
                    found.append((first.start_mark.line + 1, value))
    except yaml.YAMLError as error:
        raise DefinitionError([_explain_syntax_error(error, data, file)]) from None
    return found


class _YamlReader:
    """Builds values from the parser's events, within the limits on depth and size."""

    __slots__ = ("anchors", "char_count", "file", "mapping_count", "next_event", "value_count")

    def __init__(self, next_event: Callable[[], Any], file: str) -> None:
        self.next_event = next_event
        self.file = file
        # Each anchor's value, and how many values and characters are in it.
        self.anchors: dict[str, tuple[Any, int, int]] = {}
        self.value_count = self.char_count = self.mapping_count = 0

    def read_value(self, event: Any, depth: int) -> Any:
        kind = type(event)
        if kind is AliasEvent:
            return self._resolve_alias(event)
        if event.tag is not None and event.tag != "tag:yaml.org,2002:str":
            raise self._error_at(event, f"YAML reads a leading ! as a tag; {_QUOTE_ADVICE}")
        value_count, char_count = self.value_count, self.char_count
        self.value_count = value_count + 1
        if value_count >= MAX_VALUES or char_count > MAX_TEXT_CHARS:
            raise self._error_at(event, _TOO_LARGE)
        if kind is ScalarEvent:
            value = event.value
            self.char_count = char_count + len(value)
            if value in _BLANKS and not event.style:
                value = YamlNull(value)
        elif depth >= MAX_DEPTH:
            raise self._error_at(event, _TOO_DEEP)
        elif kind is MappingStartEvent:
            value = self._read_mapping(event, depth + 1)
        else:
            value, next_event = [], self.next_event
            while type(item := next_event()) is not SequenceEndEvent:
                value.append(self.read_value(item, depth + 1))
        if event.anchor is not None:
            self.anchors[event.anchor] = (
                value,
                self.value_count - value_count,
                self.char_count - char_count,
            )
        return value

    def _read_mapping(self, start: Any, depth: int) -> LocatedDict:
        self.mapping_count += 1
        if self.mapping_count > MAX_MAPPINGS:
            raise self._error_at(start, _TOO_MANY_MAPPINGS)
        block, merged, next_event = LocatedDict(start.start_mark.line + 1), [], self.next_event
        while type(event := next_event()) is not MappingEndEvent:
            name = self.read_value(event, depth)
            if not isinstance(name, str):
                raise self._error_at(event, f"YAML reads {{ and [ as structure; {_QUOTE_ADVICE}")
            value = self.read_value(next_event(), depth)
            if name != "<<":
                block.put(name, value, event.start_mark.line + 1)
                continue
            others = value if isinstance(value, list) else [value]
            merged += others
            if not all(isinstance(other, LocatedDict) for other in others):
                raise self._error_at(event, "<< needs a mapping, or a list of them")
        for other in merged:
            block.repeats = block.repeats or other.repeats
            for name in [name for name in other if name not in block]:
                block.put(name, other[name], other.lines[name])
        return block

    def _resolve_alias(self, event: Any) -> Any:
        if event.anchor not in self.anchors:
            raise self._error_at(event, f"YAML reads a leading * as an alias; {_QUOTE_ADVICE}")
        value, value_count, char_count = self.anchors[event.anchor]
        self.value_count += value_count
        self.char_count += char_count
        if self.value_count > MAX_VALUES or self.char_count > MAX_TEXT_CHARS:
            raise self._error_at(event, _TOO_LARGE)
        return value

    def _error_at(self, event: Any, message: str) -> DefinitionError:
        return file_error(self.file, event.start_mark.line + 1, message)


def _explain_syntax_error(error: yaml.YAMLError, data: bytes, file: str) -> Problem:
    """The parser's error with its likely fix.

    Quotes nothing from the file but a schedule, since the line may hold a secret.
    """
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        line = data.count(b"\n", 0, getattr(error, "position", 0)) + 1
        message = "this is not UTF-8 text, or has a control character; save the file as UTF-8"
        return Problem(file, line, None, message)
    lines = [line.decode("utf-8-sig", "replace") for line in data.splitlines()]
    # An unclosed quote or bracket is noticed far from where it opened.
    mark = error.problem_mark
    if error.context and "block" not in error.context and error.context_mark:
        mark = error.context_mark
    index = min(mark.line, len(lines) - 1)
    field = _FIELD_LINE.match(lines[index])
    name, value = field.groups() if field else (None, "")
    fault = f"not valid YAML ({error.problem})"
    pasted = next((n for n in (index, index - 1) if n >= 0 and "\xa0" in lines[n]), None)
    if pasted is not None:
        return Problem(file, pasted + 1, None, f"{fault}; {NO_BREAK_SPACE}")
    if "nesting depth" in fault:  # a newer libyaml's own limit, met as it looks ahead
        message = _TOO_DEEP
    elif lines[index].startswith("```"):
        message = "this is a Markdown fence; take out the lines of ```"
    elif re.match(r" *(- *|\w+:)?\t", lines[index]):
        message = f"{fault}; indent with spaces, not tabs"
    elif name in ("schedule", "expression", "timing") and value[0] in "*@":
        expression = value.partition(" #")[0].strip()[:100]
        message = f'YAML cannot start a value with {value[0]}; quote it: {name}: "{expression}"'
    elif value[:1] in ("'", '"'):
        message = f"{fault}; check the quotes, or write the value on the lines after a |"
    elif value[:1] in tuple("*@%`&[{|>") or ": " in value or value.endswith(":"):
        message = f"{fault}; {_QUOTE_ADVICE}"
    else:
        message = f"{fault}; check the indentation, and that each name is followed by `: `"
    return Problem(file, index + 1, name, message)
