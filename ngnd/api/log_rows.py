"""Reading rows of `logs` as text, whichever release wrote them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from ngnd.core.terminal_text import styled_text, without_colours

_Row = dict[str, Any]

# Release 0.1.0 cut a long line into rows of 16K, or up to a character or two less.
_MIN_OLD_PIECE_BYTES = (16 << 10) - 8
_OLD_GAP_NOTICE = " bytes of output left out here (limits.output)"


def in_current_form(row: _Row) -> _Row:
    """A row of release 0.1.0, which kept output as it came, as if this release had written it."""
    if row["continued"] is not None:
        return row
    raw = row["value"]
    styled = styled_text(raw)
    plain = without_colours(styled)
    number = raw.removesuffix(_OLD_GAP_NOTICE) if row["stream"] == "ngn" else ""
    return row | {
        "value": plain,
        "styled": styled if styled != plain else None,
        "continued": int("\n" not in raw and len(raw.encode()) >= _MIN_OLD_PIECE_BYTES),
        "left_out": int(number) if number.isdecimal() else None,
    }


class LineJoiner:
    """Puts the pieces of a long line together, in a row that takes the place of the last piece."""

    def __init__(self) -> None:
        self._pieces: dict[str, list[_Row]] = {}  # by stream

    def add(self, row: _Row) -> list[_Row]:
        """The rows that are now whole."""
        if row["left_out"]:
            return [*self.finish(), row]
        self._pieces.setdefault(row["stream"], []).append(row)
        return [] if row["continued"] else [_joined(self._pieces.pop(row["stream"]))]

    def finish(self) -> list[_Row]:
        """The lines whose ends have not come."""
        unfinished, self._pieces = self._pieces, {}
        return [_joined(pieces) for pieces in unfinished.values()]


def whole_lines(rows: Iterable[_Row]) -> Iterator[_Row]:
    """The rows, with the pieces of each long line as one."""
    joiner = LineJoiner()
    for row in rows:
        yield from joiner.add(row)
    yield from joiner.finish()


def _joined(pieces: list[_Row]) -> _Row:
    if len(pieces) == 1:
        return pieces[0]
    plain = "".join(piece["value"] for piece in pieces)
    styled = "".join(piece["styled"] or piece["value"] for piece in pieces)
    return pieces[-1] | {"value": plain, "styled": styled if styled != plain else None}
