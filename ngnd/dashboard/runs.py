"""One run: its attempts, chain, steps, output, result, timings and code."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator

from flask import Blueprint, Response, abort, redirect, render_template, request
from flask.typing import ResponseReturnValue

from ngnd.api.chains import whole_chain
from ngnd.api.history import MAX_ID, STATUSES, Row
from ngnd.api.output import left_out_bytes, whole_text
from ngnd.api.timeline import run_in
from ngnd.core.faults import REJECTED
from ngnd.dashboard import chain, output, versions
from ngnd.dashboard.site import Site, choice_arg, int_arg, page_context

pages = Blueprint("runs", __name__)

MAX_RESULT_CHARS = 20_000
MAX_TIMING_ROWS = 100
MIN_BAR_PERCENT = 0.5


@pages.get("/runs/<int:run_id>")
def page(run_id: int) -> str:
    return render_template("run.html", **run_page_values(run_id))


def run_page_values(run_id: int) -> Row:
    context, run = page_context(), _run_or_404(run_id)
    history = context.history
    version = history.version(run["version_id"])
    timings = history.timings(run_id, MAX_TIMING_ROWS + 1)
    timings.sort(key=lambda timing: timing["started_at"])
    faults = context.states.faults(run["task"])
    return {
        "run": run,
        "task": history.task(run["task"]),
        "rejection": next((fault for fault in faults if fault.kind == REJECTED), None),
        "attempts": history.attempts(run),
        "chain": chain.draw(whole_chain(history, run)),
        "steps": _waterfall(run, _timed_steps(run)),
        "output": output.requested_page(run_id),
        "left_out": left_out_bytes(history, run_id),
        "result": _pretty(run["result"]),
        "timings": _waterfall(run, timings[:MAX_TIMING_ROWS]),
        "more_timings": len(timings) > MAX_TIMING_ROWS,
        "version": version,
        "code": _source_listing(version) if version else None,
    }


def _timed_steps(run: Row) -> list[Row]:
    """Each step, with how long it took or has taken so far as `duration_ms`."""
    context = page_context()
    steps = context.history.steps(run["id"])
    for step in steps:
        end = step["ended_at"] or run["ended_at"] or context.now
        step["duration_ms"] = step["started_at"] and end - step["started_at"]
    return steps


def _source_listing(version: Row) -> list[versions.ListingLine]:
    return versions.numbered(versions.code_lines(version) or versions.definition_lines(version))


@pages.get("/runs/<int:run_id>/output")
def new_output(run_id: int) -> ResponseReturnValue:
    """The rows after one that the page already has, for following a run."""
    run = _run_or_404(run_id)
    return render_template(
        "output.html", run=run, output=output.requested_page(run_id), following=True
    )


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
    status = choice_arg("status", STATUSES) or "success"
    since, until = int_arg("since", 0), int_arg("until")
    run_id = run_in(context.history, request.args["task"], status, since, until)
    if run_id is None:
        abort(404, "That run is gone.")
    return redirect(context.link(f"runs/{run_id}"))


def _run_or_404(run_id: int) -> Row:
    missing = f"There is no run {run_id}. Retention may have removed it."
    return page_context().history.run(run_id) or abort(404, missing)


def _all_output(site: Site, run_id: int) -> Iterator[str]:
    with contextlib.closing(site.open_history()) as history:
        yield from whole_text(history, run_id)


def _pretty(result: str | None) -> str | None:
    if result is None or len(result) > MAX_RESULT_CHARS:
        return result and result[:MAX_RESULT_CHARS] + "…"
    try:
        pretty = json.dumps(json.loads(result), indent=2, ensure_ascii=False)
        pretty.encode()  # JSON can spell half of a surrogate pair, and a page cannot
    except (ValueError, RecursionError):
        return result
    return pretty if len(pretty) < 5 * MAX_RESULT_CHARS else result


def _waterfall(run: Row, parts: list[Row]) -> list[Row]:
    """Timings or steps. Each that started is given its place within the run, in percent."""
    started = [part for part in parts if part["started_at"] is not None]
    if not started:
        return parts
    start = min(run["started_at"] or MAX_ID, started[0]["started_at"])
    end = max(run["ended_at"] or 0, *(part["started_at"] + part["duration_ms"] for part in started))
    scale = 100 / max(end - start, 1)
    for part in started:
        part["offset_ms"] = part["started_at"] - start
        part["x"] = round(min(part["offset_ms"] * scale, 100 - MIN_BAR_PERCENT), 2)
        part["width"] = round(max(MIN_BAR_PERCENT, part["duration_ms"] * scale), 2)
    return parts
