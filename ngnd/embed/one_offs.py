"""Claiming one-off rows in their own database, and deleting them once they have run."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ngnd.core.chains import UpstreamFire
from ngnd.core.drops import KILLED_BY_HAND
from ngnd.core.fleet import ClaimRequest, ClaimResult
from ngnd.core.problem import RefusedError
from ngnd.core.run import (
    CANCELLED,
    NOT_STARTED,
    PAUSED,
    STILL_RUNNING,
    UNCLAIMED,
    Outcome,
    Run,
)
from ngnd.core.task import Task
from ngnd.core.timing import Instant, Millis
from ngnd.embed.table import LAST_CHANGE, ROW_COLUMNS, DefinitionTable
from ngnd.embed.table_poller import TablePoller, rows_in
from ngnd.engine.ports import ClaimCoordinator
from ngnd.fleet.connections import Row
from ngnd.scheduler.scheduler import Scheduler
from ngnd.system.threads import ThreadPool

log = logging.getLogger("ngnd")

MAX_RUNNING = 256  # in one instance, so that a backlog takes no more threads and is shared out
LOST_AFTER_MS = 60_000  # without a heartbeat from the instance that has the claim
RECHECK_INTERVAL_S = 2.0  # of claims that others hold, and of fires that had to be put off
_HEARTBEAT_INTERVAL_S = 10.0
_FLUSH_TIMEOUT_S = 10.0
_GATHER_S = 0.02  # after a transaction, so that a stream of jobs shares the next one

# A fire that is skipped for one of these reasons is still owed.
_PUT_OFF_REASONS = frozenset({PAUSED, UNCLAIMED, STILL_RUNNING, NOT_STARTED, CANCELLED})


def _with_fires(parameter: str) -> str:
    return f"WITH f AS MATERIALIZED ({{rows {parameter}: key text, at bigint}})"


_IS_LISTED = "(key, scheduled_for) IN (SELECT key, at FROM f)"
_FINISH = f"""{_with_fires("finished")} INSERT INTO ngn_task_claims
SELECT key, at, :holder, {{now}}, 1 FROM f WHERE true
ON CONFLICT (key, scheduled_for) DO UPDATE SET finished = 1, seen_at = excluded.seen_at"""
_SKIP = f"""{_with_fires("skipped")} INSERT INTO ngn_task_claims
SELECT key, at, :holder, {{now}}, 1 FROM f WHERE true ON CONFLICT DO NOTHING"""
_FREE = f"""{_with_fires("freed")} DELETE FROM ngn_task_claims
WHERE {_IS_LISTED} AND holder = :holder AND finished = 0"""
_HEARTBEAT = f"""{_with_fires("held")} UPDATE ngn_task_claims SET seen_at = {{now}}
WHERE {_IS_LISTED}"""
# The instance that finds a claim abandoned puts its own name to it, and so is the one to report it.
_CLAIM = f"""{_with_fires("claims")} INSERT INTO ngn_task_claims AS c
SELECT key, at, :holder, {{now}}, 0 FROM f WHERE true
ON CONFLICT (key, scheduled_for) DO UPDATE SET seen_at = excluded.seen_at,
    finished = CASE WHEN c.holder = :holder THEN 0 ELSE 1 END,
    holder = CASE WHEN c.holder = :holder THEN c.holder ELSE :finder END
WHERE c.finished = 0 AND (c.holder = :holder OR c.seen_at < {{now}} - {LOST_AFTER_MS})"""
# `options` has the row's times, so a row that has been given new ones is left alone.
_DONE_ROWS = "WITH f AS MATERIALIZED ({rows done: key text, options text})"
_DELETE_ROWS = [
    f"""{_DONE_ROWS} DELETE FROM task_definitions WHERE key IN (SELECT key FROM f)
    AND (key, CAST(options AS text)) IN (SELECT key, options FROM f)""",
    f"""{_DONE_ROWS} INSERT INTO ngn_task_changes
    SELECT {LAST_CHANGE} + row_number() OVER (), key, {{now}} FROM f""",
]
_READ = f"""WITH f AS MATERIALIZED ({{rows fires: key text, at bigint}})
SELECT f.key AS fire_key, f.at, c.holder, c.finished, CAST(d.options AS text) AS options_text,
    {ROW_COLUMNS}
