"""`ctx.lock` of shared tasks.

A fire's row lists the locks that its job holds, so they end with the fire, however that ends. A
host always sends the whole list, which makes each statement safe to send twice.
"""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass, field

from ngnd.core.run import Run
from ngnd.core.timing import Instant, Millis
from ngnd.fleet.connections import Row
from ngnd.fleet.exchange import Exchange, Rows
from ngnd.fleet.schema import OPEN
from ngnd.fleet.statements import GIVEN_UP, GIVEN_UP_MESSAGE

_RETRY_INTERVAL_S = 0.1  # between tries for a lock that another host holds

_FIRES = """WITH b AS MATERIALIZED ({rows job_locks: key text, at bigint, run_id bigint, held text,
    wanted text, with_wanted text})"""
_ITS_FIRE = "f.key = b.key AND f.scheduled_for = b.at"
_IS_RUNNING_HERE = "f.member = :member AND f.run_id = b.run_id AND f.status = 'running'"
_IS_TAKEN = f"""FROM ngn_fires o WHERE o.{OPEN} AND o.status = 'running' AND (
    b.wanted IN (SELECT value FROM {{each}}(o.locks) AS l)
    OR b.wanted IN (SELECT value FROM {{each}}(o.job_locks) AS l))"""

# Two statements, so that the second sees what the first has released.
_UPDATE = [
    f"""{_FIRES} UPDATE ngn_fires AS f SET job_locks = b.held
    FROM b WHERE {_ITS_FIRE} AND {_IS_RUNNING_HERE}""",
    f"""{_FIRES} UPDATE ngn_fires AS f SET job_locks = b.with_wanted
    FROM b WHERE {_ITS_FIRE} AND {_IS_RUNNING_HERE} AND b.wanted IS NOT NULL
        AND NOT EXISTS (SELECT 1 {_IS_TAKEN})""",
]
_ANSWERS = f"""{_FIRES} SELECT b.run_id,
    (SELECT f.job_locks FROM ngn_fires f WHERE {_ITS_FIRE} AND {_IS_RUNNING_HERE}) AS locks,
    (SELECT 1 FROM ngn_fires f WHERE {_ITS_FIRE} AND {GIVEN_UP}) AS refused
FROM b"""
# After a restart. The locks that adopted jobs still hold are put back in the same transaction.
_FORGET = f"""UPDATE ngn_fires SET job_locks = NULL
WHERE {OPEN} AND member = :member AND job_locks IS NOT NULL"""

LockCallback = Callable[[bool, str | None], None]  # gets whether it was granted, and an error


@dataclass(slots=True)
class _Waiter:
    """A job that is waiting for a lock. Its times are the event loop's."""

    done: LockCallback
    give_up_at: float | None
    timeout: asyncio.TimerHandle  # fails it if the database does not answer
    try_at: float = 0


@dataclass(slots=True)
class _FireLocks:
    """The locks that one fire's job holds and waits for."""

    key: str
    scheduled_for: Instant
    held: set[str] = field(default_factory=set)
    waiters: dict[str, _Waiter] = field(default_factory=dict)  # by the lock's name
    stored: set[str] | None = None  # what the database has, if that is known


