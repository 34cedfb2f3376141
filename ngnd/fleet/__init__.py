"""Deciding which of several schedulers runs a fire."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ngnd.core.settings import Retention
    from ngnd.fleet.coordinator import DatabaseCoordinator


def open_coordinator(
    url: str, *, host: str, state: str | None, retention: Retention | None = None
) -> DatabaseCoordinator:
    """Call this on the running loop. It refuses a bad URL, but waits for no database."""
    from ngnd.core.settings import Retention
    from ngnd.fleet.coordinator import DatabaseCoordinator
    from ngnd.fleet.pace import Pace

    return DatabaseCoordinator(
        url, host=host, state=state, retention=retention or Retention(), pace=Pace()
    )
