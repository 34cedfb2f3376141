"""Keeping the shared table within its age and size, in steps that delay no claim for long."""

from __future__ import annotations

import time
from typing import Literal

from ngnd.core.settings import Retention
from ngnd.fleet.connections import Row
from ngnd.fleet.exchange import Exchange
from ngnd.fleet.schema import OPEN

# With its indexes, but not its report. A table's own size would not fall as rows are deleted.
ROW_BYTES = 500
COUNT_PAGE_ROWS = 50_000  # counted in one exchange
DELETE_BATCH_ROWS = 2000  # deleted in one exchange
# After its last fire, so that every host hears the outcome, and its followers can use it.
ONE_OFF_STATE_KEPT_MS = 3_600_000

_FAR_FUTURE = 1 << 62
# The row at which the room runs out, or else the page ends.
_NEXT_CUTOFF = """SELECT scheduled_for, CAST(used AS bigint) AS used FROM (
    SELECT scheduled_for, sum(:row_bytes + report_bytes) OVER newest AS used,
        row_number() OVER newest AS nth
    FROM (SELECT scheduled_for, report_bytes FROM ngn_fires WHERE scheduled_for < :cutoff
        ORDER BY scheduled_for DESC LIMIT :count_page) page
    WINDOW newest AS (ORDER BY scheduled_for DESC ROWS UNBOUNDED PRECEDING)) counted
WHERE used >= :room OR nth = :count_page ORDER BY nth LIMIT 1"""
_HORIZON = "CASE WHEN :cutoff > {now} - :age THEN :cutoff ELSE {now} - :age END"

# A one-off job is claimed in its own source, so nothing here has to prevent a second run of it.
_IS_FINISHED_ONE_OFF = f"""t.one_off_until < {{now}} - :one_off_kept_ms AND (
    SELECT 1 FROM ngn_fires f WHERE f.key = t.key
    AND (f.{OPEN} OR f.ended_at > {{now}} - :one_off_kept_ms) LIMIT 1) IS NULL"""
_FINISHED_ONE_OFFS = f"SELECT t.key FROM ngn_tasks t WHERE {_IS_FINISHED_ONE_OFF}"
_FORGET_ONE_OFFS = [
    f"""DELETE FROM ngn_acks
    WHERE EXISTS ({_FINISHED_ONE_OFFS} AND t.key = ngn_acks.key)""",
    f"""DELETE FROM ngn_pauses WHERE coalesce(until, changed_at) < {{now}} - :one_off_kept_ms
    AND (since IS NULL OR until IS NOT NULL)
    AND EXISTS ({_FINISHED_ONE_OFFS} AND t.key = ngn_pauses.key)""",
    f"DELETE FROM ngn_tasks WHERE key IN ({_FINISHED_ONE_OFFS} LIMIT :batch)",
]

# This comes before any delete of a task's fires, so that a pruned fire can never be claimed again.
_RAISE_PRUNED_UNTIL = f"""UPDATE ngn_tasks AS t SET pruned_until = old.until FROM (
    SELECT k.key, (
        SELECT max(f.scheduled_for) FROM ngn_fires f
        WHERE f.key = k.key AND f.scheduled_for < {_HORIZON} AND f.scheduled_for <= (
            SELECT g.scheduled_for FROM ngn_fires g WHERE g.key = k.key
            ORDER BY g.scheduled_for DESC LIMIT 1 OFFSET :keep)) AS until
    FROM ngn_tasks k) old
WHERE old.key = t.key AND old.until > t.pruned_until"""
_FORGET_HOSTS = f"""DELETE FROM ngn_hosts WHERE seen_at < {{now}} - 86400000
    AND member NOT IN (SELECT member FROM ngn_fires WHERE {OPEN})"""
