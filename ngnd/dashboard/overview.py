"""The first page: what is broken, running and next, and a timeline across tasks."""

from __future__ import annotations

from flask import Blueprint, render_template

from ngnd.api import summaries
from ngnd.api.history import Row
from ngnd.api.status import StatusReport
from ngnd.core.faults import FAILING
from ngnd.dashboard import timeline
from ngnd.dashboard.failures import latest_failures
from ngnd.dashboard.site import choice_arg, page_context

pages = Blueprint("overview", __name__)

LIST_ROWS = 6
MAX_LANES = 20
FAULT_ROWS = MAX_LANES  # of each kind


@pages.get("/")
def overview() -> str:
    context = page_context()
    history = context.history
    span = choice_arg("span", timeline.SPANS) or "24h"
    report = StatusReport(history, context.scheduler, context.now)
    failing = report.tasks_with(FAILING, FAULT_ROWS)
    open_runs = report.running + report.pending
    if span == timeline.COMING_SPAN:
        drawn = timeline.draw_coming(context, timeline.SPANS[span], MAX_LANES)
    else:
        lanes = _lane_keys(report, open_runs)
        drawn = timeline.draw_past(context, timeline.SPANS[span], lanes, report.running)
    return render_template(
        "overview.html",
        list_rows=LIST_ROWS,
        fault_rows=FAULT_ROWS,
        max_lanes=MAX_LANES,
        report=report,
        failing=failing,
        failures=latest_failures(failing),
        open_runs=open_runs,
        upcoming=history.upcoming(context.now, LIST_ROWS),
        locks=history.locks(),
        span=span,
        spans=timeline.SPANS,
        is_coming=span == timeline.COMING_SPAN,
        timeline=drawn,
    )


def _lane_keys(report: StatusReport, open_runs: list[Row]) -> list[str]:
    """Tasks with faults are the first to get a lane, then running ones, then the latest to run."""
    keys = [key for faults in report.faults.values() for key in faults]
    keys += [run["task"] for run in open_runs]
    keys += summaries.recently_active_keys(page_context().history, MAX_LANES)
    return sorted(list(dict.fromkeys(keys))[:MAX_LANES])
