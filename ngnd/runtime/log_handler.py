"""Sends the `logging` module's records to the run's log, with their levels."""

from __future__ import annotations

import functools
import logging

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ngnd.runtime.supervisor_client import SupervisorClient


class RunLogHandler(logging.Handler):
    """Writes each record to the run's log as info, a warning or an error."""

    def __init__(self, supervisor: SupervisorClient) -> None:
        super().__init__()
        self._supervisor = supervisor

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR:
            status = "error"
        elif record.levelno >= logging.WARNING:
            status = "warning"
        else:
            status = "info"
        try:
            self._supervisor.log(status, self.format(record))
        except Exception:
            self.handleError(record)


def install(supervisor: SupervisorClient) -> None:
    handler = RunLogHandler(supervisor)
    root = logging.root
    basic_config = logging.basicConfig
    root.addHandler(handler)
    root.setLevel(logging.INFO)

    # basicConfig does nothing once the root has a handler, so remove ours first.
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
