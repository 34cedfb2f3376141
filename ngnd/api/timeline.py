"""What became of each task's fires in each cell of a timeline, by the time of the fire."""

from __future__ import annotations

import bisect
import functools
import itertools
import json
from collections.abc import Sequence

from ngnd.api.history import History, Row
from ngnd.core.triggers.registry import calendar_from_label

# Up to this many runs of a task with one status are read. Past it, each cell is looked up instead.
_MAX_READ_RUNS = 50
_CELL_SAMPLE_ROWS = 5
_MAX_SHARED_ROWS = 100  # rows that stand for several fires
_EARLIER_SHARED_ROWS = 5  # of those before the first cell, only the last can reach into it

_OF_TASK = """task_runs INDEXED BY runs_by_outcome
    WHERE task = :task AND status = :status AND status NOT IN ('pending', 'running')"""


class TimelineCells:
    """The cells between some ascending times. A busy task costs no more than a quiet one."""

    def __init__(self, history: History, times: Sequence[int]) -> None:
        self._history = history
        self._times = times
        self._first_id = history.run_span(times[0], None).first_id

    def letters(self, task: str) -> str:
        """A letter for each cell: s (success), f (failure), b (both), k (only skips) or `-`."""
        letters = ["-"] * (len(self._times) - 1)
        for cell in self._cells_with(task, "skipped") | self._cells_of_shared_rows(task):
            letters[cell] = "k"
        for cell in self._cells_with(task, "success"):
            letters[cell] = "s"
        for cell in self._cells_with(task, "failure"):
            letters[cell] = "b" if letters[cell] == "s" else "f"
        return "".join(letters)

    def _cells_with(self, task: str, status: str) -> set[int]:
        db, times = self._history.db, self._times
        values = {"task": task, "status": status, "first": self._first_id, "limit": _MAX_READ_RUNS}
        sql = f"SELECT scheduled_for FROM {_OF_TASK} AND id >= :first LIMIT :limit"
        fires = [at for (at,) in db.execute(sql, values)]
        cells = {bisect.bisect(times, at) - 1 for at in fires if times[0] <= at < times[-1]}
        if len(fires) == _MAX_READ_RUNS:
            sql = f"""WITH cell (number, since, until, low, high) AS (VALUES {self._cell_values})
                SELECT number FROM cell WHERE EXISTS (SELECT 1 FROM {_OF_TASK}
                    AND id BETWEEN low AND high
                    AND scheduled_for >= since AND scheduled_for < until)"""
            cells.update(number for (number,) in db.execute(sql, values))
        return cells

    @functools.cached_property
    def _cell_values(self) -> str:
        """Each cell's number and times, and the ids between which its runs lie, as SQL."""
        in_cell = """SELECT id FROM task_runs WHERE scheduled_for >= json_extract(value, '$[0]')
            AND scheduled_for < json_extract(value, '$[1]') ORDER BY scheduled_for"""
        sql = f"""SELECT (SELECT min(id) FROM ({in_cell} LIMIT :sample)),
            (SELECT max(id) FROM ({in_cell} DESC LIMIT :sample)) FROM json_each(:cells)"""
        cells = list(itertools.pairwise(self._times))
        values = {"cells": json.dumps(cells), "sample": _CELL_SAMPLE_ROWS}
        ids = self._history.db.execute(sql, values).fetchall()
        rows = []
        for number, (low, high) in enumerate(ids):
            # A retry, or a fire that waited, can have a higher id than the next cell's first.
            next_high = ids[number + 1][1] if number + 1 < len(ids) else None
            high = max(high or 0, next_high or 0) if low else 0
            rows.append(str((number, *cells[number], min(low or 0, high), high)))
        return ",".join(rows)

    def _cells_of_shared_rows(self, task: str) -> set[int]:
        """One row stands for all the fires of an outage or a pause, from its time to its end."""
        skips = f"SELECT scheduled_for, ended_at, fires FROM {_OF_TASK}"
        sql = f"""SELECT * FROM ({skips} AND id >= :first ORDER BY id DESC LIMIT {_MAX_SHARED_ROWS})
            UNION ALL
            SELECT * FROM ({skips} AND id < :first ORDER BY id DESC LIMIT {_EARLIER_SHARED_ROWS})"""
        values = {"task": task, "status": "skipped", "first": self._first_id}
        latest = self._history.select(sql, values)
        rows = [row for row in latest if row["fires"] > 1 and _last_time(row) >= self._times[0]]
        if not rows or (stored := self._history.task(task)) is None:
            return set()
        calendar = calendar_from_label(stored["schedule"], stored["timezone"], stored["blackout"])
        cells = set()
        for row in rows:
            fires_left = row["fires"]
            for number, (since, until) in enumerate(itertools.pairwise(self._times)):
                since, until = max(since, row["scheduled_for"]), min(until, _last_time(row) + 1)
                if since >= until or fires_left <= 0:
                    continue
                fires = calendar.count(since - 1, until - 1) if calendar else None
                if fires != 0:
                    cells.add(number)
                    fires_left -= fires or 0
        return cells


def run_in(history: History, task: str, status: str, since: int, until: int) -> int | None:
    """The id of the latest such run in a range of time, or of the skipped row that covers it."""
    rows = history.runs(task=task, status=status, since=since, until=until, limit=1, columns="id")
    if not rows and status == "skipped":
        rows = history.runs(task=task, status=status, until=until, limit=1, columns="id")
    return rows[0]["id"] if rows else None


def _last_time(row: Row) -> int:
    return int(row["ended_at"] or row["scheduled_for"])
