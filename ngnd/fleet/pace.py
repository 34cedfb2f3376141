"""How often hosts speak, and how long they wait."""

from __future__ import annotations

from typing import NamedTuple


class Pace(NamedTuple):
    """In seconds."""

    beat: float = 5  # between exchanges, at most
    busy_beat: float = 1  # while this host has runs that another may want ended, or is cut off
    silence: float = 15  # after which a host counts as silent
    patience: float = 5  # for one exchange
    grace: float = 2  # for which bids wait while a connection is refused
    settle: float = 10  # for every host to have bid for a fire
    prune: float = 3600
