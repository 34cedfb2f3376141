"""The history and the logs, newest first, with filters and search."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from datetime import datetime

from flask import Blueprint, abort, render_template, request

from ngnd.dashboard.site import PAGE, choice, number, visit
from ngnd.dashboard.tasks import heading
from ngnd.store import queries, search
from ngnd.store.insights import LAST_ID
from ngnd.store.queries import Row

pages = Blueprint("lists", __name__)


@pages.get("/runs")
def runs() -> str:
    task, text = request.args.get("task") or None, request.args.get("q", "").strip()
    status = choice("status", queries.STATUSES)
    before = min(number("before"), _id_after(request.args.get("until")))
    rows = search.runs(visit().db, task, status, before, texts=bool(text))
    filters = {"task": task, "status": status, "q": text, "until": request.args.get("until")}
    needle = text.casefold()
    return _render("runs.html", rows, lambda row: needle in row["text"].casefold(), filters)


@pages.get("/logs")
def logs() -> str:
    task, text = request.args.get("task") or None, request.args.get("q", "").strip()
    status, stream = choice("status", search.LOG_STATUSES), choice("stream", search.STREAMS)
    needle = text.casefold()

    def wanted(row: Row) -> bool:
        return (
            row["value"] is not None
            and status in (None, row["status"])
            and stream in (None, row["stream"])
            and (not needle or needle in row["value"].casefold())
        )

    rows = search.logs(visit().db, task, number("before"), number("seq"))
    filters = {"task": task, "status": status, "stream": stream, "q": text}
    return _render("logs.html", rows, wanted, filters)


def _render(template: str, rows: Iterator[Row], wanted: Callable[[Row], bool], filters: Row) -> str:
    task = filters["task"] and queries.task(visit().db, filters["task"])
    reach = search.DIG if "dig" in request.args else search.GLANCE
    return render_template(
        template,
        **(heading(task) if task else {}),
        page=search.take(rows, PAGE, wanted, reach),
        filters={name: value for name, value in filters.items() if value},
        statuses=queries.STATUSES,
        levels=search.LOG_STATUSES,
        streams=search.STREAMS,
    )


def _id_after(until: str | None) -> int:
    """The first id beyond the minute that `until` names, in local time."""
    if not until:
        return LAST_ID
    try:
        end = int(datetime.fromisoformat(until).timestamp() * 1000) + 60_000
    except (ValueError, OverflowError):
        abort(400, "until must be a time such as 2030-01-31T02:30.")
    return queries.first_id_since(visit().db, end) or LAST_ID
