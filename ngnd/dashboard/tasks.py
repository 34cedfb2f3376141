"""The list of tasks, and one task's summary, stored keys and versions."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from flask import Blueprint, Response, abort, render_template, request

from ngnd.core.problem import InvalidError
from ngnd.core.units import parse_duration, parse_size
from ngnd.dashboard import filters, plots, versions
from ngnd.dashboard.site import PAGE, choice, known_task, number, visit
from ngnd.store import insights, queries, search
from ngnd.store.insights import BRIEF, LAST_ID
from ngnd.store.queries import Row

pages = Blueprint("tasks", __name__)

MEASURED_RUNS = 50
RECENT_RUNS = 10
MEASURED_TIMINGS = 2000
SHOWN_VALUE = 500  # characters


@pages.get("/tasks")
def listing() -> str:
    db = visit().db
    kind = choice("kind", insights.TASK_FILTERS) or "all"
    text = request.args.get("q", "").strip()
    rows = insights.tasks(db, kind, request.args.get("after", ""), visit().now, text)
    return render_template(
        "tasks.html",
        page=search.take(rows, PAGE),
        running=insights.running_keys(db),
        kinds=insights.TASK_FILTERS,
        kind=kind,
        q=text,
    )


@pages.get("/task")
def summary() -> str:
    db, task = visit().db, known_task(request.args["key"])
    key = task["key"]
    health = insights.health(db, key, MEASURED_RUNS)
    version = queries.version(db, task["version_id"])
    run_ids = [run["id"] for run in health.runs]
    return render_template(
        "task.html",
        **heading(task),
        failure=task["failures_in_row"] and insights.last_failure(db, key),
        health=health,
        plots=_plots(health.runs, version),
        recent=queries.runs(db, task=key, limit=RECENT_RUNS, columns=BRIEF),
        timings=insights.timing_summary(db, run_ids, MEASURED_TIMINGS),
        fields=queries.definition(version["definition"]) if version else [],
    )


def heading(task: Row) -> Row:
    """What task_frame.html needs."""
    db, key = visit().db, task["key"]
    busy = [s for s in queries.OPEN if queries.runs(db, task=key, status=s, limit=1, columns="id")]
    return {"task": task, "busy": busy}


def _plots(runs: list[Row], version: Row | None) -> dict[str, plots.Plot | None]:
    fields = versions.fields(version)
    limits = fields["limits"] if isinstance(fields.get("limits"), dict) else {}
    quota = _limit(limits.get("cpu"), lambda text: int(text.removesuffix("%")))
    cpu = [run["cpu_ms"] for run in runs]
    if quota:  # a quota is a share of a core, so what is set against it must be one too
        cpu = [
            None if used is None or not run["duration"] else 100 * used / run["duration"]
            for run, used in zip(runs, cpu, strict=True)
        ]
    timeout = _limit(fields.get("timeout"), parse_duration)
    memory = _limit(limits.get("memory"), parse_size)
    return {
        "Duration": plots.bars(
            runs, [run["duration"] for run in runs], timeout, plots.TIME_STEPS, filters.duration
        ),
        "CPU" if quota else "CPU time": plots.bars(
            runs, cpu, quota, plots.TIME_STEPS, "{:.0f}%".format if quota else filters.duration
        ),
        "Peak memory": plots.bars(
            runs, [run["memory_peak"] for run in runs], memory, plots.SIZE_STEPS, filters.size
        ),
    }


def _limit(value: object, parse: Callable[[str], int]) -> int | None:
    """A limit as it was written; a bare number is in the unit of the history."""
    text = str(value).strip()
    with contextlib.suppress(ValueError, InvalidError):  # `none`, or not set
        return int(text) if text.isdecimal() else parse(text)
    return None


@pages.get("/task/keys")
def stored_keys() -> str:
    db, task = visit().db, known_task(request.args["key"])
    text = request.args.get("q", "").strip()
    rows = insights.stored_keys(db, task["key"], request.args.get("after"), text, SHOWN_VALUE + 1)
    page = search.take(rows, PAGE)
    return render_template("keys.html", **heading(task), page=page, q=text, shown=SHOWN_VALUE)


@pages.get("/task/value")
def stored_value() -> Response:
    row = insights.stored(visit().db, request.args["key"], request.args["name"])
    return Response((row or abort(404, "That key is not stored."))["value"], mimetype="text/plain")


@pages.get("/task/versions")
def history() -> str:
    db, task = visit().db, known_task(request.args["key"])
    key = task["key"]
    chosen = queries.version(db, number("id", task["version_id"] or 0))
    if "id" in request.args and (not chosen or chosen["task"] != key):
        abort(404, "This task has no such version. Retention may have removed it.")
    earlier = insights.versions(db, key, chosen["id"], 1) if chosen else []
    base = queries.version(db, number("against", earlier[0]["id"] if earlier else 0))
    if "against" in request.args and (not base or base["task"] != key):
        abort(404, "This task has no such version to compare with.")
    parts = {"Definition": versions.definition_lines, "Code": versions.code_lines}
    return render_template(
        "versions.html",
        **heading(task),
        page=search.take(iter(insights.versions(db, key, number("before", LAST_ID), 21)), 20),
        chosen=chosen,
        base=base,
        changes={
            title: versions.difference(lines(base), lines(chosen))
            for title, lines in parts.items()
            if chosen and base
        },
        whole={t: versions.numbered(lines(chosen)) for t, lines in parts.items() if chosen},
    )
