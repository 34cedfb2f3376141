"""A version of a task as lines of text, and the difference between two."""

from __future__ import annotations

import difflib
from typing import Any, NamedTuple

from ngnd.core.words import spell
from ngnd.store import queries
from ngnd.store.queries import Row

CONTEXT = 3
MAX_COMPARED = 1000  # changed lines; difflib is quadratic, so more are shown as replaced whole
MAX_LINES = 3000


class Line(NamedTuple):
    kind: str  # same, added, removed or gap
    sign: str
    text: str


def fields(version: Row | None) -> dict[str, Any]:
    rows = queries.definition(version["definition"]) if version else []
    return {row["field"]: row["value"] for row in rows}


def definition_lines(version: Row) -> list[str]:
    text = "\n".join(f"{name}: {spell(value)}" for name, value in fields(version).items())
    return text.split("\n")


def code_lines(version: Row) -> list[str]:
    return version["code"].removesuffix("\n").split("\n") if version["code"] else []


def numbered(lines: list[str]) -> list[Line]:
    return _cut([Line("same", str(number), text) for number, text in enumerate(lines, 1)])


def difference(old: list[str], new: list[str]) -> list[Line]:
    """The changed lines, with a few around them; nothing if there is no change."""
    head = _in_common(old, new)
    tail = _in_common(old[head:][::-1], new[head:][::-1])
    start, spare = max(0, head - CONTEXT), max(0, tail - CONTEXT)
    old, new = old[start : len(old) - spare], new[start : len(new) - spare]
    groups: list[Any] = [[("replace", 0, len(old), 0, len(new))]]
    if max(len(old), len(new)) <= MAX_COMPARED:
        groups = list(difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(CONTEXT))
    lines = []
    for group in groups:
        if first := start + group[0][3]:
            lines.append(Line("gap", "⋯", f"line {first + 1}"))
        for tag, old_from, old_to, new_from, new_to in group:
            if tag == "equal":
                lines += [Line("same", "", text) for text in new[new_from:new_to]]
            else:
                lines += [Line("removed", "-", text) for text in old[old_from:old_to]]
                lines += [Line("added", "+", text) for text in new[new_from:new_to]]
    return _cut(lines)


def _in_common(old: list[str], new: list[str]) -> int:
    pairs = enumerate(zip(old, new, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(old), len(new)))


def _cut(lines: list[Line]) -> list[Line]:
    if len(lines) <= MAX_LINES:
        return lines
    return [*lines[:MAX_LINES], Line("gap", "⋯", f"{len(lines) - MAX_LINES:,} more lines")]
