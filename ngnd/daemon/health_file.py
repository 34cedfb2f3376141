"""The file from which callers without access to the control socket read the health errors."""

from __future__ import annotations

import contextlib
import os

from ngnd.core.settings import Settings
from ngnd.core.text import printable
from ngnd.scheduler.scheduler import Scheduler


class HealthErrorFile:
    """A copy of the service's health errors, for the group that may read the history."""

    def __init__(self, settings: Settings, scheduler: Scheduler, reader_gid: int | None) -> None:
        self._reader_gid = -1 if reader_gid is None else reader_gid
        self._locations = settings.locations
        self._scheduler = scheduler
        self._written: list[str] | None = None

    def refresh(self) -> list[str]:
        """Bring the file up to date, and return the errors."""
        errors = self._scheduler.health_errors()
        is_service = self._locations.root is None  # a project has no other readers
        if is_service and errors != self._written:
            with contextlib.suppress(OSError), open(self._locations.health_errors, "w") as file:
                os.fchmod(file.fileno(), 0o640)
                os.fchown(file.fileno(), -1, self._reader_gid)
                file.write(printable("\n".join(errors)))
                self._written = errors
        return errors
