"""What is wrong with something that a person wrote, and how to mend it."""

from __future__ import annotations

from typing import NamedTuple

SOURCE_KEY = "@schedule"  # the key under which a failing source is reported


class Problem(NamedTuple):
    file: str
    line: int | None
    field: str | None
    message: str  # the fault, then the likely fix
    key: str | None = None

    def __str__(self) -> str:
        place = self.file if self.line is None else f"{self.file}:{self.line}"
        return ": ".join(part for part in (place, self.field, self.message) if part)


class InvalidError(ValueError):
    """A value that cannot be used. The message has the fault, then the likely fix."""


class RefusedError(Exception):
    """Something that ngnd will not or cannot do. Commands print the message and exit 1."""
