"""Reading the `ctx.kv` values in a history, to hand them to a coordinator. The calls block."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Collection

from ngnd.core.fleet import StoredValue
from ngnd.core.timing import Instant
from ngnd.system.sqlite import open_readonly

_PAGE_ROWS = 1000
_PAGE_CHARS = 2 << 20


def latest_writes(path: str, tasks: Collection[str]) -> dict[str, Instant]:
    """When each of these tasks last stored a value, for those that have any."""
    sql = """SELECT task, max(updated_at) FROM kvs
        WHERE task IN (SELECT value FROM json_each(?)) GROUP BY task"""
    with contextlib.closing(open_readonly(path)) as db:
        return dict(db.execute(sql, [json.dumps(list(tasks))]))


def read_page(path: str, task: str, since: Instant, after: str | None) -> list[StoredValue]:
    """Values written after `since`, in order of their names, from beyond the name `after`."""
    sql = f"""SELECT key, value, updated_at FROM kvs
        WHERE task = ? AND key {">=" if after is None else ">"} ? AND updated_at > ?
        ORDER BY key LIMIT ?"""
    page, chars = [], 0
    with contextlib.closing(open_readonly(path)) as db:
        for name, value, updated_at in db.execute(sql, [task, after or "", since, _PAGE_ROWS]):
            page.append(StoredValue(name, value, updated_at))
            chars += len(value)
            if chars > _PAGE_CHARS:
                break
    return page
