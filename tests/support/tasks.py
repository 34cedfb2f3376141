"""Helpers for tests of what runs inside a job."""

import json
import textwrap

from ngnd.runtime.context import TaskContext


class LogRecorder:
    """Takes the supervisor's place for a `ctx` that only logs."""

    def __init__(self):
        self.lines = []

    def log(self, status, text):
        self.lines.append((status, text))


def local_context(folder, **changes):
    """A `ctx` in this process, for its databases and queues, which need no scheduler."""
    context = {
        "target": {"path": f"{folder}/job.py"},
        "task": "job",
        "description": "",
        "run_id": 1,
        "attempt": 1,
        "trigger": "manual",
        "scheduled_for": 0,
        "next_at": None,
        "slot_end": None,
        "budget": None,
        "data_folder": str(folder),
        "database": "job.db",
        **changes,
    }
    return TaskContext(context, LogRecorder())


def write_task(project, code, key="job", timing="@manual"):
    return project.write(f"tasks/{key}.py", f"timing = {timing!r}\n{textwrap.dedent(code)}")


def run_task(project, code, key="job"):
    """Save a task file and run it. The row has its `result` decoded, and its `log` as text."""
    write_task(project, code, key)
    return trigger(project, key)


def trigger(project, key):
    row = project.trigger(key)
    row["result"] = json.loads(row["result"] or "null")
    row["log"] = "\n".join(project.logs(row["id"]))
    return row


def result_of(project, code, key="job"):
    row = run_task(project, code, key)
    assert row["status"] == "success", row
    return row["result"]
