"""The queues that tasks have opened, from the history. For their jobs, send a `QueueRequest`."""

from __future__ import annotations

import json

from ngnd.api.history import History, Row

# `instr` repeats the condition of the partial index tasks_with_queues, so that SQLite uses it.
_QUEUES = """
    SELECT key, json_extract(_state, '$.queues') AS queues FROM tasks
    WHERE instr(_state, '"queues"') AND defined AND queues IS NOT NULL {} ORDER BY key
"""


def known_queues(history: History, task: str | None = None) -> list[Row]:
    """A row for each queue of each task, or of one: `task`, `name`, `path` and `dead`.

    `dead` is the queue's latest count in the row of the task whose fault that is, and 0 in others.
    """
    sql, values = (_QUEUES.format("AND key = ?"), [task]) if task else (_QUEUES.format(""), [])
    return [
        {"task": key, "name": queue["name"], "path": queue["path"], "dead": queue["dead"]}
        for key, queues in history.db.execute(sql, values)
        for queue in json.loads(queues)
    ]