class SharedLocks:
    """Takes locks for jobs. Each has the host's own lock first, so one job at most wants a name."""

    def __init__(
        self, wake: Callable[[], None], timeout_s: float, timeout_message: Callable[[], str]
    ) -> None:
        self._wake = wake
        self._timeout_s = timeout_s
        self._timeout_message = timeout_message
        self._loop = asyncio.get_running_loop()
        self._fires: dict[int, _FireLocks] = {}  # by the id of the fire's first run
        self._sent: dict[int, tuple[str, _Waiter]] = {}  # likewise
        self._resumed = False
        self._must_forget = True
        self._must_forget_was_sent = False

    @property
    def has_work(self) -> bool:
        return self._resumed and any(
            fire.stored != fire.held or self._next_wanted(fire) for fire in self._fires.values()
        )

    def resume(self) -> None:
        """The adopted jobs have said which locks they hold."""
        self._resumed = True

    def take(self, run: Run, name: str, wait: Millis | None, done: LockCallback) -> None:
        """It is tried at least once, however short the `wait`."""
        fire = self._fire_of(run)
        give_up_at = None if wait is None else self._loop.time() + wait / 1000
        fire.waiters[name] = _Waiter(done, give_up_at, self._start_timeout(fire, name))
        self._wake()

    def restore(self, run: Run, name: str) -> None:
        """An adopted job holds this lock."""
        self._fire_of(run).held.add(name)
        self._wake()

    def release(self, run: Run, name: str) -> None:
        """Release a lock, or stop waiting for it."""
        fire = self._fire_of(run)
        fire.held.discard(name)
        if waiter := fire.waiters.pop(name, None):
            waiter.timeout.cancel()
        self._wake()

    def _fire_of(self, run: Run) -> _FireLocks:
        return self._fires.setdefault(run.fire_id, _FireLocks(run.task, run.scheduled_for))

    def _start_timeout(self, fire: _FireLocks, name: str) -> asyncio.TimerHandle:
        return self._loop.call_later(
            self._timeout_s, lambda: self._answer(fire, name, False, self._timeout_message())
        )

    def _next_wanted(self, fire: _FireLocks) -> str | None:
        name = min(fire.waiters, key=lambda name: fire.waiters[name].try_at, default=None)
        return name if name and fire.waiters[name].try_at <= self._loop.time() else None

    def add_to(self, exchange: Exchange) -> None:
        self._sent = {}
        if not self._resumed:
            return
        if self._must_forget:
            exchange.writes.append(_FORGET)
        rows: list[Row] = []
        for run_id, fire in self._fires.items():
            wanted = self._next_wanted(fire)
            if wanted is None and fire.stored == fire.held:
                continue
            fire.stored = None
            row = {"key": fire.key, "at": fire.scheduled_for, "run_id": run_id}
            row["held"] = json.dumps(sorted(fire.held))
            if wanted:
                row |= {"wanted": wanted, "with_wanted": json.dumps([*fire.held, wanted])}
                self._sent[run_id] = wanted, fire.waiters[wanted]
            rows.append(row)
        if rows:
            exchange.values["job_locks"] = rows
            exchange.writes += _UPDATE
            exchange.reads["lock_answers"] = _ANSWERS
        self._must_forget_was_sent = self._must_forget

    def finish(self, rows: Rows) -> None:
        if self._must_forget_was_sent:
            self._must_forget = False
        for row in rows.get("lock_answers", ()):
            fire = self._fires[row["run_id"]]
            # A job that began before its host joined the fleet has no row, so it gets the lock.
            stored = None if row["locks"] is None else set(json.loads(row["locks"]))
            name, waiter = self._sent.get(row["run_id"], ("", None))
            if waiter and fire.waiters.get(name) is waiter:
                if row["refused"]:
                    self._answer(fire, name, False, GIVEN_UP_MESSAGE)
                elif stored is None or name in stored:
                    fire.held.add(name)
                    self._answer(fire, name, True)
                else:
                    self._try_later(fire, name, waiter)
            fire.stored = set(fire.held) if stored is None else stored
        self._fires = {
            run_id: fire
            for run_id, fire in self._fires.items()
            if fire.held or fire.waiters or fire.stored != fire.held
        }

    def _try_later(self, fire: _FireLocks, name: str, waiter: _Waiter) -> None:
        now = self._loop.time()
        if waiter.give_up_at is not None and now >= waiter.give_up_at:
            self._answer(fire, name, False)
            return
        waiter.timeout.cancel()
        waiter.timeout = self._start_timeout(fire, name)
        waiter.try_at = now + _RETRY_INTERVAL_S
        self._loop.call_at(waiter.try_at, self._wake)

    def _answer(self, fire: _FireLocks, name: str, granted: bool, error: str | None = None) -> None:
        waiter = fire.waiters.pop(name)
        waiter.timeout.cancel()
        waiter.done(granted, error)
