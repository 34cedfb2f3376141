"""The coordinator that uses a shared database.

One asyncio task makes all the round trips, which are called exchanges. Each sends what has gathered
since the last, outcomes first and then claims. It brings back the claims' results, and what other
hosts have changed.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ngnd import __version__
from ngnd.core.chains import UpstreamFire
from ngnd.core.faults import Fault
from ngnd.core.fleet import ClaimRequest, ClaimResult, OfferedFire, SharedTaskState
from ngnd.core.hosts import Host
from ngnd.core.run import UNCLAIMED, Outcome, Pause, Run
from ngnd.core.settings import Retention
from ngnd.core.task import Task
from ngnd.core.timing import Instant, Millis
from ngnd.core.urls import sqlite_path
from ngnd.fleet import claims, offers, upstream, workers
from ngnd.fleet import statements as sql
from ngnd.fleet.async_connection import AsyncConnection
from ngnd.fleet.connections import CoordinatorError, Row
from ngnd.fleet.exchange import Exchange, Rows
from ngnd.fleet.faults import SharedFaultReader
from ngnd.fleet.intervals import FleetIntervals
from ngnd.fleet.job_locks import LockCallback, SharedLocks
from ngnd.fleet.keys import KeyCallback, SharedKeys
from ngnd.fleet.pruning import FleetPruner
from ngnd.fleet.updates import PendingUpdates
from ngnd.system import clock

log = logging.getLogger("ngnd")

_MAX_CLAIMS = 2000  # in one exchange
_STAGGER_MS = 100  # between one host's claim to a fire and the next host's
_MAX_STAGGER_STEPS = 4
_MAX_CLOCK_SKEW_MS = 10_000
_SERIAL_JUMP = 1 << 32  # at a start, to get past an earlier process's exchanges still in transit

_READS = {
    "clock": sql.CLOCK,
    "members": sql.MEMBERS,
    "kills": sql.KILLS,
    "pauses": sql.PAUSES,
    "task_states": sql.TASK_STATES,
    "lost": sql.LOST,
    "offers": offers.READ_OFFERS,
    "workers": sql.WORKERS,
}


@dataclass(slots=True)
class _ClaimCall:
    """One call of `claim`, whose requests may take several exchanges to answer."""

    requests: Sequence[ClaimRequest]
    done: Callable[[Sequence[ClaimResult]], None]
    results: dict[int, ClaimResult]  # by run id


class _Outage(NamedTuple):
    """A series of failed exchanges."""

    since: float  # by time.monotonic
    error: str  # the latest


class DatabaseCoordinator:
    """Decides which of the schedulers that share a database runs each fire.

    Make it on the running loop. It refuses a bad URL, but does not wait for the database. Its
    owner replaces the `on_` callbacks, to learn what other hosts do.
    """

    def __init__(
        self,
        url: str,
        *,
        host: str,
        state_dir: str | None,
        labels: Sequence[str] = (),
        retention: Retention | None = None,
        intervals: FleetIntervals | None = None,
    ) -> None:
        self.on_kill: Callable[[int], object] = lambda run_id: None
        self.on_pause: Callable[[str, Pause | None], object] = lambda key, pause: None
        self.on_task_state: Callable[[str, int, Instant | None], object] = (
            lambda key, failures, last_success_at: None
        )
        self.on_lost: Callable[[str, str, int], object] = lambda key, details, failures: None
        self.on_fire_lost: Callable[[str, Instant], object] = lambda key, fire: None
        self.on_health_error: Callable[[str | None], object] = lambda error: None
        self.on_reachable: Callable[[], object] = lambda: None  # after an outage
        self.on_hosts: Callable[[Sequence[Host]], object] = lambda hosts: None  # the live ones
        self.on_shared_state: Callable[[SharedTaskState], object] = lambda state: None
        self.on_offer: Callable[[OfferedFire], object] = lambda offer: None
        self.hosts_of: Callable[[str], Sequence[str]] = lambda key: ()  # a task's `hosts`
        # Whether a task runs inside this process, and so dies with it.
        self.runs_inside: Callable[[Task], bool] = lambda task: False
        path = sqlite_path(url)
        self._liveness = workers.WorkerLiveness(path and f"{os.path.abspath(path)}-workers")
        self._other_workers: list[str] = []  # those that held a fire at the last exchange
        self._intervals = intervals = intervals or FleetIntervals()
        self._connection = AsyncConnection(url, intervals.timeout_s)
        self._updates = PendingUpdates(state_dir, settle_ms=round(intervals.settle_s * 1000))
        self.pruner = FleetPruner(retention or Retention(), intervals.prune_s)
        self._member = f"{host}/{_scheduler_id(state_dir)}"
        self._parameters: dict[str, Any] = {  # sent with every exchange
            "member": self._member,
            "process": os.urandom(8).hex(),
            "host": host,
            "labels": list(labels),
            "version": __version__,
            "stopped": 0,
            "serial": 0,
            "resumed": 0,  # until `resume`, an earlier process's holds are left alone
            "silent_after_ms": round(intervals.silent_after_s * 1000),
            "pause_turn": 0,  # changes up to these turns have been read
            "task_state_turn": 0,
            "offer_turn": 0,
        }
        self._calls: list[_ClaimCall] = []
        self._upstream_reads: list[upstream.UpstreamRead] = []
        self._held_ids: set[int] = set()  # runs whose claim was won, or is waiting
        self._inherited_ids: set[int] = set()  # runs that were open before a restart
        self._killed_ids: set[int] = set()
        self._lost_runs: list[Row] = []  # the latest rows of sql.LOST
        self._reported_healthy = False
        self._live_members: dict[str, Host] = {}
        self._announced_hosts: list[Host] | None = None
        self._last_fires: dict[str, Instant] = {}  # by task
        self._outage: _Outage | None = None
        self._clock_skew_ms = 0
        self._check_holds_at = 0.0  # by time.monotonic; 0 means in the next exchange
        self._wake = asyncio.Event()
        self.keys = SharedKeys(self._wake.set, intervals.job_wait_s, self._no_answer_message)
        self._locks = SharedLocks(self._wake.set, intervals.job_wait_s, self._no_answer_message)
        self._faults = SharedFaultReader(self._is_reporter)
        self._outdated_keys: set[str] = set()  # their states are read again once updates are sent
        self._extras: list[tuple[Exchange, asyncio.Future[Rows]]] = []
        self._idle = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._task = self._loop.create_task(self._run())

    # For the engine

    def delay(self, key: str, scheduled_for: Instant) -> Millis:
        if len(self._live_members) < 2 or self._outage:
            return 0
        period_ms = scheduled_for - self._last_fires.get(key, 0)
        self._last_fires[key] = scheduled_for
        # The longest delay is half the period, or a fast task's fire would meet its next one.
        step_ms = max(0, min(_STAGGER_MS, period_ms // (2 * _MAX_STAGGER_STEPS)))
        hosts = self.hosts_of(key)
        members = [member for member, host in self._live_members.items() if host.matches(hosts)]
        rank = claims.rank(self._member, members, key, scheduled_for)
        return min(rank, _MAX_STAGGER_STEPS) * step_ms

    def claim(
        self, requests: Sequence[ClaimRequest], done: Callable[[Sequence[ClaimResult]], None]
    ) -> None:
        call = _ClaimCall(requests, done, {})
        if self._grace_expired() or self._task.done():
            self._loop.call_soon(self._refuse, call)
        else:
            self._calls.append(call)
            self._wake.set()

    def release(self, task: Task, run: Run, outcome: Outcome) -> None:
        self._held_ids.discard(run.retry_of or run.id)
        self._updates.add_end(run, outcome.tail)
        self._wake.set()

    def report_skipped(self, task: Task, run: Run) -> None:
        if run.id in self._held_ids:  # it has stopped waiting
            self._held_ids.discard(run.id)
            self._check_holds_at = 0
        if run.request.is_quiet:  # followers would take it for one of the task's own fires
            self._faults.read_again([task.key])
        else:
            self._updates.add_skipped(task, run, merge=self._outage is not None)
        self._wake.set()

    def read_upstream(
        self, follower: str, keys: Sequence[str], done: Callable[[Sequence[UpstreamFire]], None]
    ) -> None:
        self._upstream_reads.append(upstream.UpstreamRead(follower, keys, done))
        self._wake.set()

    def read_key(self, task: Task, run: Run, key: str, done: KeyCallback) -> None:
        self.keys.read(task, run, key, done)

    def write_keys(
        self,
        task: Task,
        run: Run,
        write_id: str,
        values: Mapping[str, str | None],
        done: Callable[[str | None], None],
    ) -> None:
        self.keys.write(task, run, write_id, values, lambda _value, error: done(error))

    def take_lock(self, run: Run, name: str, wait: Millis | None, done: LockCallback) -> None:
        self._locks.take(run, name, wait, done)

    def restore_lock(self, run: Run, name: str) -> None:
        self._locks.restore(run, name)

    def release_lock(self, run: Run, name: str) -> None:
        self._locks.release(run, name)

    def offer(self, run: Run) -> None:
        self._updates.add_offer(run)
        self._wake.set()

    def acknowledge(self, key: str, faults: Sequence[Fault]) -> None:
        for fault in faults:
            self._updates.add_ack(key, fault)
        self._wake.set()

    # For the scheduler

    def read_task(self, task: Task) -> None:
        """Have `on_shared_state` told of a task that has just been loaded."""
        self._faults.read_again([task.key])
        if task.hosts:
            self.read_offers()
        self._wake.set()

    def read_offers(self) -> None:
        """Have `on_offer` told again of each offer that no host has taken up."""
        self._parameters["offer_turn"] = 0
        self._wake.set()

    async def send(self, statements: Exchange) -> Rows:
        """Have some statements go with an exchange, as often as it takes to get an answer."""
        answer: asyncio.Future[Rows] = self._loop.create_future()
        self._extras.append((statements, answer))
        self._wake.set()
        return await answer

    def resume(self, open_run_ids: Iterable[int]) -> None:
        """Keep the holds of these runs after a restart, and give up this host's other holds."""
        self._inherited_ids = set(open_run_ids)
        self._held_ids |= self._inherited_ids
        self._check_holds_at = 0
        self._parameters["resumed"] = 1
        self._locks.resume()
        # Read the states again: those that came before the tasks were loaded were ignored.
        self._parameters["task_state_turn"] = 0
        self._wake.set()

    def pause(self, key: str, pause: Pause | None) -> None:
        self._updates.add_pause(key, pause, clock.now())
        self._wake.set()

    def health_errors(self) -> list[str]:
        if self._outage:
            error = self._outage.error
            return [f"the coordinator cannot be reached, so no shared fire can start: {error}"]
        if abs(self._clock_skew_ms) > _MAX_CLOCK_SKEW_MS:
            skew_s = self._clock_skew_ms / 1000
            return [f"this host's clock is {skew_s:+.0f} s from the coordinator's"]
        return []

    async def flush(self, *, leaving: bool = True) -> None:
        """Send all pending updates, if that can be done soon. `leaving` marks the host stopped."""
        self._parameters["stopped"] = int(leaving)
        self._check_holds_at = 0
        self._idle.clear()
        self._wake.set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0 if self._grace_expired() else self._intervals.timeout_s):
                await self._idle.wait()

    def close(self) -> None:
        self._task.cancel()
        self._refuse_all()
        self._connection.close()
        self._updates.close()

    # The loop, and outages

    async def _run(self) -> None:
        while True:
            self._wake.clear()
            started = time.monotonic()
            try:
                has_more = await self._exchange()
            except Exception as error:
                await asyncio.sleep(self._record_failure(error, started))
                continue
            if has_more or self._wake.is_set():
                continue
            self._idle.set()
            is_busy = self._held_ids or self._updates
            wait_s = self._intervals.busy_heartbeat_s if is_busy else self._intervals.heartbeat_s
            timer = self._loop.call_later(wait_s, self._wake.set)
            await self._wake.wait()
            timer.cancel()

    def _record_failure(self, error: Exception, started: float) -> float:
        """Returns how many seconds to wait before the next exchange."""
        if not isinstance(error, CoordinatorError):
            log.exception("the coordinator failed")
        is_first = self._outage is None
        self._outage = _Outage(self._outage.since if self._outage else started, str(error))
        self._check_holds_at = 0
        if is_first:
            log.warning("the coordinator cannot be reached: %s", error)
        if not self._grace_expired():
            return 0 if is_first else self._intervals.reconnect_grace_s / 10
        self._refuse_all()
        self._reported_healthy = False
        self._loop.call_soon(self.on_health_error, str(error))
        self._idle.set()
        return self._intervals.busy_heartbeat_s

    def _record_success(self, database_now: Instant) -> None:
        if self._outage:
            log.warning("the coordinator answers again")
            self._loop.call_soon(self.on_reachable)
        if not self._reported_healthy:
            self._reported_healthy = True
            self._loop.call_soon(self.on_health_error, None)
        self._outage = None
        self._clock_skew_ms = clock.now() - database_now

    def _grace_expired(self) -> bool:
        """Whether an outage has lasted so long that claims no longer wait for its end."""
        if self._outage is None:
            return False
        return time.monotonic() - self._outage.since >= self._intervals.reconnect_grace_s

    def _no_answer_message(self) -> str:
        cause = f": {self._outage.error}" if self._outage else ""
        return f"the coordinator did not answer in {self._intervals.job_wait_s:g} s{cause}"

    def _refuse_all(self) -> None:
        calls, self._calls = self._calls, []
        for call in calls:
            self._loop.call_soon(self._refuse, call)

    def _refuse(self, call: _ClaimCall) -> None:
        """Answer `unreachable` to each request that has no result yet."""
        state = f"cannot be reached: {self._outage.error}" if self._outage else "is closed"
        refusal = ClaimResult("unreachable", UNCLAIMED, f"the coordinator {state}")
        for request in call.requests:
            if request.run_id not in call.results and not request.is_renewal:
                self._held_ids.discard(request.run_id)
        call.done([call.results.get(request.run_id, refusal) for request in call.requests])

    # One exchange

    async def _exchange(self) -> bool:
        """Returns whether there is more to send at once."""
        if not self._parameters["serial"]:
            rows = await self._connection.exchange([], {"last": sql.LAST_SERIAL}, self._parameters)
            self._parameters["serial"] = rows["last"][0]["serial"] + _SERIAL_JUMP
        self._parameters["serial"] += 1

        exchange = Exchange([sql.TAKE_TURN, sql.CHECK_IN], dict(_READS), dict(self._parameters))
        updates = self._updates.add_to(exchange, clock.now(), defer_ranges=bool(self._calls))
        self._add_upkeep(exchange)
        if "ranges" in exchange.values:  # after the upkeep, which ends the holds that gave up
            exchange.writes.append(sql.MARK_DROPPED)
        self._locks.add_to(exchange)
        self.keys.add_to(exchange)
        # Claims wait for all outcomes, or one could be blocked by a run of ours that has ended.
        batch = [] if updates.ends_left else self._next_claims()
        self._add_claims(exchange, [request for _, request in batch])
        if all(request.is_renewal for _, request in batch):  # pruning would delay a new claim
            self.pruner.add_to(exchange)
        reads = [] if updates.ends_left else self._upstream_reads[:_MAX_CLAIMS]
        if reads:
            exchange.values["upstream"] = upstream.read_rows(reads)
            exchange.reads["upstream"] = upstream.READ_UPSTREAM
        self._faults.add_to(exchange, defer=bool(batch) or not self._parameters["resumed"])
        if extra := (self._extras[0][0] if self._extras else None):
            exchange.writes += extra.writes
            exchange.reads |= extra.reads
            exchange.values |= extra.values

        rows = await self._connection.exchange(exchange.writes, exchange.reads, exchange.values)

        database_now = rows["clock"][0]["now"]
        self._record_success(database_now)
        if "pruning" in rows:
            self.pruner.advance(rows["pruning"])
        more_updates = self._updates.acknowledge(updates, rows.get("coverage", ()), database_now)
        self._apply_remote_changes(rows)
        self._apply_offers(rows["offers"])
        self._apply_shared_states(self._faults.finish(rows))
        self._faults.read_again(updates.keys)
        self._locks.finish(rows)
        self.keys.finish(rows)
        if extra and not (answer := self._extras.pop(0)[1]).cancelled():
            answer.set_result(rows)
        self._answer(batch, [*rows.get("claimed", ()), *rows.get("renewed", ())], database_now)
        self._apply_kills(rows["kills"])
        del self._upstream_reads[: len(reads)]
        answers = upstream.fires_by_read(rows.get("upstream", ()), len(reads))
        for read, fires in zip(reads, answers, strict=True):
            self._loop.call_soon(read.done, fires)
        waiting = self._calls or self._upstream_reads or self._lost_runs or self._extras
        reads_faults = self._faults.has_work and self._parameters["resumed"]
        if reads_faults or self.keys.has_work or self._locks.has_work:
            return True
        return more_updates or bool(self.pruner.stage or waiting or self._dead_workers())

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

    def _add_upkeep(self, exchange: Exchange) -> None:
        """End the holds that have expired or that this host no longer has, and count lost runs."""
        exchange.writes.append(sql.EXPIRE)
        if dead := self._dead_workers():
            exchange.values["dead_workers"] = dead
            exchange.writes.append(sql.END_DEAD_WORKERS)
        if self._lost_runs:
            exchange.values["reported"] = [row for row in self._lost_runs if row["teller"]]
            exchange.writes += [sql.MARK_LOST_REPORTED, *sql.TAKE_LOST]
        now = time.monotonic()
        if now >= self._check_holds_at:
            self._check_holds_at = now + self._intervals.heartbeat_s
            requested = [request.run_id for call in self._calls for request in call.requests]
            exchange.values["held"] = [*self._held_ids, *requested, *self._updates.ended_run_ids()]
            exchange.writes.append(sql.END_ABANDONED)

    def _dead_workers(self) -> list[str]:
        return [worker for worker in self._other_workers if self._liveness.is_known_dead(worker)]

    def _add_claims(self, exchange: Exchange, requests: Sequence[ClaimRequest]) -> None:
        if renewals := [claims.renewal_row(request) for request in requests if request.is_renewal]:
            exchange.values["renewals"] = renewals
            exchange.writes.append(sql.RENEW)
            exchange.reads["renewed"] = sql.RENEWED
        rows = [
            claims.claim_row(request, inherited=request.run_id in self._inherited_ids)
            | ({"worker": self._liveness.own_name} if self.runs_inside(request.task) else {})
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

    def _answer(
        self,
        batch: Iterable[tuple[_ClaimCall, ClaimRequest]],
        rows: Iterable[Row],
        database_now: Instant,
    ) -> None:
        row_by_key = {row["key"]: row for row in rows}
        for call, request in batch:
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

    def _apply_remote_changes(self, rows: Mapping[str, list[Row]]) -> None:
        parameters, call_soon = self._parameters, self._loop.call_soon
        self._live_members = {
            row["member"]: Host(row["host"], tuple(json.loads(row["labels"])))
            for row in rows["members"]
        }
        if (hosts := list(self._live_members.values())) != self._announced_hosts:
            self._announced_hosts = hosts
            call_soon(self.on_hosts, hosts)
        self._other_workers = [row["worker"] for row in rows["workers"]]
        changed_here = self._updates.pause_keys()
        for row in rows["pauses"]:
            parameters["pause_turn"] = max(parameters["pause_turn"], row["turn"])
            if row["key"] not in changed_here:
                pause = Pause(row["since"], row["until"], row["reason"]) if row["since"] else None
                call_soon(self.on_pause, row["key"], pause)
        # Lost runs come first, or their failures would pass for ones that another host reported.
        self._lost_runs = rows["lost"] if parameters["resumed"] else []
        for row in self._lost_runs:
            if row["teller"]:
                details = f"run {row['run_id']} on {row['host']}: {row['detail']}"
                call_soon(self.on_lost, row["key"], details, row["failures"])
                call_soon(self.on_fire_lost, row["key"], row["at"])
        for row in rows["task_states"]:
            parameters["task_state_turn"] = max(parameters["task_state_turn"], row["turn"])
            call_soon(self.on_task_state, row["key"], row["failures"], row["last_success_at"])

    def _apply_offers(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self._parameters["offer_turn"] = max(self._parameters["offer_turn"], row["turn"])
            self._loop.call_soon(self.on_offer, offers.decode_offer(row))

    def _apply_shared_states(self, states: Sequence[SharedTaskState]) -> None:
        def apply() -> None:
            unsent = self._updates.unsent_keys()
            for state in states:
                if state.key in unsent:  # it would undo what has happened here since
                    self._outdated_keys.add(state.key)
                else:
                    self.on_shared_state(state)

        if states:
            self._loop.call_soon(apply)
        if self._outdated_keys:
            unsent = self._updates.unsent_keys()
            self._faults.read_again(self._outdated_keys - unsent)
            self._outdated_keys &= unsent

    def _is_reporter(self, member: str) -> bool:
        """The host that dropped a fire alerts on it, or else the first live host."""
        if member not in self._live_members:
            member = min(self._live_members, default=self._member)
        return member == self._member

    def _apply_kills(self, rows: Iterable[Row]) -> None:
        to_kill = {row["run_id"] for row in rows} & self._held_ids
        for run_id in to_kill - self._killed_ids:
            self._loop.call_soon(self.on_kill, run_id)
        self._killed_ids = to_kill


def _scheduler_id(state_dir: str | None) -> str:
    """What tells this scheduler from others on its host. It is kept in `state_dir`, if any."""
    new_id = os.urandom(6).hex()
    if state_dir is None:
        return new_id
    path = os.path.join(state_dir, "fleet.id")
    with contextlib.suppress(FileExistsError):
        os.symlink(new_id, path)  # unlike a file, it is never half written, even on a full disk
    return os.readlink(path)
