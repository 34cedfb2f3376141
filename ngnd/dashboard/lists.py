"""The history and the logs, newest first, with filters and search."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime

from flask import Blueprint, Response, abort, jsonify, render_template, request

from ngnd.api import search
from ngnd.api.history import STATUSES
from ngnd.api.log_search import LogFilter, count_lines, find_lines
from ngnd.api.run_search import Count, RunFilter, count_runs, find_runs, matching_keys
from ngnd.core.units import MINUTE_MS
from ngnd.dashboard.site import PAGE_ROWS, choice_arg, int_arg, page_context
from ngnd.dashboard.tasks import heading_values

pages = Blueprint("lists", __name__)

MAX_OFFERED_KEYS = 12

_FILTER_NAMES = ("task", "status", "stream", "q", "since", "until")


@pages.get("/runs")
def runs() -> str:
    history, keys = page_context().history, _keys()
    wanted = RunFilter(keys, choice_arg("status", STATUSES), *_time_range(), _search_text())
    page = find_runs(history, wanted, int_arg("before"), PAGE_ROWS, _budget())
    return _render("runs.html", page, keys, lambda: count_runs(history, wanted))


@pages.get("/logs")
def logs() -> str:
    history, keys = page_context().history, _keys()
    status = choice_arg("status", search.LOG_STATUSES)
    stream = choice_arg("stream", search.LOG_STREAMS)
    wanted = LogFilter(keys, status, stream, *_time_range(), _search_text())
    page = find_lines(history, wanted, int_arg("before"), int_arg("seq"), PAGE_ROWS, _budget())
    return _render("logs.html", page, keys, lambda: count_lines(history, wanted))


@pages.get("/keys")
def offered_keys() -> Response:
    """What to offer for the part of a key that has been typed."""
    keys = matching_keys(page_context().history, request.args.get("task", "")) or []
    return jsonify(keys[:MAX_OFFERED_KEYS])


def _render(
    template: str, page: search.ResultPage, keys: list[str] | None, count: Callable[[], Count]
) -> str:
    filters = {name: text for name in _FILTER_NAMES if (text := request.args.get(name, "").strip())}
    task = page_context().history.task(filters["task"]) if "task" in filters else None
    total = None
    if "before" not in request.args:
        if page.last is None:
            total = Count(len(page.rows), is_exact=True)
        elif filters.keys() & {"since", "until"}:  # otherwise it would only ever say "many"
            total = count()
    return render_template(
        template,
        **heading_values(task),
        page=page,
        total=total,
        filters=filters,
        matching_keys=keys if keys and keys != [filters["task"]] else [],
        max_keys=MAX_OFFERED_KEYS,
        statuses=STATUSES,
        levels=search.LOG_STATUSES,
        streams=search.LOG_STREAMS,
    )


def _keys() -> list[str] | None:
    """A run can have a key that no task has, as those of the editor do."""
    if not (text := request.args.get("task", "").strip()):
        return None
    return matching_keys(page_context().history, text) or [text]


def _search_text() -> str:
    return request.args.get("q", "").strip()


def _budget() -> search.SearchBudget:
    return search.DEEP_SEARCH if "deep" in request.args else search.QUICK_SEARCH


def _time_range() -> tuple[int | None, int | None]:
    """From the start of the minute that `since` names, to the end of the one that `until` does."""
    since, until = _local_time_arg("since"), _local_time_arg("until")
    return since, None if until is None else until + MINUTE_MS


def _local_time_arg(name: str) -> int | None:
    if not (text := request.args.get(name)):
        return None
    try:
        return int(datetime.fromisoformat(text).timestamp() * 1000)
    except (ValueError, OverflowError):
        abort(400, f"{name} must be a time such as 2030-01-31T02:30.")
