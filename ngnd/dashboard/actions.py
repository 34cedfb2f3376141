"""The requests that change something. The scheduler decides whether the caller may."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from flask import Blueprint, jsonify, redirect, request
from flask.typing import ResponseReturnValue

from ngnd.api.messages import (
    AckRequest,
    KillRequest,
    PauseRequest,
    QueueRequest,
    RerunRequest,
    ResumeRequest,
    TriggerRequest,
)
from ngnd.api.wire import ControlRequest
from ngnd.core.problem import InvalidError, RefusedError
from ngnd.core.run_times import parse_span
from ngnd.core.units import parse_duration
from ngnd.dashboard.errors import FormFieldError, is_form_from_script
from ngnd.dashboard.parameters import declared_parameters
from ngnd.dashboard.site import ACTION_TIMEOUT_S, int_arg, page_context

pages = Blueprint("actions", __name__)

# The scheduler's refusal is only text, in which core/params.py names the parameter.
_NAMED_PARAMETER = re.compile(r"the parameter (\w+) ")


@pages.post("/trigger")
def trigger() -> ResponseReturnValue:
    context, key = page_context(), request.form["task"]
    task = context.history.task(key)
    for_time = request.form.get("for", "").strip() or None
    if for_time and task:
        with _about_field("for"):
            parse_span(for_time, task["timezone"])
    # A default is left to the scheduler, since the history holds only how it was written.
    params = {
        parameter.name: value
        for parameter in declared_parameters(context.history, task)
        if (value := request.form.get(f"param.{parameter.name}")) not in (None, parameter.default)
    }
    trigger_request = TriggerRequest(
        task=key, params=params or None, for_time=for_time, alone="alone" in request.form
    )
    try:
        reply = context.send(trigger_request, ACTION_TIMEOUT_S)
    except RefusedError as error:
        if named := _NAMED_PARAMETER.search(str(error)):
            raise FormFieldError(f"param.{named[1]}", str(error)[named.start() :]) from None
        raise
    return _go_to(context.link(f"runs/{reply.run_id}"))


@pages.post("/rerun")
def rerun() -> ResponseReturnValue:
    context = page_context()
    rerun_request = RerunRequest(run_id=int_arg("run", 0), first_step=request.form.get("step"))
    return _go_to(context.link(f"runs/{context.send(rerun_request, ACTION_TIMEOUT_S).run_id}"))


@pages.post("/kill")
def kill() -> ResponseReturnValue:
    if "run" in request.form:
        return _send_and_go_back(KillRequest(run_id=int_arg("run", 0), wait=False))
    return _send_and_go_back(KillRequest(task=request.form["task"], wait=False))


@pages.post("/pause")
def pause() -> ResponseReturnValue:
    duration = request.form.get("for", "").strip()
    with _about_field("for"):
        duration_ms = parse_duration(duration) if duration else None
    if duration_ms == 0:
        raise FormFieldError("for", "must be more than zero; leave it empty to pause until resumed")
    return _send_and_go_back(
        PauseRequest(task=request.form["task"], duration_ms=duration_ms, reason=_reason())
    )


@pages.post("/resume")
def resume() -> ResponseReturnValue:
    return _send_and_go_back(ResumeRequest(task=request.form["task"]))


@pages.post("/ack")
def acknowledge() -> ResponseReturnValue:
    return _send_and_go_back(AckRequest(tasks=[request.form["task"]], reason=_reason()))


@pages.post("/retry")
def retry_dead_jobs() -> ResponseReturnValue:
    form = request.form
    return _send_and_go_back(
        QueueRequest(
            task=form["task"],
            name=form["name"],
            path=form["path"],
            action="retry",
            status="dead",
            job_ids=[int_arg("job", 0)] if "job" in form else None,
        )
    )


@contextlib.contextmanager
def _about_field(field: str) -> Iterator[None]:
    try:
        yield
    except InvalidError as error:
        raise FormFieldError(field, str(error)) from None


def _reason() -> str:
    return request.form.get("reason", "").strip()


def _send_and_go_back(control_request: ControlRequest[Any]) -> ResponseReturnValue:
    context = page_context()
    context.send(control_request, ACTION_TIMEOUT_S)
    referrer = request.referrer or ""
    return _go_to(referrer if referrer.startswith(request.root_url) else context.link(""))


def _go_to(address: str) -> ResponseReturnValue:
    return jsonify(location=address) if is_form_from_script() else redirect(address, 303)
