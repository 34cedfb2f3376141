"""The dashboard as a WSGI application."""

from __future__ import annotations

from flask import Flask, Response, g, request

from ngnd import __version__
from ngnd.core.problem import SOURCE_KEY
from ngnd.core.run import ALL_TASKS
from ngnd.core.units import DAY_MS
from ngnd.dashboard import (
    actions,
    console,
    editor,
    errors,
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
    app.jinja_env.tests.update(open=filters.is_open)
    app.jinja_env.globals.update(
        site=site, release=__version__, ALL_TASKS=ALL_TASKS, SOURCE_KEY=SOURCE_KEY, DAY_MS=DAY_MS
    )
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
    for kind in errors.EXPLAINED_ERRORS:
        app.register_error_handler(kind, errors.explain)
    return AuthMiddleware(app)


def _set_cache_control(response: Response) -> Response:
    # The assets' path is new with every start, so they can never be stale.
    asset = request.endpoint == "static"
    response.headers["Cache-Control"] = "private, max-age=86400" if asset else "no-store"
    return response
