"""The list of tasks, and one task's summary, stored keys and versions."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from operator import itemgetter

from flask import Blueprint, Response, abort, render_template, request

from ngnd.api import search, summaries
from ngnd.api.events import find_events
from ngnd.api.history import OPEN_STATUSES, Row, definition_fields, field_values
from ngnd.api.queues import known_queues
from ngnd.core.faults import REJECTED
from ngnd.core.problem import InvalidError
from ngnd.core.units import parse_duration, parse_size
from ngnd.dashboard import plots, versions
from ngnd.dashboard.failures import latest_failures
from ngnd.dashboard.parameters import declared_parameters
from ngnd.dashboard.site import PAGE_ROWS, choice_arg, int_arg, page_context, task_or_404

pages = Blueprint("tasks", __name__)

STATISTICS_RUNS = 50
RECENT_RUNS = 10
RECENT_EVENTS = 5
PROBLEM_ROWS = 20
TIMING_ROWS = 20
VERSION_ROWS = 20
STATISTICS_TIMINGS = 2000
MAX_VALUE_CHARS = 500


@pages.get("/tasks")
def listing() -> str:
    context = page_context()
    kind = choice_arg("kind", search.TASK_FILTERS) or "all"
    text, after = request.args.get("q", "").strip(), request.args.get("after", "")
    rows = search.tasks(context.history, context.states, kind, after, text)
    page = search.take_page(rows, PAGE_ROWS)
    problems = context.history.problems() if kind in ("all", REJECTED) and not after else []
    return render_template(
        "tasks.html",
        page=page,
        failures=latest_failures(page.rows),
        problems=[each for each in problems if text.casefold() in str(each).casefold()],
        max_problems=PROBLEM_ROWS,
        kinds=search.TASK_FILTERS,
        kind=kind,
        q=text,
    )


@pages.get("/task")
def summary() -> str:
    history, task = page_context().history, task_or_404(request.args["key"])
    key = task["key"]
    statistics = summaries.run_statistics(history, key, STATISTICS_RUNS)
    version = history.version(task["version_id"])
    run_ids = [run["id"] for run in statistics.runs]
    return render_template(
        "task.html",
        **heading_values(task),
        failure=latest_failures([task]).get(key),
        statistics=statistics,
        plots=_plots(statistics.runs, version),
        recent=search.recent_runs(history, key, RECENT_RUNS),
        events=find_events(history, task=key, limit=RECENT_EVENTS),
        queues=known_queues(history, key),
        timings=summaries.timing_statistics(history, run_ids, STATISTICS_TIMINGS),
        max_timings=TIMING_ROWS,
        fields=definition_fields(version["definition"]) if version else [],
    )


def heading_values(task: Row | None) -> Row:
    """What task_frame.html needs; nothing, for a page that is not about one task."""
    if task is None:
        return {}
    history, key = page_context().history, task["key"]
    return {
        "task": task,
        "open_runs": [
            run
            for status in OPEN_STATUSES
            for run in history.runs(task=key, status=status, limit=1)
        ],
        "faults": page_context().states.faults(key),
        "parameters": declared_parameters(history, task),
    }


def _plots(runs: list[Row], version: Row | None) -> dict[str, plots.Plot | None]:
    fields = field_values(version)
    limits = fields["limits"] if isinstance(fields.get("limits"), dict) else {}
    timeout = _limit(fields.get("timeout"), parse_duration)
    memory_limit = _limit(limits.get("memory"), parse_size)
    cpu_limit = _limit(limits.get("cpu"), lambda text: int(text.removesuffix("%")))

    drawn = {"Duration": plots.bars(runs, itemgetter("duration"), timeout, plots.MILLISECONDS)}
    if cpu_limit:  # it is a share of a core, so what is set against it must be one too
        drawn["CPU"] = plots.bars(runs, _cpu_percent, cpu_limit, plots.PERCENT)
    else:
        drawn["CPU time"] = plots.bars(runs, itemgetter("cpu_ms"), None, plots.MILLISECONDS)
    drawn["Peak memory"] = plots.bars(runs, itemgetter("memory_peak"), memory_limit, plots.BYTES)
    return drawn


def _cpu_percent(run: Row) -> float | None:
    if run["cpu_ms"] is None or not run["duration"]:
        return None
    return float(100 * run["cpu_ms"] / run["duration"])


def _limit(value: object, parse: Callable[[str], int]) -> int | None:
    """A limit as it was written; a bare number is in the unit of the history."""
    text = str(value).strip()
    with contextlib.suppress(ValueError, InvalidError):  # `none`, or not set
        return int(text) if text.isdecimal() else parse(text)
    return None


@pages.get("/task/keys")
def stored_keys() -> str:
    history, task = page_context().history, task_or_404(request.args["key"])
    text = request.args.get("q", "").strip()
    after, shared = request.args.get("after"), _shared_values(task["key"])
    if shared is None:
        rows = search.stored_keys(history, task["key"], after, text, MAX_VALUE_CHARS + 1)
    else:
        rows = (
            shared[name]
            for name in sorted(shared)
            if (after is None or name > after) and text.casefold() in name.casefold()
        )
    page = search.take_page(rows, PAGE_ROWS)
    return render_template(
        "keys.html", **heading_values(task), page=page, q=text, shown=MAX_VALUE_CHARS
    )


@pages.get("/task/value")
def stored_value() -> Response:
    key, name = request.args["key"], request.args["name"]
    shared = _shared_values(key)
    row = page_context().history.stored_value(key, name) if shared is None else shared.get(name)
    if row is None:
        abort(404, "That key is not stored.")
    return Response(row["value"], mimetype="text/plain")


def _shared_values(key: str) -> dict[str, Row] | None:
    """The task's `ctx.kv` by name, if a fleet's coordinator holds it and not the history."""
    fleet = page_context().fleet
    if fleet is None or not fleet.is_shared(key):
        return None
    return {row["key"]: row for row in fleet.stored_values(key)}


@pages.get("/task/versions")
def version_list() -> str:
    history, task = page_context().history, task_or_404(request.args["key"])
    key = task["key"]
    chosen = history.version(int_arg("id", task["version_id"] or 0))
    if "id" in request.args and (not chosen or chosen["task"] != key):
        abort(404, "This task has no such version. Retention may have removed it.")
    base = chosen and history.previous_version(chosen)
    if "against" in request.args:
        base = history.version(int_arg("against"))
    if "against" in request.args and (not base or base["task"] != key):
        abort(404, "This task has no such version to compare with.")
    listed = history.versions(key, int_arg("before"), VERSION_ROWS + 1)
    parts = {"Definition": versions.definition_lines, "Code": versions.code_lines}
    return render_template(
        "versions.html",
        **heading_values(task),
        page=search.take_page(iter(listed), VERSION_ROWS),
        chosen=chosen,
        base=base,
        changes={
            title: versions.difference(lines(base), lines(chosen))
            for title, lines in parts.items()
            if chosen and base
        },
        whole={title: versions.numbered(lines(chosen)) for title, lines in parts.items() if chosen},
    )
