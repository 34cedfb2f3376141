"""Tables that fit the terminal, and stay whole in a pipe."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, repeat
from typing import Any

from ngnd.cli.terminal import clean, coloured, columns, cut, one_line, paint, styled, width

Cell = str | tuple[str, str | None]  # a text, or a text and its style

GAP = "  "
NARROWEST = 12  # a column is not squeezed below this, as it would no longer say anything


def print_table(
    header: Sequence[str],
    rows: Iterable[Sequence[Cell]],
    *,
    right: Collection[int] = (),
    squeeze: Sequence[int] = (),
    indent: str = "",
) -> None:
    """Print rows under a header, which may be empty.

    The columns in `right` are aligned right. Those in `squeeze` give way on a narrow terminal.
    """
    cells = list(zip(*rows, strict=True)) or [()] * len(header)
    print_columns(header, cells, right=right, squeeze=squeeze, indent=indent)


def print_columns(
    header: Sequence[str],
    cells: Iterable[Iterable[Cell]],
    *,
    right: Collection[int] = (),
    squeeze: Sequence[int] = (),
    indent: str = "",
) -> None:
    """The same, given column by column."""
    laid = [_Column(header[index : index + 1], column) for index, column in enumerate(cells)]
    if laid and (room := columns()):
        spare = room - len(indent) - sum(len(GAP) + column.width for column in laid) + len(GAP)
        _squeeze([laid[index] for index in squeeze], -spare)
    colour = coloured(sys.stdout)
    texts = [column.render(index in right, colour) for index, column in enumerate(laid)]
    if lines := list(map(str.rstrip, map(GAP.join, zip(*texts, strict=True)))):
        print(indent + f"\n{indent}".join(lines))


def print_heading(text: str, style: str = "bold") -> None:
    print(f"\n{paint(text, style)}")


def print_facts(facts: Iterable[tuple[str, str]], indent: str = "") -> None:
    """Print labels beside their texts, which are never cut. Empty ones are left out."""
    facts = [(label, text) for label, text in facts if text]
    widest = max((len(label) for label, _ in facts), default=0)
    margin = " " * (len(indent) + widest + len(GAP))
    for label, text in facts:
        lines = wrap(text.rstrip("\n"), len(margin))
        print(indent + paint(label.ljust(widest), "dim") + GAP + f"\n{margin}".join(lines))


def wrap(text: str, margin: int) -> list[str]:
    """The clean lines of `text`, broken at spaces to fit a terminal beside a margin."""
    lines = clean(text).split("\n")
    room = (columns() or 0) - margin
    if room < 2 * NARROWEST or max(map(len, lines)) <= room:
        return lines
    from textwrap import TextWrapper

    wrapper = TextWrapper(room, break_long_words=False, break_on_hyphens=False)
    return [part for line in lines for part in wrapper.wrap(line) or [""]]


class _Column:
    def __init__(self, title: Sequence[str], cells: Iterable[Cell]) -> None:
        self.drawn: list[Cell] = [(text, "bold") for text in title]
        self.plain, self.plain_width = _if_plain(cells := list(cells))
        if not self.plain:
            self.drawn += cells
        # Cells repeat a lot, so each is measured and drawn once.
        self.texts = {
            cell: one_line(cell if isinstance(cell, str) else cell[0]) for cell in set(self.drawn)
        }
        self.width = max([self.plain_width, *map(width, self.texts.values())])

    def render(self, right: bool, colour: bool) -> Iterator[str]:
        drawn = {}
        for cell, text in self.texts.items():
            if (spare := self.width - width(text)) < 0:
                text = cut(text, self.width)
                spare = self.width - width(text)
            padding = " " * spare
            if colour and not isinstance(cell, str):
                text = styled(text, cell[1])
            drawn[cell] = padding + text if right else text + padding
        room = repeat(self.width)
        fitted = map(cut, self.plain, room) if self.plain_width > self.width else self.plain
        padded = map(str.rjust if right else str.ljust, fitted, room)
        return chain(map(drawn.__getitem__, self.drawn), padded)


def _if_plain(cells: list[Any]) -> tuple[list[str], int]:
    """The cells and their width, if all are ASCII with no style: those need only padding."""
    with contextlib.suppress(TypeError):
        if (whole := "".join(cells)).isascii() and whole.isprintable():
            return cells, max(map(len, cells), default=0)
    return [], 0


def _squeeze(giving: Sequence[_Column], excess: int) -> None:
    """Take `excess` cells from the widest of these columns; on a tie, from the first."""
    while giving and excess > 0:
        widest = max(giving, key=lambda column: column.width)
        if widest.width <= NARROWEST:
            return
        step = max(1, min(excess, widest.width - NARROWEST) // (2 * len(giving)))
        widest.width -= step
        excess -= step
