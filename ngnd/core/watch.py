"""What a `watch` looks for, and how it tells one file from another."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from typing import NamedTuple

from ngnd.core.globs import expand_braces, matcher
from ngnd.core.problem import InvalidError
from ngnd.core.timing import Instant, Millis

_WILDCARD = re.compile(r"[*?[{]")
_ESCAPED = re.compile(r"\[([*?[])\]")


class FileWatch(NamedTuple):
    """The value of the `watch` field."""

    glob: str
    settle: Millis | None = None  # how long a file must stay unchanged, even after it is closed


class WatchedFile(NamedTuple):
    """A file as it was at one moment. If any part differs, it is another file.

    The ledger stores it as a list, so the order does not change.
    """

    path: str
    inode: int
    size: int
    mtime_ns: int


class FinishedFile(NamedTuple):
    """A file whose fire is over."""

    file: WatchedFile
    ended_at: Instant


class FilePattern:
    """A glob, as the folder to watch and a pattern for the paths below that folder."""

    def __init__(self, glob: str) -> None:
        parts = re.sub("/+", "/", glob).split("/")
        plain = 0
        while plain < len(parts) - 1 and not _WILDCARD.search(_ESCAPED.sub("", parts[plain])):
            plain += 1
        self.folder = _ESCAPED.sub(r"\1", "/".join(parts[:plain])) or "/"
        self.below_folder = "/".join(parts[plain:])
        patterns = expand_braces(self.below_folder)
        self._split = [pattern.split("/") for pattern in patterns]
        if any(name.startswith(".") for names in self._split for name in names):
            raise InvalidError("names a dot-file, and those never fire; use another name")
        self.matches = matcher(patterns)

    def may_match_below(self, subfolder: str) -> bool:
        """Whether a folder, given by its path below `folder`, can hold a matching file."""
        names = subfolder.split("/")
        return any(_may_match_below(parts, names) for parts in self._split)


def _may_match_below(parts: list[str], names: list[str]) -> bool:
    for part, name in zip(parts, names, strict=False):
        if part == "**":
            return True
        if not fnmatchcase(name, part):
            return False
    return len(names) < len(parts)
