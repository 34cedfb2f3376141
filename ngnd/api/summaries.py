"""Statistics and summaries. Each is bounded in rows and in text, however large the history is."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from ngnd.api.history import History, Row
from ngnd.api.output import last_lines
from ngnd.api.search import RUN_SUMMARY_COLUMNS

_EXAMINED_FAILURES = 20  # in search of one that is not a side run, as only that is the task's own


class RunStatistics(NamedTuple):
    """A task's latest finished runs, oldest first, and figures about them."""

    runs: list[Row]
    successes: int
    median_ms: float | None
    p95_ms: float | None


def run_statistics(history: History, task: str, count: int) -> RunStatistics:
    columns = "id, status, scheduled_for, cpu_ms, memory_peak, ended_at - started_at AS duration"
    runs = []
    for status in ("success", "failure"):
        runs += history.runs(task=task, status=status, limit=count, columns=columns)
    runs = sorted(runs, key=lambda run: run["id"])[-count:]
    successes = sum(run["status"] == "success" for run in runs)
    durations = [run["duration"] for run in runs if run["duration"] is not None]
    if not durations:
        return RunStatistics(runs, successes, None, None)
    return RunStatistics(runs, successes, statistics.median(durations), _p95(durations))


def timing_statistics(history: History, run_ids: Sequence[int], limit: int) -> list[Row]:
    """The newest `limit` timings of these runs, by label, the slowest first."""
    sql = """SELECT label, duration_ms FROM timings
        WHERE task_run_id IN (SELECT value FROM json_each(?))
        ORDER BY task_run_id DESC, seq DESC LIMIT ?"""
    by_label: dict[str, list[float]] = {}
    for label, duration in history.db.execute(sql, [json.dumps(run_ids), limit]):
        by_label.setdefault(label, []).append(duration)
    rows: list[Row] = [
        {
            "label": label,
            "count": len(durations),
            "median": statistics.median(durations),
            "p95": _p95(durations),
        }
        for label, durations in by_label.items()
    ]
    return sorted(rows, key=lambda row: -row["median"])


def _p95(values: list[float]) -> float:
    """By nearest rank, so it is a value that was really seen."""
    rank = math.ceil(len(values) * 95 / 100)
    return sorted(values)[rank - 1]


def last_failure(history: History, task: str) -> Row | None:
    """The task's latest failed run, with the lines to quote from its output as `last_lines`."""
    columns = f"{RUN_SUMMARY_COLUMNS}, side_run"
    latest = history.runs(task=task, status="failure", limit=_EXAMINED_FAILURES, columns=columns)
    run = next((run for run in latest if not run["side_run"]), None)
    return run and run | {"last_lines": last_lines(history, run)}


def recently_active_keys(history: History, limit: int) -> list[str]:
    sql = "SELECT key FROM tasks WHERE defined ORDER BY last_ended_at DESC LIMIT ?"
    return [key for (key,) in history.db.execute(sql, [limit])]
