"""A backfill: one run for each of a task's fires in a span of the past."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from ngnd.core.timing import Calendar, Instant

MAX_BACKFILL_FIRES = 100_000


@dataclass(slots=True, kw_only=True)
class Backfill:
    """How far a task's latest backfill has come. Only its current fire is ever a run."""

    cursor: Instant  # the fires up to here are done
    until: Instant  # the last fire
    total: int  # of fires
    params: Mapping[str, str]
    alone: bool = False
    requester_uid: int | None = None
    after_run: int = 0  # its runs have higher ids than this
    phase: Literal["running", "finished", "cancelled"] = "running"
    done: int = 0
    failed: int = 0  # of those done: the fire's run, or one that came after it, did not succeed
    current: Instant | None = None  # the fire whose chain is under way
    current_failed: bool = False
    counted_by: Calendar | None = field(default=None, compare=False)  # gave `total`; is not stored
