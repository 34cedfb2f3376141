"""The dashboard as a WSGI application."""

from __future__ import annotations

from flask import Flask, Response, g, render_template, request
from werkzeug.exceptions import HTTPException

from ngnd import __version__
from ngnd.api.database import DatabaseError
from ngnd.core.problem import InvalidError, RefusedError
from ngnd.dashboard import (
    actions,
    console,
    editor,
    events,
    filters,
    fleet,
    lists,
    overview,
    queues,
    runs,
    state,
    tasks,
)
from ngnd.dashboard.auth import AuthMiddleware
from ngnd.dashboard.site import PageContext, Site, page_context

MAX_REQUEST_BYTES = 4 << 20  # the most that the editor takes, once it is percent-encoded


def create_app(site: Site) -> AuthMiddleware:
    app = Flask(__name__)
    app.config.update(MAX_CONTENT_LENGTH=MAX_REQUEST_BYTES, MAX_FORM_MEMORY_SIZE=MAX_REQUEST_BYTES)
    app.jinja_env.trim_blocks = app.jinja_env.lstrip_blocks = True
    app.jinja_env.filters.update(filters.FILTERS)
    app.jinja_env.globals.update(site=site, release=__version__)
    for module in (
        overview,
        tasks,
        runs,
        lists,
        queues,
        events,
        fleet,
        console,
        editor,
        actions,
        state,
    ):
        app.register_blueprint(module.pages)

    @app.before_request
    def create_page_context() -> None:
        g.page_context = PageContext(site)

    app.context_processor(lambda: {"context": page_context(), "link": page_context().link})
    app.after_request(_set_cache_control)
    app.teardown_request(lambda _: page_context().close())
    for kind in (HTTPException, RefusedError, InvalidError, DatabaseError):
        app.register_error_handler(kind, _error_page)
    return AuthMiddleware(app)


def _set_cache_control(response: Response) -> Response:
    # The assets' path is new with every start, so they can never be stale.
    asset = request.endpoint == "static"
    response.headers["Cache-Control"] = "private, max-age=86400" if asset else "no-store"
    return response


def _error_page(error: Exception) -> tuple[str, int]:
    if isinstance(error, HTTPException):
        code, title, text = error.code or 500, error.name, error.description
    elif isinstance(error, DatabaseError):
        code, title, text = 503, "The history cannot be read", str(error)
    else:
        code, title, text = 409, "That was refused", str(error)
    return render_template("error.html", title=title, text=text), code
