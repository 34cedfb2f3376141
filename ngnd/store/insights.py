"""The dashboard's reads. Each is bounded in rows and in text, however large the history is."""

from __future__ import annotations

import itertools
import json
import math
import sqlite3
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ngnd.store import queries
from ngnd.store.queries import Row, select, stream

# A run for a list: its long texts are cut.
BRIEF = """id, task, status, reason, substr(detail, 1, 300) AS detail, skip_reason, fires,
    scheduled_for, started_at, ended_at, attempt, trigger, exit_code, signal, cpu_ms, memory_peak"""
LAST_ID = (1 << 63) - 1

TASK_FILTERS = {
    "all": "defined",
    "failing": queries.FAILING,
    "running": "key IN (SELECT task FROM task_runs WHERE status = 'running')",
    "paused": """defined AND EXISTS (SELECT 1 FROM pauses
        WHERE task IN (key, '*') AND (until IS NULL OR until > :now))""",
    "disabled": "defined AND NOT enabled",
    "removed": "NOT defined",
}


class Health(NamedTuple):
    """A task's latest finished runs, oldest first, and what they add up to."""

    runs: list[Row]
    successes: int
    median: float | None
    p95: float | None


def tasks(db: sqlite3.Connection, kind: str, after: str, now: int, text: str) -> Iterator[Row]:
    """The tasks of one kind that mention `text`, by key, read only as far as they are asked for."""
    sql = f"""SELECT * FROM tasks WHERE {TASK_FILTERS[kind]} AND key > :after
        AND {_mention(text, "key || char(10) || description")} ORDER BY key"""
    return stream(db, sql, {"after": after, "now": now, "text": _any_case(text)})


def _mention(text: str, column: str) -> str:
    return f"{column} GLOB :text" if text else "1"


def _any_case(text: str) -> str:
    """A GLOB for text that contains `text`. LIKE would ignore the case of ASCII letters only."""
    forms = ({c for c in (char, char.lower(), char.upper()) if len(c) == 1} for char in text[:200])
    parts = ("".join(sorted(form)) for form in forms)
    return "*" + "".join(p if len(p) == 1 and p not in "*?[" else f"[{p}]" for p in parts) + "*"


def failing(db: sqlite3.Connection, limit: int) -> list[Row]:
    """The tasks that failed most recently, each with its `failure`."""
    return [
        task | {"failure": last_failure(db, task["key"])} for task in queries.failing(db, limit)
    ]


def last_failure(db: sqlite3.Connection, task: str) -> Row | None:
    """The task's latest failed run, with its `last_words`: a complaint, if it ended on one."""
    last_words = """(SELECT substr(value, -300) FROM (
        SELECT value, status, stream, seq FROM logs WHERE task_run_id = task_runs.id
        ORDER BY seq DESC LIMIT 10
    ) WHERE stream != 'ngn' ORDER BY status = 'info' AND stream != 'stderr', seq DESC LIMIT 1)"""
    columns = f"{BRIEF}, {last_words} AS last_words"
    return next(iter(queries.runs(db, task=task, status="failure", limit=1, columns=columns)), None)


def running_keys(db: sqlite3.Connection) -> set[str]:
    return {key for (key,) in db.execute("SELECT task FROM task_runs WHERE status = 'running'")}


def lately_active(db: sqlite3.Connection, limit: int) -> list[str]:
    sql = "SELECT key FROM tasks WHERE defined ORDER BY last_ended_at DESC LIMIT ?"
    return [key for (key,) in db.execute(sql, [limit])]


def id_edges(db: sqlite3.Connection, times: Sequence[int]) -> list[int]:
    """For each of some rising times, the id from which runs are at least that recent."""
    sql = """SELECT (
        SELECT id FROM task_runs WHERE scheduled_for >= value AND scheduled_for < ?
        ORDER BY scheduled_for LIMIT 1
    ) FROM json_each(?)"""
    firsts = [first or LAST_ID for (first,) in db.execute(sql, [times[-1], json.dumps(times)])]
    # A fire that was caught up late has a higher id than its time suggests.
    return list(itertools.accumulate(reversed(firsts), min))[::-1]


