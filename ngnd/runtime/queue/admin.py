"""The program behind `ngn queue`. It runs as the task's job would, and so has only its rights.

It reads a request as JSON from stdin, and writes the reply to stdout.
"""

from __future__ import annotations

import json
import os
import sqlite3
import sys
from typing import TYPE_CHECKING, Any

from ngnd.runtime.database import transaction
from ngnd.runtime.queue import schema
from ngnd.runtime.queue.queue import REOPEN
from ngnd.runtime.run_info import now
from ngnd.runtime.standalone import open_queue

if TYPE_CHECKING:
    from ngnd.core.messages import Message
    from ngnd.runtime.queue.queue import Queue

_MAX_PAYLOAD_CHARS = 10_000

_SHOWN_COLUMNS = f"""
    id, key, nullif(group_key, '') AS "group", status, priority, attempts, max_attempts,
    created_at, updated_at, last_error, substr(payload, 1, {_MAX_PAYLOAD_CHARS}) AS payload,
    length(payload) > {_MAX_PAYLOAD_CHARS} AS payload_is_cut
"""


def main() -> int:
    try:
        reply = _serve(json.load(sys.stdin))
    except (sqlite3.Error, OSError, RuntimeError) as error:
        reply = {"error": str(error)}
    json.dump(reply, sys.stdout, default=repr)
    return 0


def _serve(request: Message) -> Message:
    try:
        os.stat(request["path"])
    except FileNotFoundError:
        return {"missing": True}
    queue = open_queue(request["path"], request["name"])
    queue._leaser.end_leases_that_are_over()
    reply: Message = {"jobs": [], "changed": 0}
    if request["action"] == "show":
        reply["jobs"] = _find_jobs(queue, request)
    elif request["action"] != "stats":
        reply["changed"] = _change_jobs(queue, request)
    return {**reply, "stats": queue.stats(), "count": queue._leaser.count_dead()}


def _selection(request: Message) -> tuple[str, dict[str, Any]]:
    """The condition for the jobs that a request names, and its values."""
    conditions = ["queue = :name"]
    if request["status"]:
        conditions.append("status = :status")
    if request["status"] in ("done", "dead", "parked"):
        conditions.append(schema.ENDED)
    values = {"name": request["name"], "status": request["status"], "now": now()}
    for field, column in (("job_ids", "id"), ("keys", "key"), ("groups", "group_key")):
        if request[field] is not None:
            conditions.append(f"{column} IN (SELECT value FROM json_each(:{field}))")
            values[field] = json.dumps(request[field])
    if request["older_than"]:
        conditions.append("updated_at <= :before")
        values["before"] = now() - request["older_than"]
    return " AND ".join(conditions), values


def _find_jobs(queue: Queue, request: Message) -> list[Message]:
    where, values = _selection(request)
    sql = f"""
        SELECT {_SHOWN_COLUMNS} FROM _ngn_jobs WHERE id IN (
            SELECT id FROM _ngn_jobs WHERE {where} ORDER BY updated_at DESC, id DESC LIMIT :limit
        ) ORDER BY updated_at DESC, id DESC
    """
    return [dict(row) for row in queue.db.execute(sql, {**values, "limit": request["limit"]})]


def _change_jobs(queue: Queue, request: Message) -> int:
    where, values = _selection(request)
    change = {"retry": REOPEN, "prune": "DELETE FROM _ngn_jobs"}[request["action"]]
    with transaction(queue.db.client) as db:
        return db.execute(f"{change} WHERE {where} AND {schema.ENDED}", values).rowcount
