"""Runs across tasks: a lane for each task, cut into equal cells of time."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from markupsafe import Markup, escape

from ngnd.core.words import DAY, HOUR, MINUTE
from ngnd.dashboard.filters import clock
from ngnd.dashboard.site import Visit
from ngnd.store import insights, queries
from ngnd.store.queries import Row

LONG_RUNS = 8  # a task's latest runs are also drawn at their full length


class Span(NamedTuple):
    cell: int
    cells: int
    tick: int


SPANS = {
    "1h": Span(MINUTE, 60, 15 * MINUTE),
    "6h": Span(5 * MINUTE, 72, 2 * HOUR),
    "24h": Span(15 * MINUTE, 96, 6 * HOUR),
    "7d": Span(2 * HOUR, 84, 2 * DAY),
}
LETTERS = {"s": "success", "f": "failure", "b": "mixed", "k": "skipped"}


class Mark(NamedTuple):
    kind: str
    start: int  # in cells
    end: int
    href: str  # escaped
    title: str  # our own words

    def svg(self) -> str:
        """A template is far slower over hundreds of these."""
        rect = f'<rect x="{self.start}" y="5" width="{self.end - self.start}" height="%d"/>'
        return (
            f'<a href="{self.href}" tabindex="-1" class="{self.kind}"><title>{self.title}</title>'
            f"{rect % 14}{rect % 9 if self.kind == 'mixed' else ''}</a>"
        )


class Timeline(NamedTuple):
    span: Span
    ticks: list[tuple[int, str]]  # cell, label
    lanes: dict[str, list[Markup]]  # stretches of like cells, and long runs


def draw(visit: Visit, span: Span, keys: Sequence[str], under_way: Sequence[Row]) -> Timeline:
    local = visit.now + _offset(visit.now)
    start = visit.now - local % span.cell - (span.cells - 1) * span.cell
    times = [start + index * span.cell for index in range(span.cells + 1)]
    edges = insights.id_edges(visit.db, times)
    labels = [clock(at, "%a %H:%M") for at in times]
    lanes = {}
    for key in keys:
        latest = queries.runs(visit.db, task=key, limit=LONG_RUNS, columns=insights.BRIEF)
        ended = [run for run in latest if run["status"] in ("success", "failure")]
        running = [run for run in under_way if run["task"] == key and run["status"] == "running"][
            :LONG_RUNS
        ]
        layers = (
            _stretches(visit, key, edges, labels),
            _long_runs(visit, ended[::-1] + running, start, span.cell),
        )
        lanes[key] = [Markup("".join(map(Mark.svg, marks))) for marks in layers]
    ticks = [
        (index, clock(at, "%a %d" if span.tick >= DAY else "%H:%M"))
        for index, at in enumerate(times[:-3])
        if index > 2 and (at + _offset(visit.now)) % span.tick == 0
    ]
    return Timeline(span, ticks, lanes)


def _stretches(visit: Visit, key: str, edges: list[int], labels: list[str]) -> Iterator[Mark]:
    address = escape(visit.link("runs/latest", task=key))
    for found in re.finditer("s+|f+|b+|k+", insights.outcomes(visit.db, key, edges)):
        kind = LETTERS[found[0][0]]
        start, end = found.span()
        status = "failure" if kind == "mixed" else kind
        href = f"{address}&amp;status={status}&amp;before={edges[end]}"
        yield Mark(kind, start, end, href, f"{labels[start]} to {labels[end]}: {kind}")


def _long_runs(visit: Visit, runs: list[Row], start: int, cell: int) -> Iterator[Mark]:
    for run in runs:
        if run["started_at"] is None:
            continue
        left = max(0, (run["started_at"] - start) / cell)
        right = ((run["ended_at"] or visit.now) - start) / cell
        if right - left > 1 or run["status"] == "running":
            href, title = escape(visit.link(f"runs/{run['id']}")), f"run {run['id']}"
            yield Mark(run["status"], int(left), int(right) + 1, href, title)


def _offset(at: int) -> int:
    return time.localtime(at // 1000).tm_gmtoff * 1000
