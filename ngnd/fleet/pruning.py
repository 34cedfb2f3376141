"""Keeping the shared table within its age and size, in steps that hold up no bid for long."""

from __future__ import annotations

import time
from typing import Any, Literal

from ngnd.core.settings import Retention
from ngnd.fleet.links import Row
from ngnd.fleet.schema import OPEN

ROW_BYTES = 500  # with its indexes. A table's own size would not fall as rows are deleted.
PAGE = 50_000  # rows counted in one exchange
BATCH = 2000  # rows deleted in one

_NEWEST = 1 << 62
_EDGE = """SELECT scheduled_for FROM ngn_fires WHERE scheduled_for < :edge
    ORDER BY scheduled_for DESC LIMIT 1 OFFSET :skip"""
_HORIZON = "CASE WHEN :edge > {now} - :age THEN :edge ELSE {now} - :age END"

# The floor rises first, so that a pruned fire is never free again.
_RAISE_FLOORS = f"""UPDATE ngn_tasks AS t SET pruned_until = old.until FROM (
    SELECT k.key, (
        SELECT max(f.scheduled_for) FROM ngn_fires f
        WHERE f.key = k.key AND f.scheduled_for < {_HORIZON} AND f.scheduled_for <= (
            SELECT g.scheduled_for FROM ngn_fires g WHERE g.key = k.key
            ORDER BY g.scheduled_for DESC LIMIT 1 OFFSET :keep)) AS until
    FROM ngn_tasks k) old
WHERE old.key = t.key AND old.until > t.pruned_until"""
_FORGET_HOSTS = f"""DELETE FROM ngn_hosts WHERE seen_at < {{now}} - 86400000
    AND member NOT IN (SELECT member FROM ngn_fires WHERE {OPEN})"""
_PRUNABLE = f"""SELECT f.key, f.scheduled_for FROM ngn_tasks t CROSS JOIN ngn_fires f
    WHERE f.key = t.key AND f.scheduled_for <= t.pruned_until AND f.last_for <= t.pruned_until
    AND f.scheduled_for < {_HORIZON} AND NOT f.{OPEN}"""
_PRUNE = f"DELETE FROM ngn_fires WHERE (key, scheduled_for) IN ({_PRUNABLE} LIMIT :batch)"


class Pruning:
    """A pass counts back from the newest row to the `edge` of what fits, then deletes."""

    def __init__(self, policy: Retention, period: float) -> None:
        self.policy = policy
        self.stage: Literal["counting", "raising", "deleting"] | None = None
        self._period, self._due = period, time.monotonic() + period / 60
        self._edge = self._room = 0

    def step(self) -> tuple[list[str], dict[str, str], dict[str, Any]]:
        """The writes, reads and values that the next exchange should carry."""
        if not self.stage and time.monotonic() >= self._due:
            self.stage, self._due = "counting", time.monotonic() + self._period
            self._edge, self._room = _NEWEST, self.policy.size // ROW_BYTES
        if not self.stage:
            return [], {}, {}
        if self.stage == "counting":
            return [], {"pruning": _EDGE}, {"edge": self._edge, "skip": min(self._room, PAGE) - 1}
        writes = [_RAISE_FLOORS, _FORGET_HOSTS] if self.stage == "raising" else []
        values = {"edge": self._edge, "age": self.policy.age, "keep": self.policy.keep}
        return [*writes, _PRUNE], {"pruning": f"{_PRUNABLE} LIMIT 1"}, values | {"batch": BATCH}

    def heard(self, rows: list[Row]) -> None:
        if self.stage != "counting":
            self.stage = "deleting" if rows else None
            return
        self._edge, self._room = (rows[0]["scheduled_for"], self._room - PAGE) if rows else (0, 0)
        if self._room <= 0:
            self.stage = "raising"
