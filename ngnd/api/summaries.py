"""Statistics and timelines. Each is bounded in rows and in text, however large the history is."""

from __future__ import annotations

import itertools
import json
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from ngnd.api.history import MAX_ID, History, Row
from ngnd.api.search import RUN_SUMMARY_COLUMNS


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
    """The task's latest failed run, with the end of its output as `last_output`.

    Of the last ten log rows, one that reports an error is preferred.
    """
    last_output = """(SELECT substr(value, -300) FROM (
        SELECT value, status, stream, seq FROM logs WHERE task_run_id = task_runs.id
        ORDER BY seq DESC LIMIT 10
    ) WHERE stream != 'ngn' ORDER BY status = 'info' AND stream != 'stderr', seq DESC LIMIT 1)"""
    columns = f"{RUN_SUMMARY_COLUMNS}, {last_output} AS last_output"
    rows = history.runs(task=task, status="failure", limit=1, columns=columns)
    return rows[0] if rows else None


def recently_active_keys(history: History, limit: int) -> list[str]:
    sql = "SELECT key FROM tasks WHERE defined ORDER BY last_ended_at DESC LIMIT ?"
    return [key for (key,) in history.db.execute(sql, [limit])]


def id_boundaries(history: History, times: Sequence[int]) -> list[int]:
    """For each of some ascending times, the id from which runs are at least that recent."""
    sql = """SELECT (
        SELECT id FROM task_runs WHERE scheduled_for >= value AND scheduled_for < ?
        ORDER BY scheduled_for LIMIT 1
    ) FROM json_each(?)"""
    rows = history.db.execute(sql, [times[-1], json.dumps(times)])
    boundaries = [first_id or MAX_ID for (first_id,) in rows]
    # A fire that was caught up late has a higher id than its time suggests.
    for index in reversed(range(len(boundaries) - 1)):
        boundaries[index] = min(boundaries[index], boundaries[index + 1])
    return boundaries


def outcome_letters(history: History, task: str, boundaries: Sequence[int]) -> str:
    """A letter for each range of ids: s (success), f (failure), b (both), k (only skips) or `-`.

    It asks the index about each range, so that a busy task costs no more than a quiet one.
    """

    def has(status: str) -> str:
        return f"""EXISTS (SELECT 1 FROM task_runs INDEXED BY runs_by_outcome
            WHERE task = :task AND status = '{status}' AND status NOT IN ('pending', 'running')
            AND id >= low AND id < high)"""

    ranges = ",".join(f"({low:d},{high:d})" for low, high in itertools.pairwise(boundaries))
    sql = f"""WITH id_range (low, high) AS (VALUES {ranges}) SELECT CASE
        WHEN {has("failure")} THEN CASE WHEN {has("success")} THEN 'b' ELSE 'f' END
        WHEN {has("success")} THEN 's' WHEN {has("skipped")} THEN 'k' ELSE '-' END FROM id_range"""
    return "".join(letter for (letter,) in history.db.execute(sql, {"task": task}))
