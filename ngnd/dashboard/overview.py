"""The first page: what is broken, running and next, and a timeline across tasks."""

from __future__ import annotations

from flask import Blueprint, render_template

from ngnd.dashboard import timeline
from ngnd.dashboard.site import choice, visit
from ngnd.store import insights, queries

pages = Blueprint("overview", __name__)

SHOWN = 6  # rows in each of the short lists
LANES = 20


@pages.get("/")
def overview() -> str:
    db, now = visit().db, visit().now
    span = choice("span", timeline.SPANS) or "24h"
    census = queries.task_counts(db) | {"failing": queries.failing_count(db)}
    failing = insights.failing(db, SHOWN) if census["failing"] else []
    under_way = sorted(queries.open_runs(db, now), key=lambda run: run["status"] != "running")
    keys = [task["key"] for task in failing] + [run["task"] for run in under_way[:SHOWN]]
    lanes = list(dict.fromkeys(keys + insights.lately_active(db, LANES)))[:LANES]
    return render_template(
        "overview.html",
        shown=SHOWN,
        census=census,
        failing=failing,
        problems=queries.problems(db),
        under_way=under_way,
        running=sum(run["status"] == "running" for run in under_way),
        overdue=[run for run in under_way if run["overdue"]],
        upcoming=queries.upcoming(db, now, SHOWN),
        locks=queries.locks(db),
        span=span,
        spans=timeline.SPANS,
        timeline=timeline.draw(visit(), timeline.SPANS[span], sorted(lanes), under_way),
    )
