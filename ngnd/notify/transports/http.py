"""Posting over HTTP."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping
from typing import NamedTuple

from ngnd.core.problem import InvalidError
from ngnd.notify.errors import DeliveryError

TEXT_HEADERS = {"Content-Type": "text/plain; charset=utf-8"}
JSON_HEADERS = {"Content-Type": "application/json"}

_MAX_BODY_BYTES = 4096


class HttpAnswer(NamedTuple):
    """What a server answered to a POST."""

    status: int
    body: str = ""  # its beginning, and only for an error
    retry_after_ms: int = 0


def post(url: str, body: str, headers: Mapping[str, str], timeout_ms: int) -> HttpAnswer:
    """Raises DeliveryError if there is no answer."""
    # Imported late, so that an idle daemon does not hold the HTTP and TLS libraries in memory.
    from ngnd.system import web

    try:
        with web.request(url, headers, body.encode(), timeout_ms / 1000) as response:
            if response.status < 400:
                return HttpAnswer(response.status)
            return HttpAnswer(
                response.status,
                response.read1(_MAX_BODY_BYTES).decode(errors="replace"),
                _retry_after_ms(response.headers.get("Retry-After", "")),
            )
    except InvalidError as error:
        raise DeliveryError(str(error)) from None


def _retry_after_ms(header: str) -> int:
    """The header is a number of seconds, or a date. Anything else counts as no wait."""
    from email.utils import parsedate_to_datetime  # imported late, as above

    with contextlib.suppress(ValueError, OverflowError):
        return max(0, round(float(header) * 1000))
    with contextlib.suppress(ValueError, OverflowError):
        return max(0, round((parsedate_to_datetime(header).timestamp() - time.time()) * 1000))
    return 0
