"""Run now, kill, pause and resume. The scheduler decides whether the caller may."""

from __future__ import annotations

from typing import Any

from flask import Blueprint, redirect, request
from werkzeug.wrappers import Response

from ngnd.api.messages import KillRequest, PauseRequest, ResumeRequest, TriggerRequest
from ngnd.api.wire import ControlRequest
from ngnd.core.units import parse_duration
from ngnd.dashboard.site import int_arg, page_context

pages = Blueprint("actions", __name__)

ACTION_TIMEOUT_S = 120  # a kill is answered only once the job has ended


@pages.post("/trigger")
def trigger() -> Response:
    context = page_context()
    reply = context.send(TriggerRequest(task=request.form["task"]), ACTION_TIMEOUT_S)
    return redirect(context.link(f"runs/{reply.run_id}"), 303)


@pages.post("/kill")
def kill() -> Response:
    if "run" in request.form:
        return _send_and_go_back(KillRequest(run_id=int_arg("run", 0)))
    return _send_and_go_back(KillRequest(task=request.form["task"]))


@pages.post("/pause")
def pause() -> Response:
    duration = request.form.get("for", "").strip()
    return _send_and_go_back(
        PauseRequest(
            task=request.form["task"],
            duration_ms=parse_duration(duration) if duration else None,
            reason=request.form.get("reason", "").strip(),
        )
    )


@pages.post("/resume")
def resume() -> Response:
    return _send_and_go_back(ResumeRequest(task=request.form["task"]))


def _send_and_go_back(control_request: ControlRequest[Any]) -> Response:
    context = page_context()
    context.send(control_request, ACTION_TIMEOUT_S)
    came_from_here = (request.referrer or "").startswith(request.root_url)
    return redirect(request.referrer if came_from_here else context.link(""), 303)
