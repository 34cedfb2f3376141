"""Single rows of a history, for tests that need exact times and texts."""

import json
import random
import time

from tests.support.histories import HOUR, insert

NOW = time.time_ns() // 1_000_000


def add_task(db, key="job", code=None, **fields):
    shown = json.dumps({name: [value, "here"] for name, value in fields.items()})
    digest = f"{random.getrandbits(64):x}"
    row = {"task": key, "digest": digest, "definition": shown, "code": code, "created_at": NOW}
    version = insert(db, "task_versions", **row)
    sql = "REPLACE INTO tasks (key, defined, schedule, version_id) VALUES (?, 1, '@manual', ?)"
    db.execute(sql, [key, version])
    return version


def add_run(db, task="job", status="success", at=NOW - HOUR, took=1000, **more):
    times = {"scheduled_for": at, "started_at": at, "ended_at": at + took}
    return insert(db, "task_runs", task=task, status=status, **times | more)


def add_logs(db, run, values, status="info", stream="stdout"):
    db.executemany(
        "INSERT INTO logs (task_run_id, seq, status, stream, value, created_at, continued)"
        " VALUES (?, ?, ?, ?, ?, ?, 0)",
        [(run, seq, status, stream, value, NOW) for seq, value in enumerate(values)],
    )
