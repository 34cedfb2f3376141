"""How often hosts contact the coordinator, and how long they wait."""

from __future__ import annotations

from typing import NamedTuple

from ngnd.core.messages import COORDINATOR_WAIT_S


class FleetIntervals(NamedTuple):
    """The fleet's intervals and timeouts. Only tests change them."""

    heartbeat_s: float = 5  # between exchanges, at most
    busy_heartbeat_s: float = 1  # while this host has open runs or unsent updates, or is cut off
    silent_after_s: float = 15  # without a heartbeat for this long, a host counts as silent
    timeout_s: float = 5  # for one exchange
    reconnect_grace_s: float = 2  # how long claims wait for a failed connection to come back
    job_wait_s: float = COORDINATOR_WAIT_S  # how long `ctx.kv` and `ctx.lock` wait for an answer
    settle_s: float = 10  # the time allowed for every host to claim a fire
    prune_s: float = 3600  # between prunings of the shared table
