"""Writing `events`.

A change to a definition is found by comparing it with what the history last recorded. So an edit
that is made while no scheduler runs has its event too, and a restart has none.
"""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Collection, Iterable, Sequence

from ngnd.core.audit import AuditEvent, short_detail
from ngnd.core.problem import SOURCE_KEY, Problem
from ngnd.core.text import storable
from ngnd.core.timing import Instant
from ngnd.store.versions import changed_fields

_INSERT = """
    INSERT INTO events (at, task, action, detail, account, login, via, task_run_id, version_id)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)
"""
_UNRECORDED = """
    SELECT tasks.key, file, line, tasks.version_id, recorded.version_id
    FROM json_each(?) CROSS JOIN tasks ON tasks.key = json_each.value
    LEFT JOIN _recorded_versions AS recorded ON recorded.task = tasks.key
    WHERE defined AND tasks.version_id IS NOT recorded.version_id
"""
_REMOVED = """
    SELECT key, file, line FROM _recorded_versions JOIN tasks ON key = task WHERE NOT defined
"""


def save_events(db: sqlite3.Connection, events: Iterable[AuditEvent]) -> None:
    db.executemany(_INSERT, events)


def note_definitions(
    db: sqlite3.Connection, keys: Collection[str], now: Instant
) -> list[AuditEvent]:
    """The events for those of these tasks that are new or changed. Their rows must be written."""
    events = []
    for key, file, line, version_id, old_id in db.execute(_UNRECORDED, [json.dumps(list(keys))]):
        place = _place(file, line)
        if old_id is None:
            events.append(AuditEvent(now, key, "added", place, version_id=version_id))
        else:
            names = ", ".join(changed_fields(db, old_id, version_id))
            detail = f"{names}, in {place}" if names else place
            events.append(AuditEvent(now, key, "changed", detail, version_id=version_id))
    recorded = ((event.task, event.version_id) for event in events)
    db.executemany("REPLACE INTO _recorded_versions VALUES (?, ?)", recorded)
    return events


def note_removals(
    db: sqlite3.Connection, keys: Collection[str] | None, now: Instant
) -> list[AuditEvent]:
    """The events for those of these tasks, or with None of all, that are no longer defined."""
    if keys is None:
        rows = db.execute(_REMOVED).fetchall()
    else:
        rows = [row for key in keys for row in db.execute(f"{_REMOVED} AND task = ?", [key])]
    db.executemany("DELETE FROM _recorded_versions WHERE task = ?", (row[:1] for row in rows))
    return [AuditEvent(now, key, "removed", _place(file, line)) for key, file, line in rows]


def note_rejections(
    db: sqlite3.Connection, problems: Sequence[Problem], now: Instant
) -> list[AuditEvent]:
    """An event for each definition with a new mistake. `problems` are all that there are."""
    known = {mistake for (mistake,) in db.execute("SELECT mistake FROM _recorded_rejections")}
    # Without its line, since a mistake that has only moved is not new.
    current = {
        json.dumps(problem._replace(line=None)): problem
        for problem in problems
        if problem.key != SOURCE_KEY
    }
    new = [mistake for mistake in current if mistake not in known]
    fixed = known - current.keys()
    db.executemany("DELETE FROM _recorded_rejections WHERE mistake = ?", zip(fixed))
    db.executemany("INSERT INTO _recorded_rejections VALUES (?)", zip(new))
    by_definition: dict[tuple[str, str | None], list[str]] = {}
    for mistake in new:
        problem = current[mistake]
        by_definition.setdefault((problem.file, problem.key), []).append(str(problem))
    return [
        AuditEvent(now, key and storable(key), "rejected", short_detail("\n".join(lines)))
        for (_, key), lines in by_definition.items()
    ]


def _place(file: str, line: int | None) -> str:
    return file if line is None else f"{file}:{line}"
