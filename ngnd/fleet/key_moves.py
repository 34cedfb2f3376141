"""Copying to the coordinator the `ctx.kv` values that a host stored before they were shared.

The newest value of a key wins. The host keeps its own rows, so an overruled value is not lost.
"""

from __future__ import annotations

import json
import logging
from collections.abc import Awaitable, Callable, Sequence

from ngnd.core.fleet import StoredValue
from ngnd.core.task import Task
from ngnd.core.timing import Instant
from ngnd.fleet.exchange import Exchange, Rows
from ngnd.fleet.keys import key_row

log = logging.getLogger("ngnd")

Send = Callable[[Exchange], Awaitable[Rows]]

_MAX_NAMED_KEYS = 10  # in one line of the log

_MOVED_UNTIL = "SELECT task, moved_until FROM ngn_key_moves WHERE member = :member"
_MARK_MOVED = """INSERT INTO ngn_key_moves VALUES (:member, :moved_task, :moved_until)
ON CONFLICT (member, task) DO UPDATE SET moved_until = excluded.moved_until"""

_VALUES = """WITH m AS MATERIALIZED ({rows moved: id text, key text, name text, value text,
    source text, updated_at bigint})"""
_COPY = f"""{_VALUES} INSERT INTO ngn_keys (id, task, name, value, source, host, updated_at)
SELECT id, key, name, value, source, :host, updated_at FROM m WHERE true
ON CONFLICT (id) DO UPDATE SET value = excluded.value, source = excluded.source,
    host = excluded.host, updated_at = excluded.updated_at,
    overruled_host = CASE WHEN ngn_keys.value != excluded.value THEN ngn_keys.host END
WHERE ngn_keys.updated_at < excluded.updated_at"""
_DISAGREEMENTS = f"""{_VALUES} SELECT k.name, k.host AS winner,
    CASE WHEN k.value = m.value THEN k.overruled_host ELSE :host END AS loser
FROM m JOIN ngn_keys k ON k.id = m.id
WHERE coalesce(k.value, '') != m.value
    OR k.updated_at = m.updated_at AND k.overruled_host IS NOT NULL"""


async def read_moved_until(send: Send) -> dict[str, Instant]:
    """By task: the time up to which this host's values have been copied."""
    rows = await send(Exchange(reads={"moved_until": _MOVED_UNTIL}))
    return {row["task"]: row["moved_until"] for row in rows["moved_until"]}


async def copy_values(send: Send, task: Task, values: Sequence[StoredValue]) -> None:
    moved = [
        key_row(task, each.name, each.value) | {"updated_at": each.updated_at} for each in values
    ]
    rows = await send(Exchange([_COPY], {"disagreements": _DISAGREEMENTS}, {"moved": moved}))
    names_by_hosts: dict[tuple[str, str], list[str]] = {}
    for row in rows["disagreements"]:
        names_by_hosts.setdefault((row["winner"], row["loser"]), []).append(json.loads(row["name"]))
    for (winner, loser), names in names_by_hosts.items():
        more = len(names) - _MAX_NAMED_KEYS
        log.warning(
            "%s: the hosts disagree on %s%s in ctx.kv. The newest, from %s, is now the fleet's;"
            " the value that %s had stored stays in its table kvs",
            task.key,
            ", ".join(map(repr, names[:_MAX_NAMED_KEYS])),
            f" and {more} more" if more > 0 else "",
            winner,
            loser,
        )


async def mark_moved(send: Send, task: Task, until: Instant) -> None:
    await send(Exchange([_MARK_MOVED], {}, {"moved_task": task.key, "moved_until": until}))
