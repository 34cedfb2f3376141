"""One run: its attempts, output, result, timings and code."""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import NamedTuple

from flask import Blueprint, Response, abort, redirect, render_template, request
from flask.typing import ResponseReturnValue

from ngnd.dashboard import versions
from ngnd.dashboard.site import Site, choice, number, visit
from ngnd.store import insights, queries
from ngnd.store.insights import LAST_ID
from ngnd.store.queries import Row

pages = Blueprint("runs", __name__)

OUTPUT_ROWS = 500
OUTPUT_SIZE = 100_000  # characters, past which no further row is added
SHOWN_RESULT = 20_000
SHOWN_TIMINGS = 100


class Output(NamedTuple):
    rows: list[Row]
    earlier: bool
    later: bool


@pages.get("/runs/<int:run_id>")
def page(run_id: int) -> str:
    return render_template("run.html", **details(run_id))


def details(run_id: int) -> Row:
    db, run = visit().db, _known_run(run_id)
    version = queries.version(db, run["version_id"])
    attempts = queries.attempts(db, run)
    timings = queries.timings(db, run_id, SHOWN_TIMINGS + 1)
    timings.sort(key=lambda timing: timing["started_at"])
    return {
        "run": run,
        "task": queries.task(db, run["task"]),
        "attempts": attempts,
        "unsettled": attempts[-1]["status"] in queries.OPEN or attempts[-1]["retried"],
        "output": _output(run_id),
        "result": _pretty(run["result"]),
        "timings": _waterfall(run, timings[:SHOWN_TIMINGS]),
        "more_timings": len(timings) > SHOWN_TIMINGS,
        "version": version,
        "code": version
        and versions.numbered(versions.code_lines(version) or versions.definition_lines(version)),
    }


@pages.get("/runs/<int:run_id>/output")
def fresh_output(run_id: int) -> ResponseReturnValue:
    """The rows after one that the page already has, for following a run."""
    run = _known_run(run_id)
    return render_template("output.html", run=run, output=_output(run_id), following=True)


@pages.get("/runs/<int:run_id>/output.txt")
def whole_output(run_id: int) -> Response:
    _known_run(run_id)
    return Response(_all_output(visit().site, run_id), mimetype="text/plain")


@pages.get("/runs/<int:run_id>/result.json")
def whole_result(run_id: int) -> Response:
    return Response(_known_run(run_id)["result"] or "null", mimetype="application/json")


@pages.get("/runs/latest")
def latest() -> ResponseReturnValue:
    """The run behind a mark on the timeline."""
    found = queries.runs(
        visit().db,
        task=request.args["task"],
        status=choice("status", queries.STATUSES),
        before=number("before"),
        limit=1,
        columns="id",
    )
    return redirect(visit().link(f"runs/{(found or abort(404, 'That run is gone.'))[0]['id']}"))


def _known_run(run_id: int) -> Row:
    missing = f"There is no run {run_id}. Retention may have removed it."
    return queries.run(visit().db, run_id) or abort(404, missing)


def _output(run_id: int) -> Output:
    """The stretch of the log beyond `after`, or up to `before`, or with row `at`, or at the end."""
    if "after" in request.args:
        return _stretch(run_id, number("after"), back=False)
    output, at = _stretch(run_id, number("before"), back=True), number("at")
    if output.rows and at < output.rows[0]["seq"]:
        return _stretch(run_id, at - 1, back=False)
    return output


def _stretch(run_id: int, seq: int, *, back: bool) -> Output:
    db = visit().db
    rows: list[Row] = []
    size = 0
    found = insights.log_rows(db, run_id, seq, back=back)
    for row in itertools.islice(found, OUTPUT_ROWS):
        rows.append(row)
        if (size := size + len(row["value"])) > OUTPUT_SIZE:
            break
    if not rows:
        return Output([], False, False)
    rows.sort(key=lambda row: row["seq"])
    earlier = any(insights.log_rows(db, run_id, rows[0]["seq"], back=True))
    return Output(rows, earlier, any(insights.log_rows(db, run_id, rows[-1]["seq"], back=False)))


def _all_output(site: Site, run_id: int) -> Iterator[str]:
    # In batches, so that a slow download does not keep the history from being checkpointed.
    with contextlib.closing(site.open()) as db:
        seq = -LAST_ID
        while rows := queries.logs(db, run_id, after=seq, limit=100):
            yield "".join(row["value"] + "\n" for row in rows)
            seq = rows[-1]["seq"]


def _pretty(result: str | None) -> str | None:
    if result is None or len(result) > SHOWN_RESULT:
        return result and result[:SHOWN_RESULT] + "…"
    try:
        pretty = json.dumps(json.loads(result), indent=2, ensure_ascii=False)
        pretty.encode()  # JSON can spell half of a surrogate pair, and a page cannot
    except (ValueError, RecursionError):
        return result
    return pretty if len(pretty) < 5 * SHOWN_RESULT else result


def _waterfall(run: Row, timings: list[Row]) -> list[Row]:
    """The timings, each with where it lies within the run, in percent."""
    if not timings:
        return []
    start = min(run["started_at"] or LAST_ID, timings[0]["started_at"])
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
