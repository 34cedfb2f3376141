"""The tasks as they stand: the scheduler's while one is up, and otherwise the definitions'."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

from ngnd.cli import scheduler
from ngnd.cli.history import Reader
from ngnd.cli.terminal import remark
from ngnd.core.locations import SERVICE_DEFINITIONS_DB, Locations
from ngnd.core.problem import SOURCE_KEY, Problem, RefusedError, refuse_if_rejected
from ngnd.store import queries
from ngnd.store.queries import Row

if TYPE_CHECKING:
    from ngnd.core.task import Task

_NEVER_RUN = dict.fromkeys(("version_id", "created_at", "last_success_at", "last_run_id"))
_NEVER_RUN |= dict.fromkeys(("last_status", "last_ended_at", "last_duration_ms"))
_NEVER_RUN |= dict.fromkeys(("failures_in_row", "successes", "failures", "skips"), 0)


class Defined:
    """Rows are those of `tasks`. One read from its definition also has that as `shown`."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.live = reader.scheduler_is_alive() and not scheduler.is_on_demand(reader)
        self.pauses = queries.pauses(reader.db, reader.now) if reader.has_history else []
        self._read: dict[str, Row] = {}
        if self.live:
            self.problems = reader.problems()
        else:
            self._read, self.problems = _read(reader)

    def all(self, columns: str = "*") -> list[Row]:
        """Every task, with at least these columns."""
        if self.live:
            return queries.tasks(self._reader.db, columns)
        return [self._read[key] for key in sorted(self._read)]

    def get(self, key: str) -> Row:
        task = queries.task(self._reader.db, key) if self.live else self._read.get(key)
        if task and task["defined"]:
            return task
        refuse_if_rejected(key, self.problems)
        if task:
            runs = self._reader.command("runs", key)
            raise RefusedError(f"{key} is no longer defined; for its history, see: {runs}")
        raise self._reader.unknown_task(key, [task["key"] for task in self.all("key")])

    def pause_of(self, key: str) -> Row | None:
        """The pause that holds this task back the longest."""
        pauses = [row for row in self.pauses if row["task"] in (key, "*")]
        return max(pauses, key=lambda row: row["until"] or float("inf"), default=None)

    def remark_if_down(self) -> None:
        if not self.live:
            start = self._reader.start_command
            remark(f"the scheduler is not running, so nothing will fire; start it with: {start}")


def concerns(problem: Problem, task: Row) -> bool:
    """Whether this is a rejected edit to the task. A file that cannot be parsed gives no key."""
    return problem.key == task["key"] or (problem.key is None and problem.file == task["file"])


def remark_if_last_good(task: Row, problems: Sequence[Problem]) -> None:
    if found := [f"  {problem}" for problem in problems if concerns(problem, task)]:
        remark(f"{task['key']} is at its last good version; the latest edit is rejected:")
        remark("\n".join(found))


def as_row(task: Task, now: int) -> Row:
    row = {
        "key": task.key,
        "defined": 1,
        "enabled": int(task.enabled),
        "description": task.description,
        "schedule": task.timing.label,
        "timezone": task.timezone,
        "source": task.origin.source,
        "file": task.origin.file,
        "line": task.origin.line,
    }
    calendar = task.timing.calendar if task.enabled else None
    return row | {"next_at": calendar and calendar.first_after(now)}


def _next_at(task: Row, now: int) -> int | None:
    return _first_fire(task["schedule"], task["timezone"], now) if task["enabled"] else None


@cache
def _first_fire(schedule: str, timezone: str, now: int) -> int | None:
    from ngnd.core.triggers.registry import calendar_from_label

    calendar = calendar_from_label(schedule, timezone)
    return calendar.first_after(now) if calendar else None


def read_definitions(
    locations: Locations, paths: Sequence[str] = ()
) -> tuple[list[Task], list[Problem]]:
    """Every source, or only the named files."""
    from ngnd.sources.check import check
    from ngnd.sources.settings_file import SettingsError, load_settings, parse_settings

    try:
        settings = load_settings(locations)
    except SettingsError as error:
        if not paths:
            return [], [problem._replace(key=SOURCE_KEY) for problem in error.problems]
        # The named file may be the very one that is to mend them.
        remark(f"checking without the settings, as they cannot be used: {error}")
        settings = parse_settings(b"", locations, locations.settings)
    return check(settings, paths)


def _read(reader: Reader) -> tuple[dict[str, Row], list[Problem]]:
    """What a scheduler that started now would hold: the good definitions, and last good ones."""
    known = {task["key"]: task for task in queries.tasks(reader.db)} if reader.has_history else {}
    tasks, problems = read_definitions(reader.locations)
    keys = {problem.key for problem in problems}
    files = {problem.file for problem in problems if problem.key is None}
    unseen = "" if os.access(SERVICE_DEFINITIONS_DB, os.R_OK) else SERVICE_DEFINITIONS_DB
    rows = {
        key: task | {"next_at": _next_at(task, reader.now)}
        for key, task in known.items()
        if SOURCE_KEY in keys or key in keys or task["file"] in files or task["source"] == unseen
    }
    for task in tasks:
        row = as_row(task, reader.now) | {"shown": task.shown}
        rows[task.key] = known.get(task.key, _NEVER_RUN) | row
    return rows, problems
