"""A run's output on a page: which rows to show, and their text with its colours and marks."""

from __future__ import annotations

import bisect
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from flask import request
from markupsafe import Markup, escape

from ngnd.api import search
from ngnd.api.history import Row
from ngnd.api.log_rows import whole_lines
from ngnd.core.terminal_text import spans
from ngnd.dashboard.site import int_arg, page_context

MAX_PAGE_ROWS = 500
MAX_PAGE_CHARS = 100_000  # past which no further row is added
MAX_MARKS = 200  # in one row

_Range = tuple[int, int]  # of characters: the first, and the one after the last


class OutputPage(NamedTuple):
    """Part of a run's log, and whether there is more on either side."""

    rows: list[Row]  # each with its text as `html`
    first_seq: int
    last_seq: int
    earlier: bool
    later: bool
    step: str | None  # the only one whose output this is


def requested_page(run_id: int) -> OutputPage:
    """The part of the log beyond `after`, or up to `before`, or with row `at`, or at the end."""
    step = request.args.get("step") or None
    if "after" in request.args:
        seq = int_arg("after")
        rows = _read(run_id, step, seq, backwards=False)
    else:
        seq, at = -1, int_arg("at")
        rows = _read(run_id, step, int_arg("before"), backwards=True)
        if rows and at < rows[0]["seq"]:
            rows = _read(run_id, step, at - 1, backwards=False)
    if not rows:
        return OutputPage([], seq, seq, False, False, step)
    history, first, last = page_context().history, rows[0]["seq"], rows[-1]["seq"]
    return OutputPage(
        _with_html(rows),
        first,
        last,
        any(search.run_log(history, run_id, first, backwards=True, step=step)),
        any(search.run_log(history, run_id, last, backwards=False, step=step)),
        step,
    )


def _read(run_id: int, step: str | None, seq: int, *, backwards: bool) -> list[Row]:
    rows: list[Row] = []
    size = 0
    found = search.run_log(page_context().history, run_id, seq, backwards=backwards, step=step)
    for row in itertools.islice(found, MAX_PAGE_ROWS):
        rows.append(row)
        if (size := size + len(row["value"])) > MAX_PAGE_CHARS:
            break
    return sorted(rows, key=lambda row: row["seq"])


def _with_html(rows: list[Row]) -> list[Row]:
    """A link from a search names a line, as `at` and `line`, and the text to mark, as `q`."""
    at, line, text = int_arg("at"), int_arg("line", 0), request.args.get("q", "")
    target_stream = next((row["stream"] for row in rows if row["seq"] == at), None)
    shown = []
    for row in whole_lines(rows):
        anchor = None
        # The pieces of a long line have become one row, which has the last piece's `seq`.
        if row["stream"] == target_stream and row["seq"] >= at:
            anchor = f"row-{at}-{line}", _line_range(row["value"], line)
            target_stream = None
        shown.append(row | {"html": row_html(row, text, anchor)})
    return shown


def _line_range(text: str, index: int) -> _Range:
    lines = text.split("\n")
    index = max(0, min(index, len(lines) - 1))
    start = sum(len(line) + 1 for line in lines[:index])
    return start, start + len(lines[index])


def row_html(row: Row, marked_text: str = "", anchor: tuple[str, _Range] | None = None) -> Markup:
    """A row's text. Colours become classes from a fixed set, so output cannot style the page."""
    if not (row["styled"] or marked_text or anchor):
        return escape(row["value"])
    marks = list(itertools.islice(find_text(row["value"], marked_text), MAX_MARKS))
    anchor_id, (anchor_start, anchor_end) = anchor or ("", (0, 0))
    mark_edges = [edge for mark in marks for edge in mark]
    before, within, after = [], [], []
    for start, text, styles in _pieces(row, sorted({*mark_edges, anchor_start, anchor_end})):
        html = str(escape(text))
        if bisect.bisect(mark_edges, start) % 2:
            html = f"<mark>{html}</mark>"
        if styles:
            classes = " ".join(f"ansi-{style}" for style in styles)
            html = f'<span class="{classes}">{html}</span>'
        if start < anchor_start:
            before.append(html)
        elif start < anchor_end:
            within.append(html)
        else:
            after.append(html)
    if anchor:
        within = [f'<span id="{escape(anchor_id)}">', *within, "</span>"]
    return Markup("".join(before + within + after))


def find_text(output: str, text: str) -> Iterator[_Range]:
    """Where `text` occurs, in any letter case."""
    if text:
        yield from (found.span() for found in re.finditer(re.escape(text), output, re.IGNORECASE))


def _pieces(row: Row, cuts: list[int]) -> Iterator[tuple[int, str, tuple[str, ...]]]:
    """The row's text, split at each change of style and each of `cuts`: start, text and styles."""
    start = 0
    for text, styles in spans(row["styled"]) if row["styled"] else [(row["value"], ())]:
        end = start + len(text)
        inner_cuts = cuts[bisect.bisect(cuts, start) : bisect.bisect_left(cuts, end)]
        for left, right in itertools.pairwise([start, *inner_cuts, end]):
            yield left, text[left - start : right - start], styles
        start = end
