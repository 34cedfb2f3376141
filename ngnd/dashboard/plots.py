"""The geometry of a task's bar plots. Positions are percentages, so that a plot fits any width."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from markupsafe import Markup, escape

from ngnd.dashboard.site import visit
from ngnd.store.queries import Row

FEWEST_BARS = 30  # so that a few runs do not give a few slabs
NEAR = 4  # a limit further than this many times above the peak would flatten the bars

_TONES = {"success": "success", "failure": "failure"}
_ROUND = (1, 2, 4, 6, 10, 20, 40, 60, 100, 200, 400, 600)
TIME_STEPS = (
    *_ROUND,
    *(unit * step for unit in (1000, 60_000) for step in _ROUND[:7]),
    *(3_600_000 * step for step in (1, 2, 4, 6, 12, 24, 48, 96)),
)
SIZE_STEPS = tuple(1 << power for power in range(10, 50))


class Plot(NamedTuple):
    bars: Markup
    grid: list[tuple[int, str]]  # height, label
    limit: str | None
    limit_height: float | None  # None if it is off the scale
    peak: str


def bars(
    runs: Sequence[Row],
    values: Sequence[float | None],
    limit: float | None,
    steps: Sequence[int],
    label: Callable[[float], str],
) -> Plot | None:
    """A bar for each run, with the latest at the right; None if no run was measured."""
    peak = max((value for value in values if value is not None), default=None)
    if peak is None:
        return None
    near = limit if limit and limit <= NEAR * peak else None
    highest = max(peak, near or 0)
    top = next((step for step in steps if step >= highest), math.ceil(highest))
    places = _places(max(FEWEST_BARS, len(runs)))[-len(runs) :]
    address = str(escape(visit().link("runs/")))
    drawn = []
    # A template is far slower over these. Only numbers and our own words go in.
    for place, run, value in zip(places, runs, values, strict=True):
        if value is not None:
            run_id, height = run["id"], max(1, round(100 * value / top))
            drawn.append(
                f'<a href="{address}{run_id}" tabindex="-1" class="{_TONES[run["status"]]}">'
                f"<title>run {run_id}: {label(value)}</title>"
                f'<rect {place} y="{100 - height}%" height="{height}%"/></a>'
            )
    return Plot(
        Markup("".join(drawn)),
        [(0, "0"), (50, label(top / 2)), (100, label(top))],
        label(limit) if limit else None,
        near and round(100 * near / top, 1),
        label(peak),
    )


@functools.cache
def _places(slots: int) -> list[str]:
    return [f'x="{100 * slot / slots:.2f}%" width="{76 / slots:.2f}%"' for slot in range(slots)]
