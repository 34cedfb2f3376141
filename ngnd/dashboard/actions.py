"""Run now, kill, pause and resume. The scheduler decides whether the caller may."""

from __future__ import annotations

from flask import Blueprint, redirect, request
from werkzeug.wrappers import Response

from ngnd.core.run import ALL_TASKS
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
        run_id = number("run", 0)
        visit().order({"op": "kill", "run": run_id}, PATIENCE)
        return redirect(visit().link(f"runs/{run_id}"), 303)
    return _for_task("kill")


@pages.post("/pause")
def pause() -> Response:
    length = request.form.get("for", "").strip()
    duration = parse_duration(length) if length else None
    return _for_task("pause", duration=duration, reason=request.form.get("reason", "").strip())


@pages.post("/resume")
def resume() -> Response:
    return _for_task("resume")


def _for_task(op: str, **fields: object) -> Response:
    key = request.form["task"]
    visit().order({"op": op, "task": key, **fields}, PATIENCE)
    return redirect(visit().link("") if key == ALL_TASKS else visit().link("task", key=key), 303)
