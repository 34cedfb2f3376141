"""A `ctx` and a queue for a process that no scheduler has started."""

from __future__ import annotations

import logging
import os
import threading
import time
from itertools import count
from typing import TYPE_CHECKING, Any, cast

from ngnd.runtime.context import TaskContext
from ngnd.runtime.database import Database
from ngnd.runtime.run_info import LEASE, now

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from ngnd.core.messages import JobContext, Message
    from ngnd.runtime.queue.queue import Queue
    from ngnd.runtime.run_info import Duration
    from ngnd.runtime.supervisor_client import SupervisorClient

_LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "error": logging.ERROR}
_LOCK_POLL_INTERVAL_S = 0.01

logger = logging.getLogger("ngnd")


class LocalSupervisor:
    """Stands in for `SupervisorClient`. Keys and locks are in memory, and lines go to `logging`."""

    forked = False
    is_shared = False

    def __init__(self) -> None:
        self.secrets: dict[str, str] = {}
        self._values: dict[str, str | None] = {}
        self._requests: dict[int, Message] = {}
        self._request_ids = count(1)
        self._lock_owners: dict[str, int] = {}  # the request that holds each name
        self._guard = threading.Lock()

    def log(self, status: str, text: str) -> None:
        logger.log(_LEVELS[status], "%s", text)

    def send(self, message: Message) -> None:
        if message["op"] == "kv_set":
            self._values[message["key"]] = message["value"]
        elif message["op"] == "unlock":
            with self._guard:
                owners = self._lock_owners.items()
                self._lock_owners = {name: each for name, each in owners if each != message["id"]}

    def ask(self, message: Message) -> int:
        request_id = next(self._request_ids)
        self._requests[request_id] = message
        return request_id

    def answer(self, request_id: int, should_give_up: Callable[[], bool] = lambda: False) -> Any:
        request = self._requests.pop(request_id)
        if request["op"] == "kv_get":
            return self._values.get(request["key"])
        end = float("inf") if request["wait"] is None else now() + request["wait"]
        while not should_give_up():
            with self._guard:
                if self._lock_owners.setdefault(request["name"], request_id) == request_id:
                    return True
            if now() >= end:
                break
            time.sleep(_LOCK_POLL_INTERVAL_S)
        return False


def standalone_context(folder: str, key: str, params: Mapping[str, str]) -> TaskContext:
    """The `ctx` of a run by hand, with no next fire and no deadline."""
    name = os.path.basename(key)
    context: JobContext = {
        "target": {"type": "python", "path": os.path.join(folder, f"{name}.py")},
        "task": key,
        "description": "",
        "run_id": 1,
        "attempt": 1,
        "trigger": "manual",
        "scheduled_for": now(),
        "params": dict(params),
        "next_at": None,
        "slot_end": None,
        "budget": None,
        "success_codes": [0],
        "is_shared": False,
        "retry_until": None,
        "secrets": [],
        "file_secrets": [],
        "data_folder": folder,
        "database": f"{name}.db",
        "reports_queues": False,
    }
    return TaskContext(context, cast("SupervisorClient", LocalSupervisor()))


def open_queue(
    path: str | os.PathLike[str],
    name: str,
    *,
    max_attempts: int | None = None,
    backoff: Duration | Mapping[str, Duration] = "next-tick",
    lease: Duration = LEASE,
) -> Queue[Any]:
    """The queue `name` in the SQLite file `path`, which is made if need be: see ngn-queues(7)."""
    path = os.path.realpath(path)
    if ctx := TaskContext._of_this_run:
        return ctx.queue(name, ctx.sqlite._open(path), max_attempts, backoff, lease)
    db = Database(path, sync_each_commit=True)
    ctx = standalone_context(os.path.dirname(path), "queue", {})
    try:
        return ctx.queue(name, db, max_attempts, backoff, lease)
    finally:
        db.close()  # a server may fork next, and a connection must not cross a fork
