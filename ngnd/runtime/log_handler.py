"""Sends the `logging` module's records to the run's log, with their levels."""

from __future__ import annotations

import functools
import logging

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ngnd.runtime.channel import Channel


class RunLogHandler(logging.Handler):
    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        status = "info"
        if record.levelno >= logging.WARNING:
            status = "error" if record.levelno >= logging.ERROR else "warning"
        try:
            self._channel.log(status, self.format(record))
        except Exception:
            self.handleError(record)


def install(channel: Channel) -> None:
    handler, root, basic_config = RunLogHandler(channel), logging.root, logging.basicConfig
    root.addHandler(handler)
    root.setLevel(logging.INFO)

    # basicConfig does nothing once the root has a handler, so ours steps aside for it.
    @functools.wraps(basic_config)
    def configure(**options: Any) -> None:
        root.removeHandler(handler)
        if not any(options.get(name) for name in ("stream", "filename", "handlers")):
            options = {**options, "handlers": [handler]}
            for name in ("stream", "filename"):
                options.pop(name, None)
            options.setdefault("format", "%(message)s")
            handler.setFormatter(None)
        basic_config(**options)

    logging.basicConfig = configure
