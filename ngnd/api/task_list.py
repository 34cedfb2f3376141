"""The objects of `ngn list --json`."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator

from ngnd.api.history import History, Row
from ngnd.api.task_states import TaskStates


def task_object(
    task: Row, states: TaskStates, paused: Collection[str], running: Collection[str]
) -> Row:
    """A row of `tasks`, with what the task is doing."""
    task = states.annotate(task)
    task.pop("definition", None)
    task["enabled"] = bool(task["enabled"])
    task["paused"] = task["key"] in paused or "*" in paused
    task["running"] = task["key"] in running
    return task


def task_objects_as_json(
    history: History, states: TaskStates, paused: Collection[str], running: Collection[str]
) -> Iterator[str]:
    """Each defined task's `task_object`, as text.

    SQLite writes those of the usual tasks, which is several times faster. They differ only in
    their columns, so the other values are taken from one example.
    """
    names = [name for name, *_ in history.db.execute("SELECT * FROM tasks LIMIT 0").description]
    example = task_object(dict.fromkeys(names) | {"key": "", "enabled": 1}, states, paused, ())
    values = {
        name: f"json('{json.dumps(value)}')" if value is not None and name != "key" else name
        for name, value in example.items()
    }
    pairs = ", ".join(f"'{name}', {value}" for name, value in values.items())
    sql = f"SELECT key, enabled, json_object({pairs}) FROM tasks WHERE defined ORDER BY key"
    for key, enabled, text in history.db.execute(sql):
        if enabled and states.is_usual(key) and text.isascii():
            yield text
        elif task := history.task(key):
            yield json.dumps(task_object(task, states, paused, running))
