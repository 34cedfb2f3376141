"""The geometry of a task's bar plots. Positions are percentages, so that a plot fits any width."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from markupsafe import Markup, escape

from ngnd.api.history import Row
from ngnd.core.units import HOUR_MS, MINUTE_MS, SECOND_MS
from ngnd.dashboard import filters
from ngnd.dashboard.site import page_context

MIN_BARS = 30  # so that a few runs do not give a few very wide bars
MAX_LIMIT_TO_PEAK = 4  # a limit further than this many times above the peak would flatten the bars


class PlotUnit(NamedTuple):
    """What a plot's values are counted in."""

    axis_tops: Sequence[int]  # ascending; each is a round number, and so is its half
    label: Callable[[float], str]


_UP_TO_60 = (1, 2, 4, 6, 10, 20, 40, 60)
_UP_TO_600 = (*_UP_TO_60, 100, 200, 400, 600)
MILLISECONDS = PlotUnit(
    (
        *_UP_TO_600,
        *(unit * step for unit in (SECOND_MS, MINUTE_MS) for step in _UP_TO_60),
        *(HOUR_MS * step for step in (2, 4, 6, 12, 24, 48, 96)),
    ),
    filters.duration,
)
BYTES = PlotUnit([1 << power for power in range(10, 50)], filters.size)
PERCENT = PlotUnit(_UP_TO_600, "{:.0f}%".format)


class Plot(NamedTuple):
    """A drawn bar plot, ready for the template."""

    bars: Markup
    grid: list[tuple[int, str]]  # height, label
    limit: str | None
    limit_height: float | None  # None if it is off the scale
    peak: str


def bars(
    runs: Sequence[Row], measure: Callable[[Row], float | None], limit: float | None, unit: PlotUnit
) -> Plot | None:
    """A bar for each run, with the latest at the right; None if no run was measured."""
    values, label = [measure(run) for run in runs], unit.label
    peak = max((value for value in values if value is not None), default=None)
    if peak is None:
        return None
    drawn_limit = limit if limit and limit <= MAX_LIMIT_TO_PEAK * peak else None
    highest = max(peak, drawn_limit or 0)
    top = next((step for step in unit.axis_tops if step >= highest), math.ceil(highest))
    positions = _bar_positions(max(MIN_BARS, len(runs)))[-len(runs) :]
    address = str(escape(page_context().link("runs/")))
    drawn = []
    # A template is far slower over these. Only numbers and our own words go in.
    for position, run, value in zip(positions, runs, values, strict=True):
        if value is not None:
            run_id, height = run["id"], max(1, round(100 * value / top))
            outcome = "success" if run["status"] == "success" else "failure"
            drawn.append(
                f'<a href="{address}{run_id}" tabindex="-1" class="{outcome}">'
                f"<title>run {run_id}: {label(value)}</title>"
                f'<rect {position} y="{100 - height}%" height="{height}%"/></a>'
            )
    return Plot(
        Markup("".join(drawn)),
        [(0, "0"), (50, label(top / 2)), (100, label(top))],
        label(limit) if limit else None,
        round(100 * drawn_limit / top, 1) if drawn_limit else None,
        label(peak),
    )


@functools.cache
def _bar_positions(slots: int) -> list[str]:
    return [f'x="{100 * slot / slots:.2f}%" width="{76 / slots:.2f}%"' for slot in range(slots)]
