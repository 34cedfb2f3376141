"""Checking the ledger at start-up, and rebuilding one that is lost, damaged or out of date.

The ledger is written before the history, and before any job starts. So if the history or a
supervisor knows of more than the ledger does, the ledger is not the one that was last in use.
"""

from __future__ import annotations

import contextlib
import json
import sqlite3
from collections.abc import Collection, Mapping
from typing import Any, Protocol

from ngnd.core.problem import RefusedError
from ngnd.core.run import Run
from ngnd.store import schema
from ngnd.store.history import HistoryWriter
from ngnd.store.history_file import describe_error
from ngnd.store.ledger import RecoveredState
from ngnd.store.records import OPEN_STATUSES, decode_pause, decode_task_state
from ngnd.system import clock
from ngnd.system.sqlite import MEMORY, open_writable

_STATUSES = "SELECT id, status FROM task_runs WHERE id IN (SELECT value FROM json_each(?))"
_IS_KEY_NEWER = "SELECT 1 FROM kvs WHERE task = ? AND key = ? AND updated_at > ?"


class SupervisorSurvey(Protocol):
    """What is known of runs from their supervisors and spools alone."""

    @property
    def addresses(self) -> Collection[str]:
        """Those at which a supervisor listens, or has left a spool."""

    @property
    def unlisted_runs(self) -> Collection[Run]:
        """The runs that have started at addresses which the ledger does not have."""


def check_recovered_state(
    state: RecoveredState, survey: SupervisorSurvey, history: HistoryWriter, history_path: str
) -> None:
    """Bring the state from the ledger up to date. For a sound ledger, that changes nothing."""
    try:
        with history.reading() as db:
            history.refuse_second_writer(db)
            _reconcile(state, survey, db)
    except sqlite3.Error as error:
        if not state.last_id:  # with no ledger either, nothing says which ids are free
            raise RefusedError(describe_error(error, history_path)) from None
        with contextlib.closing(open_writable(MEMORY, 0, 0)) as empty:
            schema.migrate(empty, MEMORY)
            _reconcile(state, survey, empty)


def _reconcile(
    state: RecoveredState, survey: SupervisorSurvey, history: sqlite3.Connection
) -> None:
    last_id = history.execute("SELECT max(id) FROM task_runs").fetchone()[0] or 0
    ids = [run.id for run in (*state.runs, *survey.unlisted_runs)]
    statuses = dict(history.execute(_STATUSES, (json.dumps(ids),)))
    finished = {run_id for run_id, status in statuses.items() if status not in OPEN_STATUSES}
    listed = {run.id for run in state.runs}
    found = [
        run
        for run in survey.unlisted_runs
        # Any other is the leftover spool of a run that was stored, and has since been pruned.
        if run.id not in finished
        and (run.id in statuses or run.id in listed or run.id > state.last_id)
    ]
    is_behind_history = last_id > state.last_id or any(
        run.id in finished and not run.over for run in state.runs
    )
    if not (is_behind_history or found or state.is_incomplete):
        return

    if not state.is_incomplete:
        state.fault = "was out of date"
    state.is_incomplete = True
    state.last_id = max(state.last_id, last_id, *(run.id for run in found))
    if state.last_id:  # otherwise this is the first start
        state.unknown_until = clock.now()
    state.boot = ""
    unfinished = [run for run in state.runs if run.id not in finished]
    runs = {run.id: run for run in unfinished if _can_be_trusted(run, statuses, survey)}
    state.runs = sorted((runs | {run.id: run for run in found}).values(), key=lambda run: run.id)
    _merge_history(state, history, prefer_history=is_behind_history)


def _can_be_trusted(run: Run, statuses: Mapping[int, str], survey: SupervisorSurvey) -> bool:
    """A run that was only waiting may have run since. The history will call it lost."""
    if run.over:
        return True
    return run.address is not None and (run.id in statuses or run.address in survey.addresses)


def _merge_history(
    state: RecoveredState, history: sqlite3.Connection, *, prefer_history: bool
) -> None:
    task_states = {
        row["key"]: decode_task_state(json.loads(row["_state"]))
        for row in _rows(history, "SELECT * FROM tasks WHERE defined")
        if row.get("_state")  # a history that has just been migrated, or could not be, has none
    }
    pauses = {row["task"]: decode_pause(row) for row in _rows(history, "SELECT * FROM pauses")}
    if prefer_history:
        state.task_states |= task_states
        state.pauses = pauses
        state.keys = {}
        return
    state.task_states = task_states | state.task_states
    state.pauses = pauses | state.pauses
    state.keys = {
        name: write
        for name, write in state.keys.items()
        if not history.execute(_IS_KEY_NEWER, (*name, write.written_at)).fetchone()
    }


def _rows(history: sqlite3.Connection, sql: str) -> list[Any]:
    cursor = history.execute(sql)
    names = [column[0] for column in cursor.description]
    return [dict(zip(names, row, strict=True)) for row in cursor]
