"""The parts of a page that show a state, for pages that are too costly to make again and again."""

from __future__ import annotations

from flask import Blueprint, render_template, request

from ngnd.dashboard.site import page_context
from ngnd.dashboard.tasks import heading_values

pages = Blueprint("state", __name__)

MAX_RUNS = 200


@pages.get("/state")
def parts() -> str:
    """The scheduler's state, the heading of `task`, and the row of each `run`."""
    history = page_context().history
    task = history.task(request.args.get("task", ""))
    runs = map(history.run, request.args.getlist("run", type=int)[:MAX_RUNS])
    return render_template("state.html", **heading_values(task), runs=list(filter(None, runs)))
