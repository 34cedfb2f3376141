"""Writing the `logs` table, from a supervisor's records. Replaying them changes nothing."""

from __future__ import annotations

import sqlite3
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ngnd.core.messages import Message

_INSERT = """
    INSERT OR IGNORE INTO logs (task_run_id, seq, status, stream, value, created_at, step, styled,
                                continued, left_out, provisional)
    VALUES (:run, :seq, :status, :stream, :value, :at, :step, :styled, :continued, :left_out, {})
"""
_STATEMENTS = {
    "log": _INSERT.format(0),
    "log_preview": _INSERT.format(1),
    "log_cut": "DELETE FROM logs WHERE task_run_id = :run AND seq BETWEEN :first AND :last",
    "log_rewrite": """
        UPDATE logs SET status = :status, stream = :stream, value = :value, step = :step,
            styled = :styled, continued = :continued, left_out = :left_out
        WHERE task_run_id = :run AND seq = :row
    """,
}
# A supervisor of release 0.1.0 sends none of these.
_OPTIONAL = {"step": None, "styled": None, "continued": None, "left_out": None}

LOG_OPS = tuple(_STATEMENTS)


def save_log_record(db: sqlite3.Connection, run_id: int, record: Message) -> None:
    db.execute(_STATEMENTS[record["op"]], {**_OPTIONAL, **record, "run": run_id})
