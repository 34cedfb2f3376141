"""When tasks are expected to run, going by their schedules and the length of their last runs."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ngnd.api.history import History, Row
from ngnd.core.run import ALL_TASKS
from ngnd.core.triggers.registry import calendar_from_label
from ngnd.core.units import MINUTE_MS

# A shorter run is not said to clash, or a quick check every minute would clash with everything.
MIN_CLASH_MS = MINUTE_MS


class ExpectedRun(NamedTuple):
    """A fire to come, and when its run should end."""

    task: str
    start: int
    end: int
    clashes_with: tuple[str, ...] = ()  # the other tasks that should be running then


def forecast(
    history: History, now: int, times: Sequence[int], max_tasks: int
) -> dict[str, list[ExpectedRun]]:
    """Each task's first fire between each two of some ascending times.

    Of the tasks that fire by the last of those times, it takes the ones whose runs are longest.
    """
    sql = """SELECT key, schedule, timezone, blackout, next_at, last_duration_ms FROM tasks
        WHERE defined AND enabled AND next_at < :until AND NOT EXISTS (
            SELECT 1 FROM pauses WHERE task IN (key, '*') AND (until IS NULL OR until >= :until))
        ORDER BY ifnull(last_duration_ms, :unknown) DESC, next_at, key LIMIT :limit"""
    tasks = history.select(sql, {"until": times[-1], "unknown": MIN_CLASH_MS, "limit": max_tasks})
    pause_ends = {pause["task"]: pause["until"] or 0 for pause in history.pauses(now)}
    runs = {}
    for task in tasks:
        key, last_ms = task["key"], task["last_duration_ms"]
        since = max(now, pause_ends.get(key, 0), pause_ends.get(ALL_TASKS, 0))
        length_ms = MIN_CLASH_MS if last_ms is None else last_ms
        runs[key] = [ExpectedRun(key, at, at + length_ms) for at in _fires(task, since, times)]
    return _with_clashes(runs)


def _fires(task: Row, since: int, times: Sequence[int]) -> Iterator[int]:
    calendar = calendar_from_label(task["schedule"], task["timezone"], task["blackout"])
    if calendar is None:  # its later fires depend on its runs
        if task["next_at"] >= since:
            yield task["next_at"]
        return
    while (at := calendar.first_after(since - 1)) is not None and at < times[-1]:
        yield at
        since = times[bisect.bisect(times, at)]


def _with_clashes(runs: Mapping[str, list[ExpectedRun]]) -> dict[str, list[ExpectedRun]]:
    long_runs = [
        run for run in itertools.chain(*runs.values()) if run.end - run.start >= MIN_CLASH_MS
    ]
    others: dict[ExpectedRun, set[str]] = {run: set() for run in long_runs}
    running: dict[str, ExpectedRun] = {}
    for run in sorted(long_runs, key=lambda run: run.start):
        running = {key: other for key, other in running.items() if other.end > run.start}
        for other in running.values():
            if other.task != run.task:
                others[run].add(other.task)
                others[other].add(run.task)
        running[run.task] = run
    return {
        key: [run._replace(clashes_with=tuple(sorted(others.get(run, ())))) for run in expected]
        for key, expected in runs.items()
    }
