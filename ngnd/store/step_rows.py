"""Writing the history's `steps` table."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ngnd.core.text import storable

if TYPE_CHECKING:
    from ngnd.core.messages import Message

# The keys of a `step` record, which leaves out those that have no value yet.
_COLUMNS = (
    *("position", "name", "status", "reason", "detail", "started_at", "ended_at"),
    *("cpu_ms", "exit_code", "signal", "output_name", "output"),
)
# A supervisor may replay its records to a new daemon, so a row is never taken back a stage.
_SAVE_STEP = f"""
    INSERT INTO steps (task_run_id, {", ".join(_COLUMNS)})
    VALUES (:run, {", ".join(f":{name}" for name in _COLUMNS)})
    ON CONFLICT DO UPDATE SET {", ".join(f"{name} = excluded.{name}" for name in _COLUMNS[2:])}
    WHERE status IN ('pending', 'running') AND excluded.status != 'pending'
"""
# Even a step that was last seen pending may have run, so none of these is called skipped.
_CLOSE_LOST_STEPS = """
    UPDATE steps SET status = 'failure', reason = 'lost'
    WHERE task_run_id = ? AND status IN ('pending', 'running')
"""


def save_step(db: sqlite3.Connection, run_id: int, record: Message) -> None:
    row = {name: record.get(name) for name in _COLUMNS}
    row["detail"] = row["detail"] and storable(row["detail"])
    if row["output"] and storable(row["output"]) != row["output"]:
        row["output"] = row["output"].encode(errors="surrogateescape")  # a re-run needs it exactly
    db.execute(_SAVE_STEP, row | {"run": run_id})


def close_lost_steps(db: sqlite3.Connection, run_ids: Iterable[int]) -> None:
    """The supervisors of these runs died, so they will say no more of their steps."""
    for run_id in run_ids:
        db.execute(_CLOSE_LOST_STEPS, (run_id,))
