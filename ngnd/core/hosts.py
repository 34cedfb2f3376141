"""Which hosts may run a task: its `hosts`, matched against each host's name and labels."""

from __future__ import annotations

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from ngnd.core.problem import InvalidError

MAX_LABELS = 100  # of a host, and patterns of a task

_LABEL = re.compile(r"[\w.-]{1,253}")
_PATTERN = re.compile(r"[\w.*?!\[\]-]{1,253}")


class Host(NamedTuple):
    """A machine that runs a scheduler."""

    name: str
    labels: tuple[str, ...] = ()

    def matches(self, patterns: Sequence[str]) -> bool:
        """Whether a task with these `hosts` may run here. The short name counts too."""
        if not patterns:
            return True
        name = self.name.lower()
        names = (name, name.partition(".")[0], *self.labels)
        return any(fnmatchcase(each, pattern) for each in names for pattern in patterns)


def parse_label(text: str) -> str:
    if not _LABEL.fullmatch(text):
        raise InvalidError("may have only letters, digits and . _ -; write several as [gpu, eu]")
    return text.lower()


def parse_host_pattern(text: str) -> str:
    if not _PATTERN.fullmatch(text):
        raise InvalidError('must be a label, a host name or a glob; write several as [gpu, "db-*"]')
    return text.lower()


def is_pinned(patterns: Sequence[str]) -> bool:
    """Whether they are one plain name, which is taken to be that of one host."""
    return len(patterns) == 1 and _LABEL.fullmatch(patterns[0]) is not None


def no_host_detail(patterns: Sequence[str]) -> str:
    return f"hosts: {', '.join(patterns)}"
