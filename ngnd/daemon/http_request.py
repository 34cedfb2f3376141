"""What the daemon's two HTTP endpoints have in common."""

from __future__ import annotations

import socket
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any


class HttpRequest(BaseHTTPRequestHandler):
    """Making one reads a request from `link`, and answers it."""

    timeout = 10

    def __init__(self, link: socket.socket) -> None:
        super().__init__(link, ("", 0), None)  # type: ignore[arg-type]

    def answer(self, status: HTTPStatus, content_type: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Strangers' requests are not for the scheduler's log."""
