"""The dashboard as a WSGI application."""

from __future__ import annotations

import sqlite3

from flask import Flask, Response, g, render_template, request
from werkzeug.exceptions import HTTPException

from ngnd import __version__
from ngnd.core.problem import InvalidError, RefusedError
from ngnd.dashboard import actions, console, editor, filters, lists, overview, runs, tasks
from ngnd.dashboard.guard import Guard
from ngnd.dashboard.site import Site, Visit, visit

MAX_REQUEST = 4 << 20  # the most that the editor takes, once it is percent-encoded


def create(site: Site) -> Guard:
    app = Flask(__name__)
    app.config.update(MAX_CONTENT_LENGTH=MAX_REQUEST, MAX_FORM_MEMORY_SIZE=MAX_REQUEST)
    app.jinja_env.trim_blocks = app.jinja_env.lstrip_blocks = True
    app.jinja_env.filters.update(filters.FILTERS)
    app.jinja_env.globals.update(site=site, release=__version__)
    for part in (overview, tasks, runs, lists, console, actions, editor):
        app.register_blueprint(part.pages)

    @app.before_request
    def arrive() -> None:
        g.visit = Visit(site)

    app.context_processor(lambda: {"visit": visit(), "link": visit().link})
    app.after_request(_keep_nothing)
    app.teardown_request(lambda _: visit().close())
    for kind in (HTTPException, RefusedError, InvalidError, sqlite3.Error):
        app.register_error_handler(kind, _explain)
    return Guard(app)


def _keep_nothing(response: Response) -> Response:
    # The assets' path is new with every start, so they can never be stale.
    asset = request.endpoint == "static"
    response.headers["Cache-Control"] = "private, max-age=86400" if asset else "no-store"
    return response


def _explain(error: Exception) -> tuple[str, int]:
    if isinstance(error, HTTPException):
        code, title, text = error.code or 500, error.name, error.description
    elif isinstance(error, sqlite3.Error):
        code, title, text = 503, "The history cannot be read", str(error)
    else:
        code, title, text = 409, "That was refused", str(error)
    return render_template("error.html", title=title, text=text), code
