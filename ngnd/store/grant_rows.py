"""Writing `_grants`, by which a delegate's reads are filtered: see api/granted_history.py."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Sequence

from ngnd.core.task import Task

# A less trusted source that takes over a key must not be shown what its last owner did.
_HIDE_PAST_OF_OTHER_SOURCE = """
    REPLACE INTO _grants (task, last_hidden_run, last_hidden_version)
    SELECT key, (SELECT coalesce(max(id), 0) FROM task_runs), coalesce(version_id, 0) FROM tasks
    WHERE key = ? AND source != ?
"""
_GRANT = """
    INSERT INTO _grants (task, viewers) VALUES (?1, ?2) ON CONFLICT DO UPDATE SET viewers = ?2
    WHERE viewers != ?2
"""
_REVOKE = "UPDATE _grants SET viewers = '' WHERE task IN (SELECT value FROM json_each(?))"


def save_grants(db: sqlite3.Connection, tasks: Sequence[Task]) -> None:
    """Call it before the tasks' own rows are written. A later task with the same key wins."""
    confined = ((task.key, task.origin.source) for task in tasks if not task.origin.trusted)
    db.executemany(_HIDE_PAST_OF_OTHER_SOURCE, confined)
    latest = {task.key: task.access for task in tasks}
    granted = (
        (key, f" {' '.join(sorted(access.viewers))} ") for key, access in latest.items() if access
    )
    db.executemany(_GRANT, granted)
    db.execute(_REVOKE, [json.dumps([key for key, access in latest.items() if not access])])
