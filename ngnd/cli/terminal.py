"""Printing to terminals and pipes. Text from users or jobs goes through `escape_controls`."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
from typing import TextIO

from ngnd.core.text import escape_controls as escape_controls
from ngnd.core.text import one_line as one_line

STYLES = {"bold": "1", "dim": "2", "red": "31", "green": "32", "yellow": "33", "cyan": "36"}
STATUS_STYLES = {
    "success": "green",
    "failure": "red",
    "skipped": "yellow",
    "running": "cyan",
    "pending": "cyan",
}


def width(text: str) -> int:
    """How many cells escaped text takes on a terminal."""
    if text.isascii():
        return len(text)
    from unicodedata import category, east_asian_width  # not at start-up: seldom needed

    return sum(
        2 if east_asian_width(char) in "WF" else 1
        for char in text
        if category(char) not in ("Mn", "Me", "Cf")
    )


def cut(text: str, cells: int) -> str:
    """`text`, shortened with an ellipsis if it is wider than `cells`."""
    if width(text) <= cells:
        return text
    text = text[:cells]
    while text and width(text) >= cells:
        text = text[:-1]
    return text + "…"


def columns() -> int | None:
    """The terminal's width, or None if stdout is not one: what is piped is never cut to fit."""
    with contextlib.suppress(OSError):
        return os.get_terminal_size(1).columns or 80
    return None


def coloured(stream: TextIO) -> bool:
    return not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb" and stream.isatty()


def styled(text: str, style: str | None) -> str:
    return f"\x1b[{STYLES[style]}m{text}\x1b[0m" if style and text else text


def styled_for_stdout(text: str, style: str | None) -> str:
    """`text` made safe for stdout, in colour if that is wanted there."""
    return styled(escape_controls(text), style if style and coloured(sys.stdout) else None)


def print_stderr(text: str) -> None:
    """Print a message on stderr, after whatever has been printed on stdout."""
    sys.stdout.flush()
    print(escape_controls(text), file=sys.stderr, flush=True)


def add_json_flag(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def print_json(value: object) -> None:
    # Indenting is much slower, so it is done only for a terminal.
    print(json.dumps(value, indent=2 if sys.stdout.isatty() else None))
