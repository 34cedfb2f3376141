"""The history as Prometheus text. It reads the tallies in `tasks`, which outlast retention."""

from __future__ import annotations

import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator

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

Samples = Iterable[tuple[str, object]]  # labels, in braces if any, and a value


def render(db: sqlite3.Connection | None, now: int, *, up: bool, troubles: int) -> str:
    """With no history, only what is known without one."""
    parts = [
        _family("up", "1 if the scheduler is running.", [("", int(up))]),
        _family("troubles", "Faults that ngn status lists under Trouble.", [("", troubles)]),
    ]
    if db is not None:
        db.execute("BEGIN")  # one moment's truth
        try:
            parts += [*_scheduler(db), *_tasks(db, now)]
        finally:
            db.execute("ROLLBACK")
    return "".join(parts)


def _scheduler(db: sqlite3.Connection) -> Iterator[str]:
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
    for name, text, value in (
        ("definitions_rejected", "Definitions that cannot be loaded.", len(places) - sources),
        ("sources_failing", "Sources that cannot be read.", sources),
        ("start_delay_median_seconds", "Due time to start, recent runs.", delays[len(delays) // 2]),
        ("start_delay_max_seconds", "The longest of those delays.", delays[-1]),
    ):
        yield _family(name, text, [("", value)])


def _tasks(db: sqlite3.Connection, now: int) -> Iterator[str]:
    columns = [*(sql for sql, _ in _GAUGES.values()), *_COUNTERS.values()]
    chosen = ", ".join(f"coalesce({column}, 0)" for column in columns)
    rows = db.execute(f"SELECT key, {chosen} FROM tasks WHERE defined ORDER BY key").fetchall()
    yield _family("tasks", "Tasks that are defined.", [("", len(rows))])
    if not rows:
        return
    keys, *values = zip(*rows, strict=True)
    labels = [f'{{task="{_escape(key)}"}}' for key in keys]
    for (name, (_, text)), column in zip(_GAUGES.items(), values, strict=False):
        yield _family(f"task_{name}", text, zip(labels, column, strict=True))

    running = Counter(
        task for (task,) in db.execute("SELECT task FROM task_runs WHERE status = 'running'")
    )
    paused = {row["task"] for row in queries.pauses(db, now)}
    states = {
        "running": ("Runs under way.", [running[key] for key in keys]),
        "paused": ("1 while paused.", [int(key in paused or ALL_TASKS in paused) for key in keys]),
    }
    for name, (text, state) in states.items():
        yield _family(f"task_{name}", text, zip(labels, state, strict=True))
    counts = (
        (f'{label[:-1]},status="{status}"}}', count)
        for status, column in zip(_COUNTERS, values[len(_GAUGES) :], strict=True)
        for label, count in zip(labels, column, strict=True)
    )
    yield _family("task_runs_total", "Attempts that have ended, and skipped fires.", counts)


def _family(name: str, text: str, samples: Samples) -> str:
    kind = "counter" if name.endswith("_total") else "gauge"
    lines = "".join([f"ngn_{name}{labels} {value}\n" for labels, value in samples])
    return f"# HELP ngn_{name} {text}\n# TYPE ngn_{name} {kind}\n{lines}"


def _escape(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
