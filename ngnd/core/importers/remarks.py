"""What an import tells the person who runs it."""

from __future__ import annotations

from typing import NamedTuple


class ImportRemark(NamedTuple):
    """A warning about a line of a crontab or a unit file."""

    file: str
    line: int  # 0 if it is about the whole file
    text: str
    fatal: bool = False  # the job is not carried over

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        prefix = "not imported: " if self.fatal else ""
        return f"{place}: {prefix}{self.text}"
