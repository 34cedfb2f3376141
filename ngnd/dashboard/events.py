"""Who did what, and when: for all tasks, or for one."""

from __future__ import annotations

from flask import Blueprint, render_template, request

from ngnd.api import search
from ngnd.api.events import find_events
from ngnd.dashboard.site import PAGE_ROWS, int_arg, page_context
from ngnd.dashboard.tasks import heading_values

pages = Blueprint("events", __name__)


@pages.get("/events")
def listing() -> str:
    history, key = page_context().history, request.args.get("task") or None
    task = history.task(key) if key else None
    before = int_arg("before") if "before" in request.args else None
    events = find_events(history, task=key, before=before, limit=PAGE_ROWS + 1)
    return render_template(
        "events.html",
        **heading_values(task),
        key=key,
        page=search.take_page(iter(events), PAGE_ROWS),
    )
