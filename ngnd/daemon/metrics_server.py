"""Serving the metrics on `metrics_listen`."""

from __future__ import annotations

import contextlib
import socket
import sqlite3
import threading
import time
from collections.abc import Callable
from http import HTTPStatus

from ngnd.api.history import History
from ngnd.api.metrics import CONTENT_TYPE, render
from ngnd.core.problem import RefusedError
from ngnd.core.settings import Settings
from ngnd.daemon.http_request import HttpRequest
from ngnd.daemon.listener import serve
from ngnd.system import clock
from ngnd.system.sqlite import MEMORY, open_readonly

_REST = 20  # times what a page took to make: scrapers get a twentieth of the scheduler's time


def start(settings: Settings, health_errors: Callable[[], list[str]]) -> Callable[[], None]:
    """Returns a function that stops it. `troubles` is called on the server's threads."""
    if settings.metrics_listen is None:
        return lambda: None
    host, port = settings.metrics_listen
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        why = (error.strerror or str(error)).partition(" (")[0]
        raise RefusedError(
            f"metrics_listen: cannot listen on {host}:{port} ({why}); choose another address"
        ) from None
    page = _Page(settings.db_path, health_errors)
    return serve(listener, lambda link: _Request(link, page), "metrics")


class _Page:
    def __init__(self, path: str, health_errors: Callable[[], list[str]]) -> None:
        self._path, self._health_errors = path, health_errors
        self._lock = threading.Lock()
        self._body, self._fresh_until = b"", 0.0

    def get(self) -> bytes:
        with self._lock:
            if time.monotonic() >= self._fresh_until:
                before = time.thread_time()
                self._body = self._make().encode()
                self._fresh_until = time.monotonic() + _REST * (time.thread_time() - before)
            return self._body

    def _make(self) -> str:
        health_errors = len(self._health_errors())
        if self._path != MEMORY:
            try:
                with contextlib.closing(open_readonly(self._path)) as db:
                    return render(History(db), clock.now(), up=True, health_errors=health_errors)
            except sqlite3.Error:
                health_errors += 1
        return render(None, clock.now(), up=True, health_errors=health_errors)


class _Request(HttpRequest):
    def __init__(self, link: socket.socket, page: _Page) -> None:
        self._page = page
        super().__init__(link)

    def do_GET(self) -> None:
        if self.path.partition("?")[0] not in ("/", "/metrics"):
            self.send_error(HTTPStatus.NOT_FOUND, "the metrics are at /metrics")
            return
        self.answer(HTTPStatus.OK, CONTENT_TYPE, self._page.get())
