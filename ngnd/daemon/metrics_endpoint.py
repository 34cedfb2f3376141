"""Keeping the metrics server listening."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable

from ngnd.core.problem import RefusedError
from ngnd.core.settings import Settings

log = logging.getLogger("ngnd")

_FIRST_RETRY_DELAY_S = 1
_MAX_RETRY_DELAY_S = 30


class MetricsEndpoint:
    """Serves the metrics on `metrics_listen`. At boot that address may not be up yet."""

    def __init__(
        self, scheduler_errors: Callable[[], list[str]], on_change: Callable[[], None]
    ) -> None:
        self._scheduler_errors = scheduler_errors
        self._on_change = on_change
        self._stop_server: Callable[[], None] | None = None
        self._retry_timer: asyncio.TimerHandle | None = None
        self._error: str | None = None

    def start(self, settings: Settings, retry_delay_s: int = _FIRST_RETRY_DELAY_S) -> None:
        """An address that cannot be bound is a health error, and is tried again until it can."""
        previous_error = self._error
        try:
            self.move(settings)
        except RefusedError as error:
            self._error = str(error)
            next_delay_s = min(2 * retry_delay_s, _MAX_RETRY_DELAY_S)
            loop = asyncio.get_running_loop()
            self._retry_timer = loop.call_later(retry_delay_s, self.start, settings, next_delay_s)
        if self._error == previous_error:
            return
        if self._error:
            log.error("%s", self._error)
        else:
            log.info("the metrics are being served now")
        self._on_change()

    def move(self, settings: Settings) -> None:
        """Listen on a new address. Raises RefusedError if it cannot, and then changes nothing."""
        stop_server = None
        if settings.metrics_listen:
            # Imported here: it is off by default, and http.server adds 5 MB at rest.
            from ngnd.daemon import metrics_server

            stop_server = metrics_server.start(settings, self._scheduler_errors)
        self.close()
        self._stop_server = stop_server

    def health_errors(self) -> list[str]:
        error = self._error
        return [error] if error else []

    def close(self) -> None:
        if self._retry_timer:
            self._retry_timer.cancel()
        if self._stop_server:
            self._stop_server()
        self._retry_timer = self._stop_server = self._error = None
