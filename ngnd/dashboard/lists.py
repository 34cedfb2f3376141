"""The history and the logs, newest first, with filters and search."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from datetime import datetime

from flask import Blueprint, abort, render_template, request

from ngnd.api import search
from ngnd.api.history import MAX_ID, STATUSES, Row
from ngnd.dashboard.site import PAGE_ROWS, choice_arg, int_arg, page_context
from ngnd.dashboard.tasks import heading_values

pages = Blueprint("lists", __name__)


@pages.get("/runs")
def runs() -> str:
    task, text = request.args.get("task") or None, request.args.get("q", "").strip()
    status = choice_arg("status", STATUSES)
    before = min(int_arg("before"), _id_after(request.args.get("until")))
    rows = search.runs(page_context().history, task, status, before, with_text=bool(text))
    filters = {"task": task, "status": status, "q": text, "until": request.args.get("until")}
    needle = text.casefold()
    return _render("runs.html", rows, lambda row: needle in row["text"].casefold(), filters)


@pages.get("/logs")
def logs() -> str:
    task, text = request.args.get("task") or None, request.args.get("q", "").strip()
    status, stream = (
        choice_arg("status", search.LOG_STATUSES),
        choice_arg("stream", search.LOG_STREAMS),
    )
    needle = text.casefold()

    def matches(row: Row) -> bool:
        return (
            row["value"] is not None
            and status in (None, row["status"])
            and stream in (None, row["stream"])
            and (not needle or needle in row["value"].casefold())
        )

    rows = search.logs(page_context().history, task, int_arg("before"), int_arg("seq"))
    filters = {"task": task, "status": status, "stream": stream, "q": text}
    return _render("logs.html", rows, matches, filters)


def _render(
    template: str, rows: Iterator[Row], matches: Callable[[Row], bool], filters: Row
) -> str:
    task = filters["task"] and page_context().history.task(filters["task"])
    budget = search.DEEP_SEARCH if "deep" in request.args else search.QUICK_SEARCH
    return render_template(
        template,
        **(heading_values(task) if task else {}),
        page=search.take_page(rows, PAGE_ROWS, matches, budget),
        filters={name: value for name, value in filters.items() if value},
        statuses=STATUSES,
        levels=search.LOG_STATUSES,
        streams=search.LOG_STREAMS,
    )


def _id_after(until: str | None) -> int:
    """The first id beyond the minute that `until` names, in local time."""
    if not until:
        return MAX_ID
    try:
        end = int(datetime.fromisoformat(until).timestamp() * 1000) + 60_000
    except (ValueError, OverflowError):
        abort(400, "until must be a time such as 2030-01-31T02:30.")
    return page_context().history.first_id_since(end) or MAX_ID
