"""Runs across tasks: a lane for each task, cut into equal cells of time."""

from __future__ import annotations

import bisect
import re
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from markupsafe import Markup, escape

from ngnd.api import search
from ngnd.api.forecast import ExpectedRun, forecast
from ngnd.api.history import Row
from ngnd.api.timeline import TimelineCells
from ngnd.core.units import DAY_MS, HOUR_MS, MINUTE_MS
from ngnd.dashboard.filters import clock, duration
from ngnd.dashboard.site import PageContext

FULL_LENGTH_RUNS = 8  # a task's latest runs are also drawn at their full length
MAX_NAMED_CLASHES = 4
UNLABELLED_EDGE_CELLS = 3  # a label this near to either end would be cut off


class TimelineSpan(NamedTuple):
    """How much time a timeline covers, and how it is divided."""

    cell_ms: int
    cells: int
    label_every_ms: int


COMING_SPAN = "next 24h"
SPANS = {
    "1h": TimelineSpan(MINUTE_MS, 60, 15 * MINUTE_MS),
    "6h": TimelineSpan(5 * MINUTE_MS, 72, 2 * HOUR_MS),
    "24h": TimelineSpan(15 * MINUTE_MS, 96, 6 * HOUR_MS),
    "7d": TimelineSpan(2 * HOUR_MS, 84, 2 * DAY_MS),
    COMING_SPAN: TimelineSpan(15 * MINUTE_MS, 96, 6 * HOUR_MS),
}
OUTCOME_BY_LETTER = {"s": "success", "f": "failure", "b": "mixed", "k": "skipped"}


class TimelineBar(NamedTuple):
    """One linked bar in a lane."""

    kind: str
    start: int  # in cells
    end: int
    href: str  # already escaped
    title: str  # already escaped

    def svg(self) -> str:
        """Not a template, which is far slower over hundreds of these."""
        position = f'x="{self.start}" y="5" width="{self.end - self.start}"'
        shapes = f'<rect {position} height="14"/>'
        if self.kind == "mixed":
            shapes += f'<rect {position} height="9"/>'
        return (
            f'<a href="{self.href}" tabindex="-1" class="{self.kind}">'
            f"<title>{self.title}</title>{shapes}</a>"
        )


class Timeline(NamedTuple):
    """A drawn timeline, ready for the template."""

    span: TimelineSpan
    axis_labels: list[tuple[int, str]]  # cell, text
    lanes: dict[str, tuple[Markup, Markup]]  # by task: the cells' outcomes, and long runs


def draw_past(
    context: PageContext, span: TimelineSpan, keys: Sequence[str], running: Sequence[Row]
) -> Timeline:
    """What became of these tasks' fires, up to now."""
    times = _cell_edges(context.now, span, cells_before_now=span.cells - 1)
    cells = TimelineCells(context.history, times)
    time_texts = [clock(at, "%a %H:%M") for at in times]
    lanes = {}
    for key in keys:
        latest = search.recent_runs(context.history, key, FULL_LENGTH_RUNS)
        runs = [run for run in reversed(latest) if run["status"] in ("success", "failure")]
        runs += [run for run in running if run["task"] == key][:FULL_LENGTH_RUNS]
        lanes[key] = (
            _as_svg(_outcome_bars(context, key, cells.letters(key), times, time_texts)),
            _as_svg(_long_run_bars(context, runs, times[0], span.cell_ms)),
        )
    return Timeline(span, _axis_labels(context.now, span, times), lanes)


def draw_coming(context: PageContext, span: TimelineSpan, max_lanes: int) -> Timeline:
    """The runs that are expected from now on."""
    times = _cell_edges(context.now, span, cells_before_now=0)
    expected = forecast(context.history, context.now, times, max_lanes)
    lanes = {
        key: (_as_svg(_expected_bars(context, key, runs, times)), Markup())
        for key, runs in sorted(expected.items())
    }
    return Timeline(span, _axis_labels(context.now, span, times), lanes)


def _cell_edges(now: int, span: TimelineSpan, *, cells_before_now: int) -> list[int]:
    start = now - (now + _utc_offset_ms(now)) % span.cell_ms - cells_before_now * span.cell_ms
    return [start + index * span.cell_ms for index in range(span.cells + 1)]


def _axis_labels(now: int, span: TimelineSpan, times: list[int]) -> list[tuple[int, str]]:
    label_format = "%a %d" if span.label_every_ms >= DAY_MS else "%H:%M"
    utc_offset_ms = _utc_offset_ms(now)
    return [
        (index, clock(times[index], label_format))
        for index in range(UNLABELLED_EDGE_CELLS, len(times) - UNLABELLED_EDGE_CELLS)
        if (times[index] + utc_offset_ms) % span.label_every_ms == 0
    ]


def _utc_offset_ms(at: int) -> int:
    return time.localtime(at // 1000).tm_gmtoff * 1000


def _as_svg(bars: Iterator[TimelineBar]) -> Markup:
    return Markup("".join(bar.svg() for bar in bars))


def _outcome_bars(
    context: PageContext, key: str, letters: str, times: list[int], time_texts: list[str]
) -> Iterator[TimelineBar]:
    """A bar for each series of neighbouring cells with the same outcome."""
    address = escape(context.link("runs/latest", task=key))
    for series in re.finditer("s+|f+|b+|k+", letters):
        start, end = series.span()
        kind = OUTCOME_BY_LETTER[letters[start]]
        status = "failure" if kind == "mixed" else kind
        href = f"{address}&amp;status={status}&amp;since={times[start]}&amp;until={times[end]}"
        title = f"{time_texts[start]} to {time_texts[end]}: {kind}"
        yield TimelineBar(kind, start, end, href, title)


def _expected_bars(
    context: PageContext, key: str, runs: list[ExpectedRun], times: list[int]
) -> Iterator[TimelineBar]:
    href = escape(context.link("task", key=key))
    for run in runs:
        start = bisect.bisect(times, run.start) - 1
        end = min(max(start + 1, bisect.bisect_left(times, run.end)), len(times) - 1)
        title = f"{clock(run.start, '%a %H:%M')}, for about {duration(run.end - run.start)}"
        if run.clashes_with:
            title += f", while these run: {', '.join(run.clashes_with[:MAX_NAMED_CLASHES])}"
            title += ", …" if len(run.clashes_with) > MAX_NAMED_CLASHES else ""
        kind = "clash" if run.clashes_with else "planned"
        yield TimelineBar(kind, start, end, href, escape(title))


def _long_run_bars(
    context: PageContext, runs: list[Row], start: int, cell_ms: int
) -> Iterator[TimelineBar]:
    for run in runs:
        if run["started_at"] is None:
            continue
        left = max(0, (run["started_at"] - start) / cell_ms)
        right = ((run["ended_at"] or context.now) - start) / cell_ms
        if right - left > 1 or run["status"] == "running":
            href = escape(context.link(f"runs/{run['id']}"))
            yield TimelineBar(run["status"], int(left), int(right) + 1, href, f"run {run['id']}")
