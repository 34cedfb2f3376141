"""Reading `events`: who did what, and when. No query's cost grows with the number of rows."""

from __future__ import annotations

from ngnd.api.history import MAX_ID, History, Row

_PAGE = "at >= :since AND (at, id) < (:before_at, :before_id)"
_NEWEST = "ORDER BY at DESC, id DESC LIMIT :limit"
_OF_ALL_TASKS = f"SELECT * FROM events WHERE {_PAGE} {_NEWEST}"
_OF_ONE_TASK = f"""
    SELECT * FROM (SELECT * FROM events WHERE task = :task AND {_PAGE} {_NEWEST})
    UNION ALL
    SELECT * FROM (SELECT * FROM events WHERE task = '*' AND {_PAGE} {_NEWEST})
    {_NEWEST}
"""


def find_events(
    history: History,
    *,
    task: str | None = None,
    since: int | None = None,
    before: int | None = None,
    limit: int = 20,
) -> list[Row]:
    """Events, newest first. Those of a task include the pauses of all tasks.

    `before` is the id of the last event on the previous page.
    """
    values = {"task": task, "since": since or 0, "limit": limit}
    position = {"before_at": MAX_ID, "before_id": MAX_ID}
    if before is not None:
        last = history.select_one("SELECT at FROM events WHERE id = ?", [before])
        if last is None:  # retention has removed it, and all that is older
            return []
        position = {"before_at": last["at"], "before_id": before}
    return history.select(_OF_ALL_TASKS if task in (None, "*") else _OF_ONE_TASK, values | position)


def has_events(history: History, task: str) -> bool:
    return history.select_one("SELECT 1 FROM events WHERE task = ? LIMIT 1", [task]) is not None
