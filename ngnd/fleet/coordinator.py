"""The coordinator that uses a shared database.

One asyncio task makes all the round trips, which are called exchanges. Each sends what has gathered
since the last, outcomes first and then claims. It brings back the claims' results, and what other
hosts have changed. Each part adds its statements in `add_to`, and takes its rows in `finish`.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ngnd import __version__
from ngnd.core.chains import UpstreamFire
from ngnd.core.faults import Fault
from ngnd.core.fleet import ClaimRequest, ClaimResult, SharedTaskState
from ngnd.core.run import UNCLAIMED, Outcome, Pause, Run
from ngnd.core.settings import Retention
from ngnd.core.task import Task
from ngnd.core.timing import Instant, Millis
from ngnd.fleet import claims, upstream
from ngnd.fleet import statements as sql
from ngnd.fleet.async_connection import AsyncConnection
from ngnd.fleet.claim_queue import ClaimQueue
from ngnd.fleet.connections import CoordinatorError
from ngnd.fleet.exchange import Exchange, Rows
from ngnd.fleet.faults import SharedFaultReader
from ngnd.fleet.intervals import FleetIntervals
from ngnd.fleet.job_locks import LockCallback, SharedLocks
from ngnd.fleet.keys import KeyCallback, SharedKeys
from ngnd.fleet.listener import FleetListener
from ngnd.fleet.pruning import FleetPruner
from ngnd.fleet.remote_changes import RemoteChanges
from ngnd.fleet.updates import PendingUpdates
from ngnd.system import clock

log = logging.getLogger("ngnd")

_MAX_UPSTREAM_READS = 2000  # in one exchange
_STAGGER_MS = 100  # between one host's claim to a fire and the next host's
_MAX_STAGGER_STEPS = 4
_MAX_CLOCK_SKEW_MS = 10_000
_SERIAL_JUMP = 1 << 32  # at a start, to get past an earlier process's exchanges still in transit


class _Outage(NamedTuple):
    """A series of failed exchanges."""

    since: float  # by time.monotonic
    error: str  # the latest


class DatabaseCoordinator:
    """Makes a scheduler's exchanges with the database that it shares, and waits out outages.

    Make it on the running loop. It refuses a bad URL, but does not wait for the database. Its
    owner replaces `listener`, to learn what other hosts do.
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
        self.listener = FleetListener()
        self.hosts_of: Callable[[str], Sequence[str]] = lambda key: ()  # a task's `hosts`
        # Whether a task runs inside this process, and so dies with it.
        self.runs_inside: Callable[[Task], bool] = lambda task: False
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
        }
        self._claims = ClaimQueue(url, intervals.heartbeat_s, lambda task: self.runs_inside(task))
        self._remote = RemoteChanges(self._member)
        self._upstream_reads: list[upstream.UpstreamRead] = []
        self._reported_healthy = False
        self._last_fires: dict[str, Instant] = {}  # by task
        self._outage: _Outage | None = None
        self._clock_skew_ms = 0
        self._wake = asyncio.Event()
        self.keys = SharedKeys(self._wake.set, intervals.job_wait_s, self._no_answer_message)
        self._locks = SharedLocks(self._wake.set, intervals.job_wait_s, self._no_answer_message)
        self._faults = SharedFaultReader(self._remote.is_reporter)
        self._outdated_keys: set[str] = set()  # their states are read again once updates are sent
        self._extras: list[tuple[Exchange, asyncio.Future[Rows]]] = []
        self._idle = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._task = self._loop.create_task(self._run())

    # For the engine

    def delay(self, key: str, scheduled_for: Instant) -> Millis:
        live_members = self._remote.live_members
        if len(live_members) < 2 or self._outage:
            return 0
        period_ms = scheduled_for - self._last_fires.get(key, 0)
        self._last_fires[key] = scheduled_for
        # The longest delay is half the period, or a fast task's fire would meet its next one.
        step_ms = max(0, min(_STAGGER_MS, period_ms // (2 * _MAX_STAGGER_STEPS)))
        hosts = self.hosts_of(key)
        members = [member for member, host in live_members.items() if host.matches(hosts)]
        rank = claims.rank(self._member, members, key, scheduled_for)
        return min(rank, _MAX_STAGGER_STEPS) * step_ms

    def claim(
        self, requests: Sequence[ClaimRequest], done: Callable[[Sequence[ClaimResult]], None]
    ) -> None:
        if self._grace_expired() or self._task.done():
            self._claims.refuse(requests, done, self._refusal())
        else:
            self._claims.add(requests, done)
            self._wake.set()

    def release(self, task: Task, run: Run, outcome: Outcome) -> None:
        self._claims.release(run.fire_id)
        self._updates.add_end(run, outcome.tail)
        self._wake.set()

    def report_skipped(self, task: Task, run: Run) -> None:
        self._claims.stop_waiting(run.id)
        if run.request.is_quiet:  # followers would take it for one of the task's own fires
            self._faults.read_again([task.key])
            if task.hosts and run.trigger == "after":  # or it would run at this host's next start
                self._updates.withdraw_offer(run)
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
        """Have the listener told the shared state of a task that has just been loaded."""
        self._faults.read_again([task.key])
        if task.hosts:
            self.read_offers()
        self._wake.set()

    def read_offers(self) -> None:
        """Have the listener told again of each offer that no host has taken up."""
        self._remote.read_offers_again()
        self._wake.set()

    async def send(self, statements: Exchange) -> Rows:
        """Have some statements go with an exchange, as often as it takes to get an answer."""
        answer: asyncio.Future[Rows] = self._loop.create_future()
        self._extras.append((statements, answer))
        self._wake.set()
        return await answer

    def resume(self, open_run_ids: Iterable[int]) -> None:
        """Keep the holds of these runs after a restart, and give up this host's other holds."""
        self._claims.inherit(open_run_ids)
        self._parameters["resumed"] = 1
        self._locks.resume()
        self._remote.resume()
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
        self._claims.check_holds_soon()
        self._idle.clear()
        self._wake.set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0 if self._grace_expired() else self._intervals.timeout_s):
                await self._idle.wait()

    def close(self) -> None:
        self._task.cancel()
        self._claims.refuse_all(self._refusal())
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
            is_busy = self._claims.has_holds or self._updates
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
        self._claims.check_holds_soon()
        if is_first:
            log.warning("the coordinator cannot be reached: %s", error)
        if not self._grace_expired():
            return 0 if is_first else self._intervals.reconnect_grace_s / 10
        self._claims.refuse_all(self._refusal())
        self._reported_healthy = False
        self._loop.call_soon(self.listener.health_changed, str(error))
        self._idle.set()
        return self._intervals.busy_heartbeat_s

    def _record_success(self, database_now: Instant) -> None:
        if self._outage:
            log.warning("the coordinator answers again")
            self._loop.call_soon(self.listener.outage_ended)
        if not self._reported_healthy:
            self._reported_healthy = True
            self._loop.call_soon(self.listener.health_changed, None)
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

    def _refusal(self) -> ClaimResult:
        state = f"cannot be reached: {self._outage.error}" if self._outage else "is closed"
        return ClaimResult("unreachable", UNCLAIMED, f"the coordinator {state}")

    # One exchange

    async def _exchange(self) -> bool:
        """Returns whether there is more to send at once."""
        if not self._parameters["serial"]:
            rows = await self._connection.exchange([], {"last": sql.LAST_SERIAL}, self._parameters)
            self._parameters["serial"] = rows["last"][0]["serial"] + _SERIAL_JUMP
        self._parameters["serial"] += 1

        exchange = Exchange(
            [sql.TAKE_TURN, sql.CHECK_IN], {"clock": sql.CLOCK}, dict(self._parameters)
        )
        updates = self._updates.add_to(
            exchange, clock.now(), defer_ranges=self._claims.has_requests
        )
        self._claims.end_expired_holds(exchange)
        self._remote.add_to(exchange)
        self._claims.end_abandoned_holds(exchange, self._updates.ended_run_ids)
        if "ranges" in exchange.values:  # after the holds that gave up have been ended
            exchange.writes.append(sql.MARK_DROPPED)
        self._locks.add_to(exchange)
        self.keys.add_to(exchange)
        # Claims wait for all outcomes, or one could be blocked by a run of ours that has ended.
        requests = self._claims.add_to(exchange, defer=updates.ends_left)
        if all(request.is_renewal for request in requests):  # pruning would delay a new claim
            self.pruner.add_to(exchange)
        reads = [] if updates.ends_left else self._upstream_reads[:_MAX_UPSTREAM_READS]
        if reads:
            exchange.values["upstream"] = upstream.read_rows(reads)
            exchange.reads["upstream"] = upstream.READ_UPSTREAM
        self._faults.add_to(exchange, defer=bool(requests) or not self._parameters["resumed"])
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
        self._remote.finish(rows, self.listener, self._updates.pause_keys())
        self._apply_shared_states(self._faults.finish(rows))
        self._faults.read_again(updates.keys)
        self._locks.finish(rows)
        self.keys.finish(rows)
        if extra and not (answer := self._extras.pop(0)[1]).cancelled():
            answer.set_result(rows)
        self._claims.finish(rows, database_now, self.listener)
        del self._upstream_reads[: len(reads)]
        answers = upstream.fires_by_read(rows.get("upstream", ()), len(reads))
        for read, fires in zip(reads, answers, strict=True):
            self._loop.call_soon(read.done, fires)
        waiting = self._upstream_reads or self._remote.has_work or self._extras
        reads_faults = self._faults.has_work and self._parameters["resumed"]
        if reads_faults or self.keys.has_work or self._locks.has_work:
            return True
        return more_updates or bool(self.pruner.stage or waiting or self._claims.has_work)

    def _apply_shared_states(self, states: Sequence[SharedTaskState]) -> None:
        def apply() -> None:
            unsent = self._updates.unsent_keys()
            for state in states:
                if state.key in unsent:  # it would undo what has happened here since
                    self._outdated_keys.add(state.key)
                else:
                    self.listener.shared_state_read(state)

        if states:
            self._loop.call_soon(apply)
        if self._outdated_keys:
            unsent = self._updates.unsent_keys()
            self._faults.read_again(self._outdated_keys - unsent)
            self._outdated_keys &= unsent


def _scheduler_id(state_dir: str | None) -> str:
    """What tells this scheduler from others on its host. It is kept in `state_dir`, if any."""
    new_id = os.urandom(6).hex()
    if state_dir is None:
        return new_id
    path = os.path.join(state_dir, "fleet.id")
    with contextlib.suppress(FileExistsError):
        os.symlink(new_id, path)  # unlike a file, it is never half written, even on a full disk
    return os.readlink(path)
