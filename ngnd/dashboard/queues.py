"""The queues that tasks have opened, and one queue's counts and dead jobs."""

from __future__ import annotations

from flask import Blueprint, render_template, request

from ngnd.api.messages import QueueRequest
from ngnd.api.queues import known_queues
from ngnd.core.problem import RefusedError
from ngnd.dashboard.site import ACTION_TIMEOUT_S, PAGE_ROWS, page_context

pages = Blueprint("queues", __name__)

MAX_LISTED_QUEUES = 500


@pages.get("/queues")
def listing() -> str:
    queues = known_queues(page_context().history)
    queues.sort(key=lambda queue: (-queue["dead"], queue["name"]))
    return render_template("queues.html", queues=queues[:MAX_LISTED_QUEUES], total=len(queues))


@pages.get("/queue")
def dead_jobs() -> str:
    """The scheduler starts a process to read a queue, so this page does not do so repeatedly."""
    task, name, path = (request.args[name] for name in ("task", "name", "path"))
    queue = {"task": task, "name": name, "path": path}
    show = QueueRequest(
        task=task, name=name, path=path, action="show", status="dead", limit=PAGE_ROWS
    )
    try:
        reply = page_context().send(show, ACTION_TIMEOUT_S)
    except RefusedError as error:
        return render_template("queue.html", queue=queue, error=str(error))
    return render_template("queue.html", queue=queue, stats=reply.stats, jobs=reply.jobs)
