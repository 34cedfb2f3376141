"""Run now, kill, pause and resume. The scheduler decides whether the caller may."""

from __future__ import annotations

from flask import Blueprint, redirect, request
from werkzeug.wrappers import Response

from ngnd.core.units import parse_duration
from ngnd.dashboard.site import number, visit

pages = Blueprint("actions", __name__)

PATIENCE = 120  # seconds; a kill is answered only once the job has ended


@pages.post("/trigger")
def trigger() -> Response:
    answer = visit().order({"op": "trigger", "task": request.form["task"]}, PATIENCE)
    return redirect(visit().link(f"runs/{answer['run']}"), 303)


@pages.post("/kill")
def kill() -> Response:
    if "run" in request.form:
        return _order("kill", run=number("run", 0))
    return _order("kill", task=request.form["task"])


@pages.post("/pause")
def pause() -> Response:
    length, reason = (request.form.get(name, "").strip() for name in ("for", "reason"))
    duration = parse_duration(length) if length else None
    return _order("pause", task=request.form["task"], duration=duration, reason=reason)


@pages.post("/resume")
def resume() -> Response:
    return _order("resume", task=request.form["task"])


def _order(op: str, **fields: object) -> Response:
    """Give an order, and go back to the page that it came from."""
    visit().order({"op": op, **fields}, PATIENCE)
    ours = (request.referrer or "").startswith(request.root_url)
    return redirect(request.referrer if ours else visit().link(""), 303)
