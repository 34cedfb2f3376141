"""Pings: requests that tell a monitoring service that a run has started or ended."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

from ngnd.notify.errors import DeliveryError, PermanentDeliveryError
from ngnd.notify.transports import http

PingSignal = Literal["start", "fail", ""]  # added to the URL's path; a success adds nothing

_TIMEOUT_MS = 10_000


class Ping(NamedTuple):
    """One request to a task's `ping` URL."""

    url: str
    signal: PingSignal
    fire_uuid: str  # lets the monitor pair a start with its end
    body: str
    expires_at: int  # by the outbox's clock

    def send(self) -> None:
        """Blocks. Raises DeliveryError."""
        parts = urlsplit(self.url)
        path = f"{parts.path.rstrip('/')}/{self.signal}" if self.signal else parts.path
        query = f"{parts.query}&rid={self.fire_uuid}" if parts.query else f"rid={self.fire_uuid}"
        url = parts._replace(path=path, query=query).geturl()
        status, _, retry_after_ms = http.post(url, self.body, http.TEXT_HEADERS, _TIMEOUT_MS)
        if status >= 500 or status in (408, 429):
            raise DeliveryError(f"the server answered {status}", retry_after_ms=retry_after_ms)
        if status >= 300 and self.signal != "start":  # some monitors have no /start
            raise PermanentDeliveryError(f"the server answered {status}")

    def to_json(self) -> dict[str, object]:
        """The form that the outbox stores. These keys must never change."""
        return {
            "url": self.url,
            "signal": self.signal,
            "run": self.fire_uuid,
            "body": self.body,
            "until": self.expires_at,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Ping:
        return cls(
            url=stored["url"],
            signal=stored["signal"],
            fire_uuid=stored["run"],
            body=stored["body"],
            expires_at=stored["until"],
        )
