"""`ctx.kv` of shared tasks, in the table `ngn_keys`.

Names and values are stored as JSON strings, since PostgreSQL's text cannot hold a NUL. A deleted
key keeps a row without a value for a while, so that a host that joins late cannot bring it back.
"""

from __future__ import annotations

import asyncio
import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ngnd.core.run import Run
from ngnd.core.task import Task
from ngnd.fleet.connections import Row
from ngnd.fleet.exchange import MAX_PAYLOAD_CHARS, Exchange, Rows
from ngnd.fleet.statements import GIVEN_UP, GIVEN_UP_MESSAGE

_MAX_CALLS = 500  # in one exchange

_CALLS = """WITH b AS MATERIALIZED ({rows key_calls: key text, at bigint, run_id bigint,
    write_id text, id text, confined_to text})"""
_ITS_FIRE = "f.key = b.key AND f.scheduled_for = b.at"

# A write is sent again if its answer is lost. `last_write` keeps it from then undoing a later one.
_WRITE = [
    f"""{_CALLS}, w AS MATERIALIZED ({{rows key_writes: id text, key text, name text, value text,
        source text}})
    INSERT INTO ngn_keys (id, task, name, value, source, host, updated_at)
    SELECT w.id, w.key, w.name, w.value, w.source, :host, {{now}} FROM w JOIN b ON b.key = w.key
    WHERE (SELECT 1 FROM ngn_fires f
        WHERE {_ITS_FIRE} AND ({GIVEN_UP} OR f.last_write = b.write_id)) IS NULL
    ON CONFLICT (id) DO UPDATE SET value = excluded.value, source = excluded.source,
        host = excluded.host, updated_at = excluded.updated_at, overruled_host = NULL""",
    f"""{_CALLS} UPDATE ngn_fires AS f SET last_write = b.write_id
    FROM b WHERE {_ITS_FIRE} AND b.write_id IS NOT NULL AND NOT {GIVEN_UP}""",
]
# A confined source that takes over a task must not read what its last owner stored.
_ANSWERS = f"""{_CALLS} SELECT b.key,
    (SELECT k.value FROM ngn_keys k
        WHERE k.id = b.id AND k.source = coalesce(b.confined_to, k.source)) AS value,
    (SELECT 1 FROM ngn_fires f
        WHERE {_ITS_FIRE} AND {GIVEN_UP} AND coalesce(f.last_write, '') != b.write_id) AS refused
FROM b"""

KeyCallback = Callable[[str | None, str | None], None]  # gets the value that was read, and an error


def key_id(task: str, name: str) -> str:
    """The primary key of a row. A name may be too long for one of PostgreSQL's indexes."""
    return hashlib.sha256(json.dumps([task, name]).encode()).hexdigest()


def key_row(task: Task, name: str, value: str | None) -> Row:
    return {
        "id": key_id(task.key, name),
        "key": task.key,
        "name": json.dumps(name, ensure_ascii=False),
        "value": None if value is None else json.dumps(value, ensure_ascii=False),
        "source": task.origin.source,
    }


@dataclass(slots=True, eq=False)
class _KeyCall:
    """A read or a write that is waiting for its answer."""

    row: Row  # for `_CALLS`
    writes: list[Row]
    done: KeyCallback
    timeout: asyncio.TimerHandle | None = None


class SharedKeys:
    """Queues the reads and writes of `ctx.kv`. Those of one task are made in order."""

    def __init__(
        self, wake: Callable[[], None], timeout_s: float, timeout_message: Callable[[], str]
    ) -> None:
        self.held_back: set[str] = set()  # tasks whose values are still being moved from this host
        self._wake = wake
        self._timeout_s = timeout_s
        self._timeout_message = timeout_message
        self._calls: dict[_KeyCall, None] = {}  # an ordered set
        self._sent: dict[str, _KeyCall] = {}  # by task

    @property
    def has_work(self) -> bool:
        return any(call.row["key"] not in self.held_back for call in self._calls)

    def read(self, task: Task, run: Run, name: str, done: KeyCallback) -> None:
        confined_to = None if task.origin.trusted else task.origin.source
        self._add(run, {"id": key_id(task.key, name), "confined_to": confined_to}, [], done)

    def write(
        self,
        task: Task,
        run: Run,
        write_id: str,
        values: Mapping[str, str | None],
        done: KeyCallback,
    ) -> None:
        writes = [key_row(task, name, value) for name, value in values.items()]
        self._add(run, {"write_id": f"{run.id} {write_id}"}, writes, done)

    def release(self, task_key: str) -> None:
        """Let a task's calls go on, after it was `held_back`."""
        self.held_back.discard(task_key)
        if self._calls:
            self._wake()

    def _add(self, run: Run, row: Row, writes: list[Row], done: KeyCallback) -> None:
        fire = {"key": run.task, "at": run.scheduled_for, "run_id": run.fire_id}
        call = _KeyCall(fire | row, writes, done)
        call.timeout = asyncio.get_running_loop().call_later(
            self._timeout_s, lambda: self._answer(call, None, self._timeout_message())
        )
        self._calls[call] = None
        self._wake()

    def add_to(self, exchange: Exchange) -> None:
        self._sent = {}
        writes: list[Row] = []
        chars = 0
        for call in self._calls:
            key = call.row["key"]
            if key in self._sent or key in self.held_back:
                continue
            self._sent[key] = call
            writes += call.writes
            chars += sum(len(write["value"] or "") for write in call.writes)
            if len(self._sent) == _MAX_CALLS or chars > MAX_PAYLOAD_CHARS:
                break
        if self._sent:
            exchange.values["key_calls"] = [call.row for call in self._sent.values()]
            exchange.reads["key_answers"] = _ANSWERS
        if writes:
            exchange.values["key_writes"] = writes
            exchange.writes += _WRITE

    def finish(self, rows: Rows) -> None:
        for row in rows.get("key_answers", ()):
            value = row["value"] and json.loads(row["value"])
            self._answer(
                self._sent[row["key"]], value, GIVEN_UP_MESSAGE if row["refused"] else None
            )

    def _answer(self, call: _KeyCall, value: str | None, error: str | None) -> None:
        if call in self._calls:  # it may have timed out during the exchange
            del self._calls[call]
            assert call.timeout
            call.timeout.cancel()
            asyncio.get_running_loop().call_soon(call.done, value, error)
