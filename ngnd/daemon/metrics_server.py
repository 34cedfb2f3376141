"""Serving the metrics on `metrics_listen`."""

from __future__ import annotations

import contextlib
import sqlite3
import threading
import time
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import Any

from ngnd.api.history import History
from ngnd.api.metrics import CONTENT_TYPE, render
from ngnd.core.problem import RefusedError
from ngnd.core.settings import Settings
from ngnd.daemon.http_handler import EndpointHandler
from ngnd.daemon.http_server import EndpointServer
from ngnd.system import clock
from ngnd.system.sqlite import MEMORY, open_readonly

# A page is reused for this many times the CPU time that it took, so scrapers get 5% of a core.
_CACHE_FACTOR = 20


def start(settings: Settings, health_errors: Callable[[], list[str]]) -> Callable[[], None]:
    """Returns a function that stops it. `health_errors` is called on the server's threads."""
    if settings.metrics_listen is None:
        return lambda: None
    host, port = settings.metrics_listen
    page = _MetricsPage(settings.db_path, health_errors)
    try:
        server = EndpointServer(host, port, partial(_MetricsHandler, page=page), "metrics")
    except OSError as error:
        why = error.strerror or str(error)
        raise RefusedError(
            f"metrics_listen: cannot listen on {host}:{port} ({why}); choose another address"
        ) from None
    server.start()
    return server.stop


class _MetricsPage:
    """Renders the metrics for the server's threads, and caches them briefly."""

    def __init__(self, path: str, health_errors: Callable[[], list[str]]) -> None:
        self._path, self._health_errors = path, health_errors
        self._lock = threading.Lock()
        self._body, self._fresh_until = b"", 0.0

    def get(self) -> bytes:
        with self._lock:
            if time.monotonic() >= self._fresh_until:
                before = time.thread_time()
                self._body = self._render().encode()
                cpu_s = time.thread_time() - before
                self._fresh_until = time.monotonic() + _CACHE_FACTOR * cpu_s
            return self._body

    def _render(self) -> str:
        health_errors = len(self._health_errors())
        if self._path != MEMORY:
            try:
                with contextlib.closing(open_readonly(self._path)) as db:
                    return render(History(db), clock.now(), up=True, health_errors=health_errors)
            except sqlite3.Error:
                health_errors += 1
        return render(None, clock.now(), up=True, health_errors=health_errors)


class _MetricsHandler(EndpointHandler):
    """Answers GET /metrics."""

    def __init__(self, *args: Any, page: _MetricsPage) -> None:
        self._page = page
        super().__init__(*args)

    def do_GET(self) -> None:
        if self.path.partition("?")[0] not in ("/", "/metrics"):
            self.send_error(HTTPStatus.NOT_FOUND, "the metrics are at /metrics")
            return
        self.respond(HTTPStatus.OK, CONTENT_TYPE, self._page.get())
