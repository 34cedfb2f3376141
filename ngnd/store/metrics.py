"""The history as Prometheus text. It reads the tallies in `tasks`, which outlast retention."""

from __future__ import annotations

import functools
import sqlite3
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ngnd.core.problem import SOURCE_KEY
from ngnd.core.run import ALL_TASKS
from ngnd.store import queries

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_DELAY_SAMPLE = 200  # rows
# Each is 0 until it has a value, so that a rule can be written before the first run.
_GAUGES = {
    "enabled": ("enabled", "1 unless the task is disabled."),
    "created_timestamp_seconds": ("created_at / 1e3", "When the task was first seen."),
    "last_success_timestamp_seconds": ("last_success_at / 1e3", "When it last succeeded, or 0."),
    "next_fire_timestamp_seconds": ("next_at / 1e3", "When it fires next, or 0."),
    "last_duration_seconds": ("last_duration_ms / 1e3", "How long its latest run took."),
    "consecutive_failures": ("failures_in_row", "Fires that have failed in a row."),
}
_COUNTERS = {"success": "successes", "failure": "failures", "skipped": "skips"}

Family = tuple[str, str, Any]  # a name, its help, and a number, or numbers by task and then status


def collect(
    db: sqlite3.Connection | None, now: int, *, up: bool, health_errors: int
) -> list[Family]:
    """With no history, only what is known without one."""
    families: list[Family] = [
        ("up", "1 if the scheduler is running.", int(up)),
        ("troubles", "Faults that ngn status lists under Trouble.", health_errors),
    ]
    if db is not None:
        db.execute("BEGIN")  # one moment's truth
        try:
            families += [*_scheduler(db), *_tasks(db, now)]
        finally:
            db.execute("ROLLBACK")
    return [(f"ngn_{name}", text, value) for name, text, value in families]


def render(db: sqlite3.Connection | None, now: int, *, up: bool, health_errors: int) -> str:
    lines, label = [], functools.cache(_label)
    for name, text, value in collect(db, now, up=up, health_errors=health_errors):
        kind = "counter" if name.endswith("_total") else "gauge"
        lines.append(f"# HELP {name} {text}\n# TYPE {name} {kind}\n")
        if not isinstance(value, dict):
            lines.append(f"{name} {value}\n")
        elif kind == "gauge":
            lines += [f"{name}{{{label(key)}}} {number}\n" for key, number in value.items()]
        else:
            lines += [
                f'{name}{{{label(key)},status="{status}"}} {count}\n'
                for key, counts in value.items()
                for status, count in counts.items()
            ]
    return "".join(lines)


def _scheduler(db: sqlite3.Connection) -> Iterator[Family]:
    places = db.execute("SELECT DISTINCT file, key FROM problems").fetchall()
    sources = sum(key == SOURCE_KEY for _, key in places)
    delays = sorted(
        max(0, delay) / 1000
        for (delay,) in db.execute(
            "SELECT started_at - due_at FROM (SELECT * FROM task_runs ORDER BY id DESC LIMIT ?)"
            " WHERE trigger = 'schedule' AND started_at - due_at IS NOT NULL",
            [_DELAY_SAMPLE],
        )
    ) or [0]
    yield from (
        ("definitions_rejected", "Definitions that cannot be loaded.", len(places) - sources),
        ("sources_failing", "Sources that cannot be read.", sources),
        ("start_delay_median_seconds", "Due time to start, recent runs.", delays[len(delays) // 2]),
        ("start_delay_max_seconds", "The longest of those delays.", delays[-1]),
    )


def _tasks(db: sqlite3.Connection, now: int) -> Iterator[Family]:
    columns = [*(sql for sql, _ in _GAUGES.values()), *_COUNTERS.values()]
    chosen = ", ".join(f"coalesce({column}, 0)" for column in columns)
    rows = db.execute(f"SELECT key, {chosen} FROM tasks WHERE defined ORDER BY key").fetchall()
    yield "tasks", "Tasks that are defined.", len(rows)
    if not rows:
        return
    keys, *values = zip(*rows, strict=True)
    for (name, (_, text)), column in zip(_GAUGES.items(), values, strict=False):
        yield f"task_{name}", text, dict(zip(keys, column, strict=True))

    running = Counter(
        task for (task,) in db.execute("SELECT task FROM task_runs WHERE status = 'running'")
    )
    paused = {row["task"] for row in queries.pauses(db, now)}
    yield "task_running", "Runs under way.", {key: running[key] for key in keys}
    everything = ALL_TASKS in paused
    yield "task_paused", "1 while paused.", {key: int(everything or key in paused) for key in keys}
    counts = {row[0]: dict(zip(_COUNTERS, row[-len(_COUNTERS) :], strict=True)) for row in rows}
    yield "task_runs_total", "Attempts that have ended, and skipped fires.", counts


def _label(key: str) -> str:
    return 'task="' + key.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
