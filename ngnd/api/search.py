"""Paging and searching through tasks, stored keys and logs, within a budget of rows and time."""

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


def run_log(
    history: History, run_id: int, seq: int, *, backwards: bool, step: str | None = None
) -> Iterator[Row]:
    """One run's log rows after `seq`, or before it if `backwards`, nearest first."""
    direction = "seq < :seq ORDER BY seq DESC" if backwards else "seq > :seq ORDER BY seq"
    sql = f"""SELECT * FROM logs
        WHERE task_run_id = :run AND (:step IS NULL OR step = :step) AND {direction}"""
    return map(in_current_form, history.stream(sql, {"run": run_id, "seq": seq, "step": step}))
