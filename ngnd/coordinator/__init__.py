"""Deciding which of several schedulers runs a fire."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ngnd.coordinator.arbiter import FleetArbiter
    from ngnd.core.settings import Retention


def open_arbiter(
    url: str, *, host: str, state: str | None, retention: Retention | None = None
) -> FleetArbiter:
    """Call this on the running loop. It refuses a bad URL, but waits for no database."""
    from ngnd.coordinator.arbiter import FleetArbiter
    from ngnd.coordinator.pace import Pace
    from ngnd.core.settings import Retention

    return FleetArbiter(
        url, host=host, state=state, retention=retention or Retention(), pace=Pace()
    )