FROM f LEFT JOIN ngn_task_claims c ON c.key = f.key AND c.scheduled_for = f.at
LEFT JOIN task_definitions d ON d.key = f.key"""


class _Fire(NamedTuple):
    """One time of a one-off row."""

    key: str
    at: Instant


class _Claim(NamedTuple):
    """The engine's request for a fire, and where the answer goes."""

    fire: _Fire
    request: ClaimRequest
    done: Callable[[Sequence[ClaimResult]], None]


@dataclass(slots=True)
class _Updates:
    """What the next transaction has to write, apart from claims."""

    finished: set[_Fire] = field(default_factory=set)
    skipped: set[_Fire] = field(default_factory=set)  # without having been claimed here
    freed: set[_Fire] = field(default_factory=set)
    done_rows: dict[str, str] = field(default_factory=dict)  # the `options` of each key to delete

    def __bool__(self) -> bool:
        return bool(self.finished or self.skipped or self.freed or self.done_rows)

    def add(self, other: _Updates) -> None:
        self.finished |= other.finished
        self.skipped |= other.skipped
        self.freed |= other.freed
        self.done_rows |= other.done_rows


class OneOffCoordinator:
    """The engine's coordinator for one-off rows. One transaction serves all that has gathered.

    A fire that it wins then goes to `fleet`, if there is one, for its pauses, locks and record.
    `on_lost` gets the key of each job whose instance has died in mid-run.
    """

    def __init__(
        self,
        table: DefinitionTable,
        poller: Callable[[], TablePoller],
        scheduler: Scheduler,
        on_lost: Callable[[str, Instant], None],
    ) -> None:
        self._table, self._poller, self._scheduler = table, poller, scheduler
        self._fleet: ClaimCoordinator | None = scheduler.fleet
        self._on_lost = on_lost
        self._holder = f"{scheduler.host_name}/{os.getpid()}/{os.urandom(6).hex()}"
        self._waiting: deque[_Claim] = deque()
        self._held: dict[_Fire, int] = {}  # the id of each one's first run
        self._updates = _Updates()
        self._put_off: set[str] = set()  # keys to offer to the engine again
        self._error: str | None = None
        self._stopping = False
        self._heartbeat_at = 0.0  # by time.monotonic
        self._recheck: asyncio.TimerHandle | None = None
        self._thread = ThreadPool("ngnd-claims", serial=True)
        self._wake, self._idle = asyncio.Event(), asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._task = self._loop.create_task(self._run())

    # For the engine

    def delay(self, key: str, scheduled_for: Instant) -> Millis:
        return 0

    def claim(
        self, requests: Sequence[ClaimRequest], done: Callable[[Sequence[ClaimResult]], None]
    ) -> None:
        [request] = requests
        claim = _Claim(_Fire(request.task.key, request.scheduled_for), request, done)
        if request.is_renewal or self._held.get(claim.fire) == request.run_id:
            self._loop.call_soon(self._grant, claim)
        else:
            self._waiting.append(claim)
            self._wake.set()

    def release(self, task: Task, run: Run, outcome: Outcome) -> None:
        self._settle(run, has_claim=True)
        if self._fleet:
            self._fleet.release(task, run, outcome)

    def report_skipped(self, task: Task, run: Run) -> None:
        has_claim = self._held.get(_Fire(run.task, run.scheduled_for)) == run.id
        self._settle(run, has_claim=has_claim)
        if self._fleet and (has_claim or not _is_still_owed(run)):
            self._fleet.report_skipped(task, run)

    def read_upstream(
        self, follower: str, keys: Sequence[str], done: Callable[[Sequence[UpstreamFire]], None]
    ) -> None:
        """A one-off job follows no other task."""
        self._loop.call_soon(done, ())

    # For the schedule

    def health_errors(self) -> list[str]:
        return [f"one-off jobs are waiting: {self._error}"] if self._error else []

    def stop_claiming(self) -> None:
        """Leave the jobs that have not been claimed yet to other instances."""
        self._stopping = True
        self._wake.set()

    async def close(self) -> None:
        """Write what is pending, if that can be done soon."""
        self._idle.clear()
        self.stop_claiming()
        try:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._idle.wait(), _FLUSH_TIMEOUT_S)
        finally:
            self._task.cancel()
            if self._recheck:
                self._recheck.cancel()
            self._thread.close()

    # Outcomes

    def _settle(self, run: Run, *, has_claim: bool) -> None:
        fire = _Fire(run.task, run.scheduled_for)
        if has_claim:
            self._held.pop(fire, None)
        if _is_still_owed(run):
            self._offer_again_later(run.task)
            if has_claim:
                self._updates.freed.add(fire)
        elif has_claim:
            self._updates.finished.add(fire)
        else:
            # A row of missed fires stands for that many of the task's times.
            later = [each for each in self._fires_of(run.task) if each.at > fire.at]
            self._updates.skipped.update([fire, *later[: run.fires - 1]])
        self._wake.set()

    def _offer_again_later(self, key: str) -> None:
        self._put_off.add(key)
        if self._recheck is None:
            self._recheck = self._loop.call_later(RECHECK_INTERVAL_S, self._offer_again)

    def _offer_again(self) -> None:
        keys, self._put_off, self._recheck = self._put_off, set(), None
        for key in keys:
            if self._fires_of(key) and not self._scheduler.plan_again(key):
                self._offer_again_later(key)

    def _fires_of(self, key: str) -> list[_Fire]:
        task = self._scheduler.task(key)
        return [_Fire(key, at) for at in task.timing.one_off_times] if task else []

    def _grant(self, claim: _Claim) -> None:
        self._held[claim.fire] = claim.request.run_id
        if self._fleet is None:
            claim.done([ClaimResult("won")])
            return

        def on_fleet_result(results: Sequence[ClaimResult]) -> None:
            # The fleet counts a fire that it has once skipped as taken, but this one is still owed.
            claim.done([ClaimResult("won")] if results[0].kind == "taken" else results)

        self._fleet.claim([claim.request], on_fleet_result)

    # Transactions

    async def _run(self) -> None:
        while True:
            self._wake.clear()
            while self._stopping and self._waiting:
                self._waiting.popleft().done([ClaimResult("taken")])
            claims = self._next_claims()
            is_heartbeat_due = bool(self._held) and time.monotonic() >= self._heartbeat_at
            if claims or self._updates or is_heartbeat_due:
                if await self._exchange(claims, is_heartbeat_due):
                    is_behind = len(self._waiting) >= MAX_RUNNING
                    await asyncio.sleep(0 if is_behind or self._stopping else _GATHER_S)
                    continue
                wait_s: float | None = RECHECK_INTERVAL_S
                self._wake.clear()
            else:
                wait_s = _HEARTBEAT_INTERVAL_S if self._held else None
            self._idle.set()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    await self._wake.wait()

    def _next_claims(self) -> dict[_Fire, _Claim]:
        claims: dict[_Fire, _Claim] = {}
        while self._waiting and len(claims) < MAX_RUNNING - len(self._held):
            claim = self._waiting.popleft()
            if claim.fire in claims or claim.fire in self._held:  # an edit has planned it again
                claim.done([ClaimResult("taken")])
            else:
                claims[claim.fire] = claim
        return claims

    async def _exchange(self, claims: dict[_Fire, _Claim], with_heartbeat: bool) -> bool:
        """Returns whether the database answered."""
        updates, self._updates = self._updates, _Updates()
        keys = {fire.key for fire in (*claims, *updates.finished, *updates.skipped)}
        finder = f"lost, found by {self._holder} at {time.time_ns()}"
        lists = [
            ("finished", [_FINISH], updates.finished),
            ("skipped", [_SKIP], updates.skipped),
            ("freed", [_FREE], updates.freed),
            ("held", [_HEARTBEAT], self._held if with_heartbeat else ()),
            ("claims", [_CLAIM], claims),
        ]
        writes = [sql for _, statements, listed in lists if listed for sql in statements]
        values: Row = {name: [fire._asdict() for fire in listed] for name, _, listed in lists}
        values |= {"holder": self._holder, "finder": finder}
        if done_rows := updates.done_rows:
            writes += _DELETE_ROWS
            values["done"] = [{"key": key, "options": text} for key, text in done_rows.items()]
            keys.update(done_rows)
        try:
            rows, tasks = await self._thread.call(lambda: self._write(writes, values, keys))
        except Exception as error:  # whatever it is, this loop must go on claiming
            is_outage = isinstance(error, RefusedError)
            why = str(error) if is_outage else f"{type(error).__name__}; see the log"
            if not self._error:
                log.warning("one-off jobs are waiting: %s", why, exc_info=not is_outage)
            self._error = why
            self._updates.add(updates)
            self._updates.freed.update(claims)  # they may have been written
            self._waiting.extendleft(reversed(claims.values()))
            return False
        self._error = None
        if with_heartbeat:
            self._heartbeat_at = time.monotonic() + _HEARTBEAT_INTERVAL_S
        for fire, claim in claims.items():
            self._answer(claim, rows[fire], tasks.get(fire.key), finder)
        for key, task in tasks.items():
            times = [rows[_Fire(key, at)] for at in task.timing.one_off_times]
            if times and all(row["finished"] for row in times):
                self._updates.done_rows[key] = times[0]["options_text"]
        return True

    def _write(
        self, writes: list[str], values: Row, keys: set[str]
    ) -> tuple[dict[_Fire, Row], dict[str, Task]]:
        """In a thread. Returns these keys' claims, and the tasks of those that are up to date."""
        poller = self._poller()
        loaded = {key: poller.loaded(key) for key in keys}
        tasks = {key: task for key in keys if (task := loaded[key].task)}
        fires = {(fire["key"], fire["at"]) for fire in values["claims"]}
        for key in keys:
            times = tasks[key].timing.one_off_times if key in tasks else ()
            fires.update((key, at) for at in times or [0])  # with no time, its row is still read
        values["fires"] = [{"key": key, "at": at} for key, at in fires]
        [rows] = self._table.write(writes, [_READ], values)
        found = {row["fire_key"]: rows_in(row) for row in rows}
        same = poller.row_loader.mean_the_same
        changed = {key: found[key] for key in keys if not same(found[key], loaded[key].rows)}
        poller.apply_rows(changed, loaded)
        current = {key: task for key, task in tasks.items() if key not in changed}
        return {_Fire(row["fire_key"], row["at"]): row for row in rows}, current

    def _answer(self, claim: _Claim, row: Row, current: Task | None, finder: str) -> None:
        fire = claim.fire
        is_mine = row["holder"] == self._holder and not row["finished"]
        is_current = current is claim.request.task or current == claim.request.task
        if is_mine and is_current and not self._stopping:
            self._grant(claim)
            return
        if is_mine:
            self._updates.freed.add(fire)
        elif row["holder"] == finder:
            self._on_lost(*fire)
        if row["key"] is not None and not (is_current and row["finished"]):
            self._offer_again_later(fire.key)  # its holder may free it, or die
        claim.done([ClaimResult("taken")])


def _is_still_owed(run: Run) -> bool:
    """Whether a fire was skipped for a reason that passes, so that its job must not be lost."""
    if run.status != "skipped" or run.skip_reason not in _PUT_OFF_REASONS:
        return False
    return not (run.detail or "").startswith(KILLED_BY_HAND)
