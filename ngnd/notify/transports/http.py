"""Posting over HTTP."""

from __future__ import annotations

from collections.abc import Mapping

from ngnd.core.problem import InvalidError
from ngnd.notify.errors import DeliveryError

TEXT_HEADERS = {"Content-Type": "text/plain; charset=utf-8"}
JSON_HEADERS = {"Content-Type": "application/json"}


def post(url: str, body: str, headers: Mapping[str, str], timeout_ms: int) -> int:
    """Return the response's status. Raises DeliveryError if there is no response."""
    # Imported late, so that an idle daemon does not hold the HTTP and TLS libraries in memory.
    from ngnd.system import web

    try:
        with web.request(url, headers, body.encode(), timeout_ms / 1000) as response:
            return response.status
    except InvalidError as error:
        raise DeliveryError(str(error)) from None
