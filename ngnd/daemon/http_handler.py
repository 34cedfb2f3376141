"""What the handlers of the daemon's HTTP endpoints have in common."""

from __future__ import annotations

from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any


class EndpointHandler(BaseHTTPRequestHandler):
    """Handles one request. The base's `__init__` does that, so a subclass calls it last."""

    timeout = 10  # seconds, for each read and write

    def respond(self, status: HTTPStatus, content_type: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, since anyone who can connect could fill the scheduler's log."""
