"""Tasks as rows of the history's `tasks` table, read from their definitions.

This is how commands list tasks while no scheduler is keeping that table up to date.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

from ngnd.api.history import History, Row
from ngnd.core.faults import rejection_detail
from ngnd.core.locations import SERVICE_DEFINITIONS_DB
from ngnd.core.problem import SOURCE_KEY, Problem, ProblemIndex

if TYPE_CHECKING:
    from ngnd.core.task import Task

# The columns that only runs fill in.
_NEVER_RUN: Row = {
    "version_id": None,
    "created_at": None,
    "last_success_at": None,
    "last_run_id": None,
    "last_status": None,
    "last_ended_at": None,
    "last_duration_ms": None,
    "failures_in_row": 0,
    "successes": 0,
    "failures": 0,
    "skips": 0,
    "faults": None,
    "fault_at": None,
}


def task_row(task: Task, now: int) -> Row:
    """The columns of `tasks` that come from the definition."""
    from ngnd.core.policy import missed_after  # only needed once the definitions have been read

    calendar = task.calendar if task.enabled else None
    return {
        "key": task.key,
        "defined": 1,
        "enabled": int(task.enabled),
        "description": task.description,
        "schedule": task.timing.label,
        "timezone": task.timezone,
        "schedule_words": task.schedule_words,
        "blackout": task.blackout.to_json() if task.blackout else None,
        "source": task.origin.source,
        "file": task.origin.file,
        "line": task.origin.line,
        "next_at": calendar.first_after(now) if calendar else None,
        "grace_ms": missed_after(task),
    }


def offline_task_rows(
    history: History | None, tasks: Sequence[Task], problems: Sequence[Problem], now: int
) -> dict[str, Row]:
    """What a scheduler that started now would hold: the valid tasks, and last good versions.

    A row that was read from its definition also has that definition, as `definition`.
    """
    recorded = {row["key"]: row for row in history.tasks()} if history else {}
    rejected_keys = {problem.key for problem in problems}
    unparsed_files = {problem.file for problem in problems if problem.key is None}
    can_read_service_db = os.access(SERVICE_DEFINITIONS_DB, os.R_OK)
    rows = {}
    for key, row in recorded.items():
        keeps_last_good = (
            SOURCE_KEY in rejected_keys
            or key in rejected_keys
            or row["file"] in unparsed_files
            or (row["source"] == SERVICE_DEFINITIONS_DB and not can_read_service_db)
        )
        if keeps_last_good:
            next_at = fire_after(row, now) if row["enabled"] else None
            rows[key] = row | {"next_at": next_at}
    for task in tasks:
        row = recorded.get(task.key, _NEVER_RUN) | task_row(task, now)
        rows[task.key] = row | {"definition": task.redacted_fields}
    return rows


def fire_after(task: Row, instant: int) -> int | None:
    """The first fixed time after `instant` of a row of `tasks`."""
    return _first_fire(task["schedule"], task["timezone"], task["blackout"], instant)


@lru_cache(maxsize=4096)
def _first_fire(schedule: str, timezone: str, blackout: str | None, now: int) -> int | None:
    # Imported here, since a command should start without the triggers when it can.
    from ngnd.core.triggers.registry import calendar_from_label

    calendar = calendar_from_label(schedule, timezone, blackout)
    return calendar.first_after(now) if calendar else None


def offline_rejections(rows: Mapping[str, Row], problems: Sequence[Problem]) -> dict[str, str]:
    """Those of `offline_task_rows` that are at their last good version, each with the reason."""
    index = ProblemIndex(problems)
    return {
        key: rejection_detail(own)
        for key, row in rows.items()
        if "definition" not in row and (own := index.of_task(key, row["file"]))
    }