def outcomes(db: sqlite3.Connection, task: str, edges: Sequence[int]) -> str:
    """A letter for each stretch of ids: success, failure, both, k for only skips, or `-`.

    It asks the index about each stretch, so that a busy task costs no more than a quiet one.
    """
    has = """EXISTS (SELECT 1 FROM task_runs INDEXED BY runs_by_outcome
        WHERE task = :task AND status = '{}' AND status NOT IN ('pending', 'running')
        AND id >= low AND id < high)""".format
    stretches = ",".join(f"({low:d},{high:d})" for low, high in itertools.pairwise(edges))
    sql = f"""WITH stretch (low, high) AS (VALUES {stretches}) SELECT CASE
        WHEN {has("failure")} THEN CASE WHEN {has("success")} THEN 'b' ELSE 'f' END
        WHEN {has("success")} THEN 's' WHEN {has("skipped")} THEN 'k' ELSE '-' END FROM stretch"""
    return "".join(letter for (letter,) in db.execute(sql, {"task": task}))


def health(db: sqlite3.Connection, task: str, count: int) -> Health:
    columns = "id, status, scheduled_for, cpu_ms, memory_peak, ended_at - started_at AS duration"
    runs = [
        run
        for status in ("success", "failure")
        for run in queries.runs(db, task=task, status=status, limit=count, columns=columns)
    ]
    runs = sorted(runs, key=lambda run: run["id"])[-count:]
    successes = sum(run["status"] == "success" for run in runs)
    durations = [run["duration"] for run in runs if run["duration"] is not None]
    return Health(runs, successes, *_middle_and_p95(durations))


def _middle_and_p95(values: list[float]) -> tuple[float, float] | tuple[None, None]:
    """The 95th percentile is by nearest rank, so it is a value that was really seen."""
    if not values:
        return None, None
    return statistics.median(values), sorted(values)[math.ceil(len(values) * 95 / 100) - 1]


def timing_summary(db: sqlite3.Connection, run_ids: Sequence[int], limit: int) -> list[Row]:
    """The newest `limit` timings of these runs, by label, the slowest first."""
    sql = """SELECT label, duration_ms FROM timings
        WHERE task_run_id IN (SELECT value FROM json_each(?))
        ORDER BY task_run_id DESC, seq DESC LIMIT ?"""
    by_label: dict[str, list[float]] = {}
    for label, duration in db.execute(sql, [json.dumps(run_ids), limit]):
        by_label.setdefault(label, []).append(duration)
    summary: list[Row] = []
    for label, durations in by_label.items():
        median, p95 = _middle_and_p95(durations)
        summary.append({"label": label, "count": len(durations), "median": median, "p95": p95})
    return sorted(summary, key=lambda row: -row["median"])


def stored_keys(
    db: sqlite3.Connection, task: str, after: str | None, text: str, width: int
) -> Iterator[Row]:
    """A task's stored keys that mention `text`, in order, with their values cut to `width`."""
    past = "" if after is None else "AND key > :after"
    sql = f"""SELECT key, substr(value, 1, :width) AS value, updated_at FROM kvs
        WHERE task = :task {past} AND {_mention(text, "key")} ORDER BY key"""
    return stream(db, sql, {"task": task, "after": after, "text": _any_case(text), "width": width})


def stored(db: sqlite3.Connection, task: str, key: str) -> Row | None:
    return queries.select_one(db, "SELECT * FROM kvs WHERE task = ? AND key = ?", [task, key])


def versions(db: sqlite3.Connection, task: str, before: int, limit: int) -> list[Row]:
    sql = """SELECT id, digest, created_at FROM task_versions WHERE id IN (
        SELECT id FROM task_versions WHERE task = ? AND id < ? ORDER BY id DESC LIMIT ?
    ) ORDER BY id DESC"""
    return select(db, sql, [task, before, limit])


def log_rows(db: sqlite3.Connection, run_id: int, seq: int, *, back: bool) -> Iterator[Row]:
    """A run's log, away from `seq` in either direction."""
    way = "seq < :seq ORDER BY seq DESC" if back else "seq > :seq ORDER BY seq"
    sql = f"SELECT * FROM logs WHERE task_run_id = :run AND {way}"
    return stream(db, sql, {"run": run_id, "seq": seq})


def tables(db: sqlite3.Connection) -> dict[str, list[str]]:
    sql = """SELECT t.name, c.name FROM sqlite_master AS t, pragma_table_info(t.name) AS c
        WHERE t.type = 'table' AND t.name NOT LIKE 'sqlite%' ORDER BY t.rowid, c.cid"""
    columns: dict[str, list[str]] = {}
    for table, column in db.execute(sql):
        columns.setdefault(table, []).append(column)
    return columns
