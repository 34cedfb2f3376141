"""Tables that fit the terminal, and stay whole in a pipe."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable, Sequence
from itertools import repeat
from typing import Any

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

    def __init__(self, title: Sequence[str], cells: Sequence[Cell]) -> None:
        # Plain cells, such as keys, need only padding. That is a third of the time of a long list.
        self._plain_cells = _if_all_plain(cells)
        self._plain_width = max(map(len, self._plain_cells), default=0)
        self._cells: list[Cell] = [(text, "bold") for text in title]
        if not self._plain_cells:
            self._cells += cells
        # Other cells repeat a lot, so each distinct one is measured and drawn once.
        self._texts = {
            cell: one_line(cell if isinstance(cell, str) else cell[0]) for cell in set(self._cells)
        }
        self.width = max([self._plain_width, *map(width, self._texts.values())])

    def render(self, align_right: bool, colour: bool) -> list[str]:
        drawn = {}
        for cell, text in self._texts.items():
            text = cut(text, self.width)
            padding = " " * (self.width - width(text))
            if colour and not isinstance(cell, str):
                text = styled(text, cell[1])
            drawn[cell] = padding + text if align_right else text + padding
        plain, pad = self._plain_cells, str.rjust if align_right else str.ljust
        if self.width < self._plain_width:
            plain = [cut(text, self.width) for text in plain]
        return [*map(drawn.__getitem__, self._cells), *map(pad, plain, repeat(self.width))]


def _if_all_plain(cells: Sequence[Any]) -> Sequence[str]:
    """The cells if each is printable ASCII with no style, and otherwise none."""
    try:
        text = "".join(cells)
    except TypeError:  # one has a style
        return ()
    return cells if text.isascii() and text.isprintable() else ()


def _squeeze(shrinkable: Sequence[_Column], excess: int) -> None:
    """Take `excess` cells from the widest of these columns; on a tie, from the first."""
    while shrinkable and excess > 0:
        widest = max(shrinkable, key=lambda column: column.width)
        if widest.width <= _MIN_COLUMN_WIDTH:
            return
        step = max(1, min(excess, widest.width - _MIN_COLUMN_WIDTH) // (2 * len(shrinkable)))
        widest.width -= step
        excess -= step
