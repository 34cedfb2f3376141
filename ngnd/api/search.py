"""Paging and searching through tasks, runs and logs, within a budget of rows and time.

Each run or log row has its time as `at`, and as `cursor` the `before` that continues after it.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ngnd.api.history import MAX_ID, History, Row
from ngnd.api.log_rows import in_current_form
from ngnd.api.task_states import TaskStates
from ngnd.core.faults import REJECTED
from ngnd.core.health import FAULT_STATES, assess_health

LOG_STATUSES = ("info", "warning", "error")
LOG_STREAMS = ("stdout", "stderr", "log", "ngn")

# The columns of a run in a list. Long texts are cut or left out.
RUN_SUMMARY_COLUMNS = """id, task, status, reason, substr(detail, 1, 300) AS detail, skip_reason,
    fires, scheduled_for, started_at, ended_at, attempt, trigger, exit_code, signal, cpu_ms,
    memory_peak"""

TASK_FILTERS = {
    "all": "defined",
    **dict.fromkeys((*FAULT_STATES, "retrying"), "key IN (SELECT value FROM json_each(:keys))"),
    "running": "key IN (SELECT task FROM task_runs WHERE status = 'running')",
    "paused": """defined AND EXISTS (SELECT 1 FROM pauses
        WHERE task IN (key, '*') AND (until IS NULL OR until > :now))""",
    "disabled": "defined AND NOT enabled",
    "removed": "NOT defined",
}

_SEARCHED_RUN_COLUMNS = ("task", "reason", "detail", "skip_reason", "trigger", "result")
_RUN_BATCH_ROWS = 64
_MAX_SEARCH_CHARS = 200


class SearchBudget(NamedTuple):
    """How much one page of a search may read."""

    rows: int
    seconds: float


QUICK_SEARCH = SearchBudget(1000, 0.1)  # so that a page comes at once
DEEP_SEARCH = SearchBudget(MAX_ID, 1.0)  # short enough not to hold up the scheduler's checkpoints


class ResultPage(NamedTuple):
    """One page of matching rows."""

    rows: list[Row]
    last: Row | None  # the last row read, from which to continue; None if there are no more
    full: bool  # false if it ran out of rows or of budget


def take_page(
    rows: Iterator[Row],
    size: int,
    matches: Callable[[Row], bool] | None = None,
    budget: SearchBudget | None = None,
) -> ResultPage:
    found: list[Row] = []
    last = None
    start = time.monotonic()
    for rows_read, row in enumerate(rows):
        if len(found) == size:
            return ResultPage(found, last, full=True)
        # At least one row is read, so that a search always advances.
        if budget and last and _is_spent(budget, rows_read, start):
            return ResultPage(found, last, full=False)
        last = row
        if matches is None or matches(row):
            found.append(row)
    return ResultPage(found, None, full=False)


def _is_spent(budget: SearchBudget, rows_read: int, start: float) -> bool:
    return rows_read >= budget.rows or time.monotonic() - start > budget.seconds


def tasks(history: History, states: TaskStates, kind: str, after: str, text: str) -> Iterator[Row]:
    """The tasks that pass one of TASK_FILTERS and contain `text`, by key."""
    contains = _contains("key || char(10) || description", text)
    sql = f"""SELECT * FROM tasks WHERE {TASK_FILTERS[kind]} AND key > :after AND {contains}
        ORDER BY key"""
    values = {"after": after, "now": states.now, "pattern": _any_case_glob(text)}
    return history.stream(sql, values | {"keys": json.dumps(_keys_in(states, kind))})


def _keys_in(states: TaskStates, kind: str) -> list[str]:
    """The tasks that the overview counts under this word."""
    if kind in (REJECTED, "retrying"):
        return [key for key, state in states.unusual.items() if state == kind]
    if kind not in FAULT_STATES:
        return []
    return list(assess_health(states.possibly_faulty, (), states.now).tasks_by_fault()[kind])


def stored_keys(
    history: History, task: str, after: str | None, text: str, max_chars: int
) -> Iterator[Row]:
    """A task's `ctx.kv` keys that contain `text`, in order, with their values cut."""
    after_key = "" if after is None else "AND key > :after"
    sql = f"""SELECT key, substr(value, 1, :max_chars) AS value, updated_at FROM kvs
        WHERE task = :task {after_key} AND {_contains("key", text)} ORDER BY key"""
    values = {"task": task, "after": after, "pattern": _any_case_glob(text), "max_chars": max_chars}
    return history.stream(sql, values)


