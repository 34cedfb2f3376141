"""One run: its attempts, output, result, timings and code."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import NamedTuple

from flask import Blueprint, Response, abort, redirect, render_template, request
from flask.typing import ResponseReturnValue

from ngnd.api import search
from ngnd.api.history import MAX_ID, OPEN_STATUSES, STATUSES, Row
from ngnd.dashboard import versions
from ngnd.dashboard.site import Site, choice_arg, int_arg, page_context

pages = Blueprint("runs", __name__)

OUTPUT_ROWS = 500
OUTPUT_CHARS = 100_000  # past which no further row is added
MAX_RESULT_CHARS = 20_000
MAX_TIMING_ROWS = 100


class OutputPage(NamedTuple):
    """Part of a run's log, and whether there is more on either side."""

    rows: list[Row]
    earlier: bool
    later: bool


@pages.get("/runs/<int:run_id>")
def page(run_id: int) -> str:
    return render_template("run.html", **run_page_values(run_id))


def run_page_values(run_id: int) -> Row:
    history, run = page_context().history, _run_or_404(run_id)
    version = history.version(run["version_id"])
    attempts = history.attempts(run)
    timings = history.timings(run_id, MAX_TIMING_ROWS + 1)
    timings.sort(key=lambda timing: timing["started_at"])
    return {
        "run": run,
        "task": history.task(run["task"]),
        "attempts": attempts,
        "in_progress": attempts[-1]["status"] in OPEN_STATUSES or attempts[-1]["retried"],
        "output": _output(run_id),
        "result": _pretty(run["result"]),
        "timings": _waterfall(run, timings[:MAX_TIMING_ROWS]),
        "more_timings": len(timings) > MAX_TIMING_ROWS,
        "version": version,
        "code": _source_listing(version) if version else None,
    }


def _source_listing(version: Row) -> list[versions.ListingLine]:
    return versions.numbered(versions.code_lines(version) or versions.definition_lines(version))


@pages.get("/runs/<int:run_id>/output")
def new_output(run_id: int) -> ResponseReturnValue:
    """The rows after one that the page already has, for following a run."""
    run = _run_or_404(run_id)
    return render_template("output.html", run=run, output=_output(run_id), following=True)


@pages.get("/runs/<int:run_id>/output.txt")
def whole_output(run_id: int) -> Response:
    _run_or_404(run_id)
    return Response(_all_output(page_context().site, run_id), mimetype="text/plain")


@pages.get("/runs/<int:run_id>/result.json")
def whole_result(run_id: int) -> Response:
    return Response(_run_or_404(run_id)["result"] or "null", mimetype="application/json")


@pages.get("/runs/latest")
def latest() -> ResponseReturnValue:
    """The run behind a bar on the timeline."""
    context = page_context()
    status = choice_arg("status", STATUSES)
    run_id = search.latest_run_id(context.history, request.args["task"], status, int_arg("before"))
    if run_id is None:
        abort(404, "That run is gone.")
    return redirect(context.link(f"runs/{run_id}"))


def _run_or_404(run_id: int) -> Row:
    missing = f"There is no run {run_id}. Retention may have removed it."
    return page_context().history.run(run_id) or abort(404, missing)


def _output(run_id: int) -> OutputPage:
    """The part of the log beyond `after`, or up to `before`, or with row `at`, or at the end."""
    if "after" in request.args:
        return _output_page(run_id, int_arg("after"), backwards=False)
    output, at = _output_page(run_id, int_arg("before"), backwards=True), int_arg("at")
    if output.rows and at < output.rows[0]["seq"]:
        return _output_page(run_id, at - 1, backwards=False)
    return output


def _output_page(run_id: int, seq: int, *, backwards: bool) -> OutputPage:
    history = page_context().history
    rows: list[Row] = []
    size = 0
    found = search.run_log(history, run_id, seq, backwards=backwards)
    for row in itertools.islice(found, OUTPUT_ROWS):
        rows.append(row)
        if (size := size + len(row["value"])) > OUTPUT_CHARS:
            break
    if not rows:
        return OutputPage([], False, False)
    rows.sort(key=lambda row: row["seq"])
    earlier = any(search.run_log(history, run_id, rows[0]["seq"], backwards=True))
    return OutputPage(
        rows, earlier, any(search.run_log(history, run_id, rows[-1]["seq"], backwards=False))
    )


def _all_output(site: Site, run_id: int) -> Iterator[str]:
    with contextlib.closing(site.open_history()) as history:
        for row in history.iter_logs(run_id, after=-MAX_ID, page_rows=100):
            yield row["value"] + "\n"


def _pretty(result: str | None) -> str | None:
    if result is None or len(result) > MAX_RESULT_CHARS:
        return result and result[:MAX_RESULT_CHARS] + "…"
    try:
        pretty = json.dumps(json.loads(result), indent=2, ensure_ascii=False)
        pretty.encode()  # JSON can spell half of a surrogate pair, and a page cannot
    except (ValueError, RecursionError):
        return result
    return pretty if len(pretty) < 5 * MAX_RESULT_CHARS else result


def _waterfall(run: Row, timings: list[Row]) -> list[Row]:
    """The timings, each with where it lies within the run, in percent."""
    if not timings:
        return []
    start = min(run["started_at"] or MAX_ID, timings[0]["started_at"])
    end = max(run["ended_at"] or 0, *(t["started_at"] + t["duration_ms"] for t in timings))
    scale = 100 / max(end - start, 1)
    return [
        timing
        | {
            "x": round((timing["started_at"] - start) * scale, 2),
            "width": round(max(0.5, timing["duration_ms"] * scale), 2),
        }
        for timing in timings
    ]
