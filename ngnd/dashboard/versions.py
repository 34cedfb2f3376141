"""A version of a task as lines of text, and the difference between two."""

from __future__ import annotations

import difflib
from typing import Any, NamedTuple

from ngnd.api.history import Row, field_values
from ngnd.core.words import field_value

CONTEXT_LINES = 3
MAX_COMPARED_LINES = 1000  # difflib is quadratic, so a longer change is shown as replaced whole
MAX_LINES = 3000


class ListingLine(NamedTuple):
    """One line of a listing or of a diff."""

    kind: str  # same, added, removed or gap
    sign: str
    text: str


def definition_lines(version: Row) -> list[str]:
    fields = field_values(version).items()
    return "\n".join(_field_text(name, value) for name, value in fields).split("\n")


def _field_text(name: str, value: object) -> str:
    """Steps and parameters get a line each, so that a difference shows which one changed."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        return f"{name}:" + "".join(f"\n  - {field_value(item)}" for item in value)
    if isinstance(value, dict) and any(isinstance(item, dict) for item in value.values()):
        return f"{name}:" + "".join(f"\n  {key}: {field_value(value[key])}" for key in value)
    return f"{name}: {field_value(value)}"


def code_lines(version: Row) -> list[str]:
    return version["code"].removesuffix("\n").split("\n") if version["code"] else []


def numbered(lines: list[str]) -> list[ListingLine]:
    return _truncated(
        [ListingLine("same", str(number), text) for number, text in enumerate(lines, 1)]
    )


def difference(old: list[str], new: list[str]) -> list[ListingLine]:
    """The changed lines, with a few around them; nothing if there is no change."""
    head = _common_prefix_length(old, new)
    tail = _common_prefix_length(old[head:][::-1], new[head:][::-1])
    start, skipped_tail = max(0, head - CONTEXT_LINES), max(0, tail - CONTEXT_LINES)
    old, new = old[start : len(old) - skipped_tail], new[start : len(new) - skipped_tail]
    groups: list[Any] = [[("replace", 0, len(old), 0, len(new))]]
    if max(len(old), len(new)) <= MAX_COMPARED_LINES:
        groups = list(difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(CONTEXT_LINES))
    lines = []
    for group in groups:
        if first := start + group[0][3]:
            lines.append(ListingLine("gap", "⋯", f"line {first + 1}"))
        for tag, old_from, old_to, new_from, new_to in group:
            if tag == "equal":
                lines += [ListingLine("same", "", text) for text in new[new_from:new_to]]
            else:
                lines += [ListingLine("removed", "-", text) for text in old[old_from:old_to]]
                lines += [ListingLine("added", "+", text) for text in new[new_from:new_to]]
    return _truncated(lines)


def _common_prefix_length(old: list[str], new: list[str]) -> int:
    pairs = enumerate(zip(old, new, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(old), len(new)))


def _truncated(lines: list[ListingLine]) -> list[ListingLine]:
    if len(lines) <= MAX_LINES:
        return lines
    return [*lines[:MAX_LINES], ListingLine("gap", "⋯", f"{len(lines) - MAX_LINES:,} more lines")]
