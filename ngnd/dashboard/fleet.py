"""A fleet's hosts, and the runs of all of them, as the coordinator has them."""

from __future__ import annotations

from flask import Blueprint, abort, render_template, request

from ngnd.api.fleet_view import FleetView
from ngnd.api.history import STATUSES
from ngnd.core.problem import RefusedError
from ngnd.dashboard.site import PAGE_ROWS, choice_arg, int_arg, page_context

pages = Blueprint("fleet", __name__)


@pages.get("/fleet")
def hosts_and_runs() -> str:
    task, status = request.args.get("task", "").strip() or None, choice_arg("status", STATUSES)
    values = {"key": task, "status": status, "statuses": STATUSES}
    try:
        hosts = _fleet_or_404().hosts()
        runs = _fleet_or_404().runs(task=task, status=status, limit=PAGE_ROWS)
    except RefusedError as error:  # the page goes on refreshing, and so recovers by itself
        return render_template("fleet.html", **values, error=str(error))
    return render_template("fleet.html", **values, hosts=hosts, runs=runs)


@pages.get("/fleet/run")
def run() -> str:
    host, run_id = request.args["host"], int_arg("id", 0)
    missing = f"The coordinator has no run {run_id} of {host[:100]}."
    fire = (request.args["task"], int_arg("at", 0)) if "task" in request.args else None
    found = _fleet_or_404().find(host, run_id, fire) or abort(404, missing)
    return render_template("fleet_run.html", run=found)


def _fleet_or_404() -> FleetView:
    missing = "There is no fleet, or you may not read the settings that name its coordinator."
    return page_context().fleet or abort(404, missing)
