"""Reading each task's dropped fires and acknowledgements, from which every host gets its state.

A skipped row has a `drop_cause` if nobody asked for the skip, and a claim that replaces the row
clears it. So a fire counts once however many hosts skipped it, and not at all if one ran it.
"""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterable, Sequence

from ngnd.core.fleet import Acknowledgement, DroppedFires, SharedTaskState
from ngnd.fleet.connections import Row
from ngnd.fleet.exchange import Exchange, Rows

_MAX_TASKS = 500  # read in one exchange
_MAX_COUNTED_ROWS = 1000  # of one task, so that a long failure does not slow the exchanges down

# One statement, so that the turn and the changes are of one moment.
_CHANGES = """SELECT turn, NULL AS key FROM ngn_fleet
UNION SELECT 0, key FROM ngn_fires WHERE drop_turn > :fault_turn
UNION SELECT 0, key FROM ngn_acks WHERE turn > :fault_turn"""
_NO_TURN = 1 << 62

_DROPPED = "f.key = t.key AND f.drop_cause IS NOT NULL"
_KEYS = "SELECT value FROM {each}(:fault_keys) AS wanted"

# The drops since the last success, or since the acknowledgement if there have been more.
READ_STATES = f"""WITH tasks AS MATERIALIZED (
    SELECT t.key, t.failures, t.last_success_at, t.failed_at, t.turn, coalesce((
        SELECT a.at FROM ngn_acks a WHERE a.key = t.key AND a.kind = 'behind'
        AND a.at > coalesce(t.last_success_at, 0)
        AND EXISTS (SELECT 1 FROM ngn_fires f WHERE {_DROPPED} AND f.last_for > a.at)
    ), t.last_success_at, 0) AS since, coalesce((
        SELECT f.last_for FROM ngn_fires f WHERE {_DROPPED}
        ORDER BY f.last_for DESC LIMIT 1 OFFSET {_MAX_COUNTED_ROWS}), 0) AS uncounted
    FROM ngn_tasks t WHERE t.key IN ({_KEYS})),
drops AS MATERIALIZED (
    SELECT t.key, CAST(sum(f.fires) AS bigint) AS fires, min(f.scheduled_for) AS first,
        max(f.scheduled_for) AS latest_row, min(f.ended_at) AS first_written_at
    FROM tasks t CROSS JOIN ngn_fires f
    WHERE {_DROPPED} AND f.last_for > t.since AND f.last_for > t.uncounted GROUP BY t.key)
SELECT t.key, t.failures, t.last_success_at, t.failed_at, t.turn, d.fires, d.first,
    d.first_written_at, f.last_for, f.skip_reason, f.detail, f.drop_cause, f.member, f.run_id
FROM tasks t LEFT JOIN drops d ON d.key = t.key
    LEFT JOIN ngn_fires f ON f.key = d.key AND f.scheduled_for = d.latest_row"""
READ_ACKS = f"SELECT key, kind, at, reason FROM ngn_acks WHERE key IN ({_KEYS})"


def task_states(
    rows: Sequence[Row], ack_rows: Sequence[Row], is_reporter: Callable[[str], bool]
) -> list[SharedTaskState]:
    """`is_reporter` says whether this host alerts on a fire that the given member dropped."""
    acks: dict[str, dict[str, Acknowledgement]] = {}
    for row in ack_rows:
        acks.setdefault(row["key"], {})[row["kind"]] = Acknowledgement(row["at"], row["reason"])
    return [
        SharedTaskState(
            key=row["key"],
            has_outcome=row["turn"] > 0,
            failures=row["failures"],
            last_success_at=row["last_success_at"],
            failed_at=row["failed_at"] or 0,
            drops=_dropped_fires(row, is_reporter(row["member"])) if row["fires"] else None,
            acks=acks.get(row["key"], {}),
        )
        for row in rows
    ]


def _dropped_fires(row: Row, is_reporter: bool) -> DroppedFires:
    cause = json.loads(row["drop_cause"])
    return DroppedFires(
        fires=row["fires"],
        first=row["first"],
        latest=row["last_for"],
        first_written_at=row["first_written_at"],
        skip_reason=row["skip_reason"],
        detail=row["detail"],
        upstream=cause.get("upstream"),
        upstream_skip_reason=cause.get("upstream_skip_reason"),
        may_be_claimed=row["run_id"] is None,
        is_reported_here=is_reporter,
    )


class SharedFaultReader:
    """Notices whose drops or acknowledgements have changed, and then reads those tasks' states."""

    def __init__(self, is_reporter: Callable[[str], bool]) -> None:
        self._is_reporter = is_reporter
        self._turn = _NO_TURN  # changes up to here have been noticed
        self._changed: set[str] = set()
        self._sent: list[str] = []

    @property
    def has_work(self) -> bool:
        return bool(self._changed)

    def read_again(self, keys: Iterable[str]) -> None:
        self._changed.update(keys)

    def add_to(self, exchange: Exchange, *, defer: bool) -> None:
        """No claim depends on the states, so `defer` gets waiting claims out sooner."""
        self._changed.update(self._sent)  # if the last exchange failed
        exchange.values["fault_turn"] = self._turn
        exchange.reads["fault_changes"] = _CHANGES
        self._sent = [] if defer else list(itertools.islice(self._changed, _MAX_TASKS))
        if self._sent:
            self._changed.difference_update(self._sent)
            exchange.values["fault_keys"] = self._sent
            exchange.reads |= {"fault_states": READ_STATES, "acks": READ_ACKS}

    def finish(self, rows: Rows) -> list[SharedTaskState]:
        was_read, self._sent = set(self._sent), []
        for row in rows["fault_changes"]:
            if row["key"] is None:
                self._turn = row["turn"]
            elif row["key"] not in was_read:
                self._changed.add(row["key"])
        return task_states(rows.get("fault_states", ()), rows.get("acks", ()), self._is_reporter)