_FORGET_DELETED_KEYS = "DELETE FROM ngn_keys WHERE value IS NULL AND updated_at < {now} - :age"
_FORGET_OFFERS = """DELETE FROM ngn_offers WHERE scheduled_for < {now} - :age OR EXISTS (
    SELECT 1 FROM ngn_fires f
    WHERE f.key = ngn_offers.key AND f.scheduled_for = ngn_offers.scheduled_for)"""
# A key that has no row in `ngn_tasks` was a one-off job's, and `keep` does not apply to it.
_PRUNABLE = f"""SELECT f.key, f.scheduled_for FROM ngn_tasks t CROSS JOIN ngn_fires f
    WHERE f.key = t.key AND f.scheduled_for <= t.pruned_until AND f.last_for <= t.pruned_until
    AND f.scheduled_for < {_HORIZON} AND NOT f.{OPEN}
    UNION ALL SELECT f.key, f.scheduled_for FROM ngn_fires f WHERE f.scheduled_for < {_HORIZON}
    AND NOT f.{OPEN} AND NOT EXISTS (SELECT 1 FROM ngn_tasks t WHERE t.key = f.key)"""
_PRUNE = f"DELETE FROM ngn_fires WHERE (key, scheduled_for) IN ({_PRUNABLE} LIMIT :batch)"


class FleetPruner:
    """Deletes old rows from `ngn_fires`, one step in each exchange.

    A pruning has four stages. It counts back from the newest row, to find the cutoff past which
    rows do not fit. It forgets finished one-off jobs. It raises each task's `pruned_until`. Then it
    deletes, a batch at a time.
    """

    def __init__(self, retention: Retention, period_s: float) -> None:
        self.retention = retention
        self.stage: Literal["counting", "forgetting", "raising", "deleting"] | None = None
        self._period_s = period_s
        self._due_at = time.monotonic() + period_s / 60  # the first comes soon after a start
        self._cutoff = 0
        self._room_bytes = 0

    def add_to(self, exchange: Exchange) -> None:
        """Add the next step, if there is one. Pass the rows of its read to `advance`."""
        if not self.stage and time.monotonic() >= self._due_at:
            self.stage = "counting"
            self._due_at = time.monotonic() + self._period_s
            self._cutoff = _FAR_FUTURE
            self._room_bytes = self.retention.size
        if not self.stage:
            return
        exchange.values["cutoff"] = self._cutoff
        if self.stage == "counting":
            exchange.values |= {
                "room": self._room_bytes,
                "row_bytes": ROW_BYTES,
                "count_page": COUNT_PAGE_ROWS,
            }
            exchange.reads["pruning"] = _NEXT_CUTOFF
            return
        exchange.values["batch"] = DELETE_BATCH_ROWS
        if self.stage == "forgetting":
            exchange.values["one_off_kept_ms"] = ONE_OFF_STATE_KEPT_MS
            exchange.writes += _FORGET_ONE_OFFS
            exchange.reads["pruning"] = f"{_FINISHED_ONE_OFFS} LIMIT 1"
            return
        if self.stage == "raising":
            exchange.writes += [
                _RAISE_PRUNED_UNTIL,
                _FORGET_HOSTS,
                _FORGET_DELETED_KEYS,
                _FORGET_OFFERS,
            ]
        exchange.writes.append(_PRUNE)
        exchange.reads["pruning"] = f"{_PRUNABLE} LIMIT 1"
        exchange.values |= {"age": self.retention.age, "keep": self.retention.keep}

    def advance(self, rows: list[Row]) -> None:
        if self.stage == "forgetting":
            self.stage = "forgetting" if rows else "raising"
        elif self.stage != "counting":
            self.stage = "deleting" if rows else None
        elif not rows:  # everything fits, so only age matters
            self._cutoff = 0
            self.stage = "forgetting"
        else:
            self._cutoff = rows[0]["scheduled_for"]
            self._room_bytes -= rows[0]["used"]
            if self._room_bytes <= 0:
                self.stage = "forgetting"