def _contains(column: str, text: str) -> str:
    return f"{column} GLOB :pattern" if text else "true"


def _any_case_glob(text: str) -> str:
    """A GLOB for text that contains `text`. LIKE would ignore the case of ASCII letters only."""
    pattern = ""
    for char in text[:_MAX_SEARCH_CHARS]:
        cases = {case for case in (char, char.lower(), char.upper()) if len(case) == 1}
        if len(cases) == 1 and char not in "*?[":
            pattern += char
        else:
            pattern += f"[{''.join(sorted(cases))}]"
    return f"*{pattern}*"


def recent_runs(history: History, task: str, limit: int) -> list[Row]:
    """A task's latest runs, for a list."""
    return history.runs(task=task, limit=limit, columns=RUN_SUMMARY_COLUMNS)


def latest_run_id(
    history: History, task: str, status: str | None, before: int | None = None
) -> int | None:
    rows = history.runs(task=task, status=status, before=before, limit=1, columns="id")
    return rows[0]["id"] if rows else None


def runs(
    history: History, task: str | None, status: str | None, before: int, *, with_text: bool
) -> Iterator[Row]:
    """Runs, newest first. With `with_text`, each has all that a search looks in, as `text`."""
    text = "''"
    if with_text:
        text = " || char(10) || ".join(f"ifnull({name}, '')" for name in _SEARCHED_RUN_COLUMNS)
    columns = f"{RUN_SUMMARY_COLUMNS}, id AS cursor, scheduled_for AS at, {text} AS text"
    while batch := history.runs(
        task=task, status=status, before=before, limit=_RUN_BATCH_ROWS, columns=columns
    ):
        yield from batch
        before = batch[-1]["id"]


def logs(history: History, task: str | None, before: int, seq: int) -> Iterator[Row]:
    """Log rows, newest first. To continue after a row, give its `seq` as well as its `cursor`."""
    if task is None:
        sql = """SELECT logs.*, logs.id AS cursor, created_at AS at, task FROM logs
            LEFT JOIN task_runs ON task_runs.id = task_run_id
            WHERE logs.id < :before ORDER BY logs.id DESC"""
    else:
        # A run without output gives a row with no value, so that it counts against the budget.
        sql = """SELECT run.id AS cursor, task_run_id, task, ifnull(seq, -1) AS seq, logs.status,
                stream, value, ifnull(created_at, scheduled_for) AS at
            FROM task_runs AS run INDEXED BY runs_by_task
            LEFT JOIN logs ON task_run_id = run.id
                AND seq < CASE run.id WHEN :before THEN :seq ELSE :last END
            WHERE task = :task AND run.id <= :before ORDER BY run.id DESC, logs.seq DESC"""
    return history.stream(sql, {"task": task, "before": before, "seq": seq, "last": MAX_ID})


def run_log(history: History, run_id: int, seq: int, *, backwards: bool) -> Iterator[Row]:
    """One run's log rows after `seq`, or before it if `backwards`, nearest first."""
    direction = "seq < :seq ORDER BY seq DESC" if backwards else "seq > :seq ORDER BY seq"
    sql = f"SELECT * FROM logs WHERE task_run_id = :run AND {direction}"
    return map(in_current_form, history.stream(sql, {"run": run_id, "seq": seq}))
