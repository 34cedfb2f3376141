"""Tables that fit the terminal, and stay whole in a pipe."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable, Sequence

from ngnd.cli.terminal import (
    coloured,
    columns,
    cut,
    escape_controls,
    one_line,
    styled,
    styled_for_stdout,
    width,
)

Cell = str | tuple[str, str | None]  # a text, or a text and its style

GAP = "  "
_MIN_COLUMN_WIDTH = 12  # a narrower column would no longer be readable


def print_table(
    header: Sequence[str],
    rows: Iterable[Sequence[Cell]],
    *,
    right: Collection[int] = (),
    squeeze: Sequence[int] = (),
    indent: str = "",
) -> None:
    """Print rows under a header, which may be empty.

    The columns in `right` are aligned right. Those in `squeeze` are cut short on a narrow terminal.
    """
    cells = list(zip(*rows, strict=True)) or [()] * len(header)
    table = [_Column(header[index : index + 1], column) for index, column in enumerate(cells)]
    if table and (room := columns()):
        needed = len(indent) + sum(column.width for column in table) + len(GAP) * (len(table) - 1)
        _squeeze([table[index] for index in squeeze], needed - room)
    colour = coloured(sys.stdout)
    texts = [column.render(index in right, colour) for index, column in enumerate(table)]
    lines = [indent + GAP.join(row).rstrip() for row in zip(*texts, strict=True)]
    if lines:
        print("\n".join(lines))


def print_heading(text: str, style: str = "bold") -> None:
    print(f"\n{styled_for_stdout(text, style)}")


def print_facts(facts: Iterable[tuple[str, str]], indent: str = "") -> None:
    """Print labels beside their texts, which are never cut. Empty ones are left out."""
    facts = [(label, text) for label, text in facts if text]
    widest = max((len(label) for label, _ in facts), default=0)
    margin = " " * (len(indent) + widest + len(GAP))
    for label, text in facts:
        lines = wrap(text.rstrip("\n"), len(margin))
        print(
            indent + styled_for_stdout(label.ljust(widest), "dim") + GAP + f"\n{margin}".join(lines)
        )


def wrap(text: str, margin: int) -> list[str]:
    """The escaped lines of `text`, broken at spaces to fit a terminal beside a margin."""
    lines = escape_controls(text).split("\n")
    room = (columns() or 0) - margin
    if room < 2 * _MIN_COLUMN_WIDTH or max(map(len, lines)) <= room:
        return lines
    from textwrap import TextWrapper  # not at start-up: most output fits

    wrapper = TextWrapper(room, break_long_words=False, break_on_hyphens=False)
    return [part for line in lines for part in wrapper.wrap(line) or [""]]


class _Column:
    """One column's cells, with its title first if it has one, and the width to print them in."""

    def __init__(self, title: Sequence[str], cells: Iterable[Cell]) -> None:
        self._cells: list[Cell] = [(text, "bold") for text in title]
        self._cells += cells
        # Cells repeat a lot, so each distinct one is measured and drawn once.
        self._texts = {
            cell: one_line(cell if isinstance(cell, str) else cell[0]) for cell in set(self._cells)
        }
        self.width = max(map(width, self._texts.values()), default=0)

    def render(self, align_right: bool, colour: bool) -> list[str]:
        drawn = {}
        for cell, text in self._texts.items():
            text = cut(text, self.width)
            padding = " " * (self.width - width(text))
            if colour and not isinstance(cell, str):
                text = styled(text, cell[1])
            drawn[cell] = padding + text if align_right else text + padding
        return [drawn[cell] for cell in self._cells]


def _squeeze(shrinkable: Sequence[_Column], excess: int) -> None:
    """Take `excess` cells from the widest of these columns; on a tie, from the first."""
    while shrinkable and excess > 0:
        widest = max(shrinkable, key=lambda column: column.width)
        if widest.width <= _MIN_COLUMN_WIDTH:
            return
        step = max(1, min(excess, widest.width - _MIN_COLUMN_WIDTH) // (2 * len(shrinkable)))
        widest.width -= step
        excess -= step
