"""Finding the runs of one chain in the history."""

from __future__ import annotations

import json

from ngnd.api.history import History, Row, delegated

MAX_CHAIN_FIRES = 2000

# A fire's outcome is in its last attempt.
_LAST_ATTEMPT = """SELECT * FROM task_runs
    WHERE id = coalesce((SELECT max(id) FROM task_runs WHERE retry_of = ?1), ?1)"""
_FOLLOWERS = "SELECT task_run_id FROM run_followers WHERE upstream_run_id = ?"


def fire_id(run: Row) -> int:
    """The id of a fire's first run, by which other runs refer to it."""
    first: int = run["retry_of"] or run["id"]
    return first


def upstream_ids(run: Row) -> list[int]:
    ids: list[int] = json.loads(run["upstream_runs"] or "[]")
    return ids


@delegated
def whole_chain(history: History, run: Row) -> list[Row]:
    """The last attempt of each fire that `after` connects with `run`, in the order they were made.

    Each row also has `after`: the ids of the rows that it came after. A run that is in no chain
    gives an empty list. Fires that retention has removed, or that ran on other hosts, are left out.
    """
    fires = _connected_fires(history, fire_id(run))
    if len(fires) < 2:
        return []
    return [
        row | {"after": [fires[first]["id"] for first in upstream_ids(row) if first in fires]}
        for _, row in sorted(fires.items())
    ]


@delegated
def followers(history: History, run: Row) -> list[Row]:
    """The first attempt of each fire that came straight after the fire of `run`."""
    sql = f"SELECT * FROM task_runs WHERE id IN ({_FOLLOWERS}) ORDER BY id"
    return history.select(sql, [fire_id(run)])


def _connected_fires(history: History, start: int) -> dict[int, Row]:
    fires: dict[int, Row] = {}
    queue, seen = [start], {start}
    for first in queue:  # it grows as neighbours are found
        if len(fires) == MAX_CHAIN_FIRES:
            break
        if (row := history.select_one(_LAST_ATTEMPT, [first])) is None:
            continue
        fires[first] = row
        neighbours = [link["task_run_id"] for link in history.select(_FOLLOWERS, [first])]
        neighbours += upstream_ids(row)
        queue += [neighbour for neighbour in neighbours if neighbour not in seen]
        seen.update(neighbours)
    return fires
