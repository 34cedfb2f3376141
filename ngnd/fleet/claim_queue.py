"""This host's claims: those that wait for an answer, and the holds of those that it has won."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ngnd.core.fleet import ClaimRequest, ClaimResult
from ngnd.core.task import Task
from ngnd.core.timing import Instant
from ngnd.core.urls import sqlite_path
from ngnd.fleet import claims
from ngnd.fleet import statements as sql
from ngnd.fleet.exchange import Exchange, Rows
from ngnd.fleet.listener import FleetListener
from ngnd.fleet.workers import WorkerLiveness

_MAX_CLAIMS = 2000  # in one exchange

ClaimCallback = Callable[[Sequence[ClaimResult]], None]


@dataclass(slots=True)
class _ClaimCall:
    """Requests that are answered together, though that may take several exchanges."""

    requests: Sequence[ClaimRequest]
    done: ClaimCallback
    results: dict[int, ClaimResult]  # by run id


class ClaimQueue:
    """Chooses the claims of each exchange, delivers their results, and ends holds that are over.

    `runs_inside` says whether a task runs inside this process, and so dies with it.
    """

    def __init__(
        self, url: str, check_interval_s: float, runs_inside: Callable[[Task], bool]
    ) -> None:
        path = sqlite_path(url)
        self._liveness = WorkerLiveness(path and f"{os.path.abspath(path)}-workers")
        self._check_interval_s = check_interval_s
        self._runs_inside = runs_inside
        self._loop = asyncio.get_running_loop()
        self._calls: list[_ClaimCall] = []
        self._sent: list[tuple[_ClaimCall, ClaimRequest]] = []
        self._held_ids: set[int] = set()  # runs whose claim was won, or is waiting
        self._inherited_ids: set[int] = set()  # runs that were open before a restart
        self._killed_ids: set[int] = set()
        self._other_workers: list[str] = []  # those that held a fire at the last exchange
        self._check_holds_at = 0.0  # by time.monotonic

    @property
    def has_requests(self) -> bool:
        return bool(self._calls)

    @property
    def has_holds(self) -> bool:
        return bool(self._held_ids)

    @property
    def has_work(self) -> bool:
        return bool(self._calls or self._dead_workers())

    # Requests

    def add(self, requests: Sequence[ClaimRequest], done: ClaimCallback) -> None:
        self._calls.append(_ClaimCall(requests, done, {}))

    def refuse(
        self, requests: Sequence[ClaimRequest], done: ClaimCallback, refusal: ClaimResult
    ) -> None:
        """In place of `add`: give each request this result, without asking the database."""
        self._loop.call_soon(self._refuse, _ClaimCall(requests, done, {}), refusal)

    def refuse_all(self, refusal: ClaimResult) -> None:
        """Give this result to each request that has none yet."""
        calls, self._calls = self._calls, []
        for call in calls:
            self._loop.call_soon(self._refuse, call, refusal)

    def _refuse(self, call: _ClaimCall, refusal: ClaimResult) -> None:
        for request in call.requests:
            if request.run_id not in call.results and not request.is_renewal:
                self._held_ids.discard(request.run_id)
        call.done([call.results.get(request.run_id, refusal) for request in call.requests])

    # Holds

    def inherit(self, fire_ids: Iterable[int]) -> None:
        """Keep the holds that an earlier process of this host had for these fires."""
        self._inherited_ids = set(fire_ids)
        self._held_ids |= self._inherited_ids
        self.check_holds_soon()

    def release(self, fire_id: int) -> None:
        """The fire's outcome is on its way, and will end its hold."""
        self._held_ids.discard(fire_id)

    def stop_waiting(self, fire_id: int) -> None:
        """Give up the hold of a fire that was told to wait, if it has one."""
        if fire_id in self._held_ids:
            self._held_ids.discard(fire_id)
            self.check_holds_soon()

    def check_holds_soon(self) -> None:
        """Have the next exchange end the abandoned holds."""
        self._check_holds_at = 0

    # One exchange

    def end_expired_holds(self, exchange: Exchange) -> None:
        """End the holds of any host that have run out, or whose process is known to be dead."""
        exchange.writes.append(sql.EXPIRE)
        exchange.reads["workers"] = sql.WORKERS
        if dead := self._dead_workers():
            exchange.values["dead_workers"] = dead
            exchange.writes.append(sql.END_DEAD_WORKERS)

    def end_abandoned_holds(self, exchange: Exchange, ended_ids: Callable[[], list[int]]) -> None:
        """Now and then, end the holds that this host has only in the database.

        `ended_ids` gives the fires whose outcomes have yet to be sent, which keep theirs.
        """
        now = time.monotonic()
        if now >= self._check_holds_at:
            self._check_holds_at = now + self._check_interval_s
            requested = [request.run_id for call in self._calls for request in call.requests]
            exchange.values["held"] = [*self._held_ids, *requested, *ended_ids()]
            exchange.writes.append(sql.END_ABANDONED)

    def add_to(self, exchange: Exchange, *, defer: bool) -> list[ClaimRequest]:
        """Add the next claims, unless told to `defer` them. Returns those that were added."""
        exchange.reads["kills"] = sql.KILLS
        self._sent = [] if defer else self._next_claims()
        requests = [request for _, request in self._sent]
        self._add_claims(exchange, requests)
        return requests

    def finish(self, rows: Rows, database_now: Instant, listener: FleetListener) -> None:
        self._other_workers = [row["worker"] for row in rows["workers"]]
        self._answer(rows, database_now)
        to_kill = {row["run_id"] for row in rows["kills"]} & self._held_ids
        for fire_id in to_kill - self._killed_ids:
            self._loop.call_soon(listener.kill_requested, fire_id)
        self._killed_ids = to_kill

    def _next_claims(self) -> list[tuple[_ClaimCall, ClaimRequest]]:
        """The oldest unanswered requests, with at most one for each task and each lock."""
        batch = []
        keys: set[str] = set()
        locks: set[str] = set()
        for call in self._calls:
            for request in call.requests:
                if request.run_id in call.results:
                    continue
                task = request.task
                if task.key not in keys and locks.isdisjoint(task.exclusive):
                    batch.append((call, request))
                keys.add(task.key)
                locks.update(task.exclusive)
                if len(batch) == _MAX_CLAIMS:
                    return batch
        return batch

    def _dead_workers(self) -> list[str]:
        return [worker for worker in self._other_workers if self._liveness.is_known_dead(worker)]

    def _add_claims(self, exchange: Exchange, requests: Sequence[ClaimRequest]) -> None:
        if renewals := [claims.renewal_row(request) for request in requests if request.is_renewal]:
            exchange.values["renewals"] = renewals
            exchange.writes.append(sql.RENEW)
            exchange.reads["renewed"] = sql.RENEWED
        rows = [
            claims.claim_row(request, inherited=request.run_id in self._inherited_ids)
            | ({"worker": self._liveness.own_name} if self._runs_inside(request.task) else {})
            for request in requests
            if not request.is_renewal
        ]
        if rows:
            exchange.values["claims"] = rows
            exchange.writes += sql.CLAIM
            if any("replaces" in row for row in rows):
                exchange.writes.append(sql.REPLACE)
            if any("follows" in row for row in rows):
                exchange.writes.append(sql.MARK_FOLLOWER_BEGAN)
            exchange.reads["claimed"] = sql.CLAIM_RESULTS

    def _answer(self, rows: Rows, database_now: Instant) -> None:
        answers = (*rows.get("claimed", ()), *rows.get("renewed", ()))
        row_by_key = {row["key"]: row for row in answers}
        sent, self._sent = self._sent, []
        for call, request in sent:
            row = row_by_key.get(request.task.key)
            if request.is_renewal:  # it stays held until it is released
                result = claims.renewal_result(request, row)
            else:
                result = claims.claim_result(request, row, database_now)
                if result.kind in ("won", "wait"):
                    self._held_ids.add(request.run_id)
                else:
                    self._held_ids.discard(request.run_id)
            call.results[request.run_id] = result
        for call in [call for call in self._calls if len(call.results) == len(call.requests)]:
            self._calls.remove(call)
            results = [call.results[request.run_id] for request in call.requests]
            self._loop.call_soon(call.done, results)
