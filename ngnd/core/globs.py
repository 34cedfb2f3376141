"""Patterns for paths: `*`, `?` and `[abc]` stay within a name, and `**` crosses folders."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase

from ngnd.core.problem import InvalidError

MAX_CHOICES = 1000

_CHOICE = re.compile(r"\{([^{}]*,[^{}]*)\}")


def spelled_out(pattern: str) -> list[str]:
    """`*.{py,yaml}` as `*.py` and `*.yaml`."""
    patterns = [""]
    for index, part in enumerate(_CHOICE.split(pattern)):
        choices = part.split(",") if index % 2 else [part]
        if len(patterns) * len(choices) > MAX_CHOICES:
            raise InvalidError(f"its braces make over {MAX_CHOICES:,} patterns; use * instead")
        patterns = [start + choice for start in patterns for choice in choices]
    return patterns


def matcher(patterns: Iterable[str]) -> Callable[[str], bool]:
    split = [pattern.removeprefix("./").split("/") for pattern in patterns]
    return lambda path: any(_matches(parts, path.split("/")) for parts in split)


def _matches(parts: Sequence[str], names: Sequence[str]) -> bool:
    reached = {0}  # how many names the parts so far can stand for
    for part in parts:
        if part == "**":
            reached = set(range(min(reached, default=len(names) + 1), len(names) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(names) and fnmatchcase(names[at], part)}
    return len(names) in reached
