"""The history as Prometheus text. It reads the totals in `tasks`, which outlast retention."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from ngnd.api.history import History
from ngnd.api.task_states import TaskStates
from ngnd.core.health import Health, assess_health

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_DELAY_SAMPLE_RUNS = 200
# Name: (SQL, help). Each is 0 until it has a value, so a rule can be written before the first run.
_TASK_GAUGES = {
    "enabled": ("enabled", "1 unless the task is disabled."),
    "created_timestamp_seconds": ("created_at / 1e3", "When the task was first seen."),
    "last_success_timestamp_seconds": ("last_success_at / 1e3", "When it last succeeded, or 0."),
    "next_fire_timestamp_seconds": ("next_at / 1e3", "When it fires next, or 0."),
    "last_duration_seconds": ("last_duration_ms / 1e3", "How long its latest run took."),
    "consecutive_failures": ("failures_in_row", "Fires that have failed in a row."),
}
_TOTAL_COLUMNS = {"success": "successes", "failure": "failures", "skipped": "skips"}

# A name, its help, and its value: a number, or numbers by each of its labels in turn.
MetricFamily = tuple[str, str, Any]

# The label after `task`, for the metrics that have two.
_SECOND_LABELS = {
    "ngn_task_runs_total": "status",
    "ngn_task_state": "state",
    "ngn_task_fault": "fault",
}


def collect(
    history: History | None, now: int, *, up: bool, health_errors: int
) -> list[MetricFamily]:
    """Every metric. With no history, only those that are known without one."""
    families: list[MetricFamily] = [
        ("up", "1 if the scheduler is running.", int(up)),
        ("troubles", "Health errors of the scheduler itself.", health_errors),
    ]
    is_ok = up and not health_errors
    if history is not None:
        with history.snapshot():
            states = TaskStates(history, now)
            health = assess_health(states.possibly_faulty, history.problems(), now)
            is_ok = is_ok and health.ok
            families += _scheduler_metrics(history, health)
            families += _task_metrics(history, states, health)
    families.append(("ok", "1 if ngn status finds no fault.", int(is_ok)))
    return [(f"ngn_{name}", help_text, value) for name, help_text, value in families]


def render(history: History | None, now: int, *, up: bool, health_errors: int) -> str:
    lines = []
    label = functools.cache(_task_label)
    for name, help_text, value in collect(history, now, up=up, health_errors=health_errors):
        kind = "counter" if name.endswith("_total") else "gauge"
        lines.append(f"# HELP {name} {help_text}\n# TYPE {name} {kind}\n")
        if not isinstance(value, dict):
            lines.append(f"{name} {value}\n")
        elif name not in _SECOND_LABELS:
            lines += [f"{name}{{{label(key)}}} {number}\n" for key, number in value.items()]
        else:
            lines += [
                f'{name}{{{label(key)},{_SECOND_LABELS[name]}="{word}"}} {number}\n'
                for key, numbers in value.items()
                for word, number in numbers.items()
            ]
    return "".join(lines)


def _scheduler_metrics(history: History, health: Health) -> Iterator[MetricFamily]:
    yield "definitions_rejected", "Definitions that cannot be loaded.", health.rejected_definitions
    yield "sources_failing", "Sources that cannot be read.", health.failing_sources

    sql = """SELECT started_at - due_at FROM (SELECT * FROM task_runs ORDER BY id DESC LIMIT ?)
        WHERE trigger = 'schedule' AND started_at - due_at IS NOT NULL"""
    rows = history.db.execute(sql, [_DELAY_SAMPLE_RUNS])
    delays = sorted(max(0, delay_ms) / 1000 for (delay_ms,) in rows) or [0]
    yield "start_delay_median_seconds", "Due time to start, recent runs.", delays[len(delays) // 2]
    yield "start_delay_max_seconds", "The longest of those delays.", delays[-1]


def _task_metrics(history: History, states: TaskStates, health: Health) -> Iterator[MetricFamily]:
    expressions = [sql for sql, _ in _TASK_GAUGES.values()] + list(_TOTAL_COLUMNS.values())
    rows = history.task_values(["key", *(f"coalesce({sql}, 0)" for sql in expressions)])
    yield "tasks", "Tasks that are defined.", len(rows)
    if not rows:
        return
    for index, (name, (_, help_text)) in enumerate(_TASK_GAUGES.items(), start=1):
        yield f"task_{name}", help_text, {row[0]: row[index] for row in rows}

    keys = [row[0] for row in rows]
    running = history.running_counts()
    yield "task_running", "Runs under way.", {key: running.get(key, 0) for key in keys}

    paused = {pause["task"] for pause in history.pauses(states.now)}
    all_paused = "*" in paused
    yield "task_paused", "1 while paused.", {key: int(all_paused or key in paused) for key in keys}

    enabled = 1 + list(_TASK_GAUGES).index("enabled")
    state_by_key = {row[0]: {states.state(row[0], row[enabled]): 1} for row in rows}
    yield "task_state", "1 for the state that the task is in.", state_by_key
    faults = {key: {fault.kind: 1 for fault in found} for key, found in health.faults.items()}
    if faults:
        yield "task_fault", "1 for each fault that nobody has acknowledged.", faults

    first_total = 1 + len(_TASK_GAUGES)
    totals = {row[0]: dict(zip(_TOTAL_COLUMNS, row[first_total:], strict=True)) for row in rows}
    yield "task_runs_total", "Attempts that have ended, and skipped fires.", totals


def _task_label(key: str) -> str:
    escaped = key.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    return f'task="{escaped}"'
