"""Patterns for paths: `*`, `?` and `[abc]` stay within a name, and `**` crosses folders."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase

from ngnd.core.problem import InvalidError

MAX_EXPANSIONS = 1000

_CHOICE = re.compile(r"\{([^{}]*,[^{}]*)\}")


def expand_braces(pattern: str) -> list[str]:
    """`*.{py,yaml}` as `*.py` and `*.yaml`."""
    patterns = [""]
    for index, part in enumerate(_CHOICE.split(pattern)):
        # The split gives plain text and the insides of braces by turns.
        choices = part.split(",") if index % 2 else [part]
        if len(patterns) * len(choices) > MAX_EXPANSIONS:
            raise InvalidError(f"its braces make over {MAX_EXPANSIONS:,} patterns; use * instead")
        patterns = [start + choice for start in patterns for choice in choices]
    return patterns


def matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    """A function that says whether a path matches any of the patterns."""
    split = [pattern.removeprefix("./").split("/") for pattern in patterns]
    return lambda path: any(_matches(parts, path.split("/")) for parts in split)


def _matches(parts: Sequence[str], names: Sequence[str]) -> bool:
    consumed = {0}  # each number of leading names that the parts so far can match
    for part in parts:
        if not consumed:
            return False
        if part == "**":
            consumed = set(range(min(consumed), len(names) + 1))
        else:
            consumed = {
                count + 1
                for count in consumed
                if count < len(names) and fnmatchcase(names[count], part)
            }
    return len(names) in consumed
