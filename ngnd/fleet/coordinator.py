"""The engine's `Arbiter`, over a shared database.

One task does all the talking. Each exchange is one round trip that carries whatever has gathered
since the last: outcomes, then bids, and back come the verdicts and the fleet's news.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ngnd import __version__
from ngnd.core.fleet import ClaimRequest, ClaimResult
from ngnd.core.run import UNCLAIMED, Outcome, Pause, Run
from ngnd.core.settings import Retention
from ngnd.core.task import Task
from ngnd.core.timing import Instant, Millis
from ngnd.fleet import bids as bidding
from ngnd.fleet import statements as sql
from ngnd.fleet.line import Line
from ngnd.fleet.links import LinkError, Row
from ngnd.fleet.mail import Mail, Parcel
from ngnd.fleet.pace import Pace
from ngnd.fleet.pruning import Pruning
from ngnd.system import clock

log = logging.getLogger("ngnd")

MAX_BIDS = 2000  # in one exchange
STEP = 100  # ms between one host's bid for a fire and the next host's
MAX_SKEW = 10_000


@dataclass(slots=True)
class _Asking:
    bids: Sequence[ClaimRequest]
    done: Callable[[Sequence[ClaimResult]], None]
    verdicts: dict[int, ClaimResult]  # by run id


class DatabaseCoordinator:
    def __init__(
        self, url: str, *, host: str, state: str | None, retention: Retention, pace: Pace
    ) -> None:
        self.on_kill: Callable[[int], object] = lambda run_id: None
        self.on_pause: Callable[[str, Pause | None], object] = lambda key, pause: None
        self.on_task_state: Callable[[str, int, Instant | None], object] = lambda *task_state: None
        self.on_lost: Callable[[str, str, int], object] = lambda key, why, failures: None
        self.on_health_error: Callable[[str | None], object] = lambda text: None
        self._pace = pace
        self._line = Line(url, pace.patience)
        self._mail = Mail(state, settle=round(pace.settle * 1000))
        self._member = f"{host}/{_identity(state)}"
        self._values: dict[str, Any] = {
            "member": self._member,
            "process": os.urandom(8).hex(),
            "host": host,
            "version": __version__,
            "stopped": 0,
            "serial": 0,
            "resumed": 0,  # until then, an earlier process's holds are left alone
            "silence": round(pace.silence * 1000),
            "pause_turn": 0,
            "standing_turn": 0,
        }
        self._asking: list[_Asking] = []
        self._in_hand: set[int] = set()  # run ids that were won, or wait
        self._inherited: set[int] = set()
        self._killed: set[int] = set()
        self._lost: list[Row] = []  # as last heard: to be taken on, or just told of
        self._in_touch = False  # whether `on_trouble` has been told so
        self._members: list[str] = []
        self._last_fires: dict[str, Instant] = {}
        self._down: tuple[float, str] | None = None  # since when, and why
        self._skew: Millis = 0
        self._beat_at = 0.0
        self.pruning = Pruning(retention, pace.prune)
        self._wake, self._rested = asyncio.Event(), asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._task = self._loop.create_task(self._talk())

    # For the engine

    def delay(self, key: str, scheduled_for: Instant) -> Millis:
        if len(self._members) < 2 or self._down:
            return 0
        # Well inside the period, or a fast task's fire would meet its own next one.
        period = scheduled_for - self._last_fires.get(key, 0)
        self._last_fires[key] = scheduled_for
        place = min(bidding.rank(self._member, self._members, key, scheduled_for), 4)
        return place * max(0, min(STEP, period // 8))

    def claim(
        self, bids: Sequence[ClaimRequest], done: Callable[[Sequence[ClaimResult]], None]
    ) -> None:
        self._asking.append(_Asking(bids, done, {}))
        if self._given_up() or self._task.done():
            self._loop.call_soon(self._refuse, self._asking.pop())
        else:
            self._wake.set()

    def release(self, task: Task, run: Run, outcome: Outcome) -> None:
        self._in_hand.discard(run.retry_of or run.id)
        self._mail.ended(run)
        self._wake.set()

    def passed(self, task: Task, run: Run) -> None:
        if run.id in self._in_hand:  # it has given up its wait
            self._in_hand.discard(run.id)
            self._beat_at = 0
        self._mail.passed(task, run, merge=self._down is not None)
        self._wake.set()

    # For whoever assembles it

    def resume(self, open_run_ids: Iterable[int]) -> None:
        """These fires are still in hand after a restart. This host's other holds are given up."""
        self._inherited = set(open_run_ids)
        self._in_hand |= self._inherited
        self._values["resumed"], self._beat_at = 1, 0
        self._values["standing_turn"] = 0  # what came before the tasks were loaded went unheard
        self._wake.set()

    def pause(self, key: str, pause: Pause | None) -> None:
        self._mail.paused(key, pause, clock.now())
        self._wake.set()

    def health_errors(self) -> list[str]:
        if self._down:
            return [
                f"the coordinator cannot be reached, so shared fires are skipped: {self._down[1]}"
            ]
        if abs(self._skew) > MAX_SKEW:
            return [f"this host's clock is {self._skew / 1000:+.0f} s from the coordinator's"]
        return []

    async def flush(self, *, leaving: bool = True) -> None:
        """Tell the database what it has yet to hear, if that can be done soon."""
        self._values["stopped"], self._beat_at = int(leaving), 0
        self._rested.clear()
        self._wake.set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0 if self._given_up() else self._pace.patience):
                await self._rested.wait()

    def close(self) -> None:
        self._task.cancel()
        self._refuse_all()
        self._line.close()
        self._mail.close()

    # Talking

    async def _talk(self) -> None:
        while True:
            self._wake.clear()
            began = time.monotonic()
            try:
                more = await self._exchange()
            except Exception as error:
                await asyncio.sleep(self._failed(error, began))
                continue
            if not (more or self._wake.is_set()):
                self._rested.set()
                pace = self._pace.busy_beat if self._in_hand or self._mail else self._pace.beat
                timer = self._loop.call_later(pace, self._wake.set)
                await self._wake.wait()
                timer.cancel()

    def _failed(self, error: Exception, began: float) -> float:
        """Note an exchange's failure, and say how long to wait before the next."""
        if not isinstance(error, LinkError):
            log.exception("the coordinator failed")
        first = self._down is None
        self._down = (self._down[0] if self._down else began, str(error))
        self._beat_at = 0
        if first:
            log.warning("the coordinator cannot be reached: %s", error)
        if not self._given_up():
            return 0 if first else self._pace.grace / 10
        self._refuse_all()
        self._in_touch = False
        self._loop.call_soon(self.on_health_error, str(error))
        self._rested.set()
        return self._pace.busy_beat

    def _given_up(self) -> bool:
        return self._down is not None and time.monotonic() - self._down[0] >= self._pace.grace

    def _refuse_all(self) -> None:
        asking, self._asking = self._asking, []
        for each in asking:
            self._loop.call_soon(self._refuse, each)

    def _refuse(self, asking: _Asking) -> None:
        why = f"cannot be reached: {self._down[1]}" if self._down else "is closed"
        refusal = ClaimResult("skip", UNCLAIMED, f"the coordinator {why}")
        unanswered = (bid for bid in asking.bids if bid.run_id not in asking.verdicts)
        self._in_hand -= {bid.run_id for bid in unanswered if not bid.renews}
        asking.done([asking.verdicts.get(bid.run_id, refusal) for bid in asking.bids])

    async def _exchange(self) -> bool:
        """Returns whether there is more to say at once."""
        if not self._values["serial"]:
            last = await self._line.exchange([], {"": sql.LAST_SERIAL}, self._values)
            self._values["serial"] = last[""][0]["serial"] + (1 << 32)  # past any still on its way
        self._values["serial"] += 1
        parcel = self._mail.pack(clock.now(), hurried=bool(self._asking))
        # A bid must not meet a hold of this host's that is in fact over.
        batch = [] if parcel.ends_left else self._next_bids()
        writes, reads, values = self._compose(parcel, [bid for _, bid in batch])
        news = await self._line.exchange(writes, reads, values)
        now = news["clock"][0]["now"]
        if self._down:
            log.warning("the coordinator answers again")
        if not self._in_touch:
            self._in_touch = True
            self._loop.call_soon(self.on_health_error, None)
        self._down, self._skew = None, clock.now() - now
        if "pruning" in news:
            self.pruning.heard(news["pruning"])
        more = self._mail.delivered(parcel, news.get("coverage", ()), now)
        self._hear(news)
        self._answer(batch, [*news.get("verdicts", ()), *news.get("renewed", ())], now)
        self._obey(news["kills"])
        return more or bool(self.pruning.stage or self._asking or self._lost)

    def _next_bids(self) -> list[tuple[_Asking, ClaimRequest]]:
        batch, keys, locks = [], set[str](), set[str]()
        for asking in self._asking:
            for bid in asking.bids:
                task = bid.task
                if bid.run_id in asking.verdicts:
                    continue
                if task.key not in keys and locks.isdisjoint(task.exclusive):
                    batch.append((asking, bid))
                keys.add(task.key)
                locks.update(task.exclusive)
                if len(batch) == MAX_BIDS:
                    return batch
        return batch

    def _compose(
        self, parcel: Parcel, bids: Sequence[ClaimRequest]
    ) -> tuple[list[str], dict[str, str], dict[str, Any]]:
        values, now = self._values | parcel.values, time.monotonic()
        writes = [sql.TAKE_TURN, sql.CHECK_IN, *parcel.writes, sql.EXPIRE]
        reads = {"clock": sql.CLOCK, "members": sql.MEMBERS, "kills": sql.KILLS}
        reads |= {"pauses": sql.PAUSES, "standings": sql.STANDINGS, "lost": sql.LOST}
        reads |= parcel.reads
        if self._lost:
            values["told"] = [row for row in self._lost if row["teller"]]
            writes += [sql.TOLD, *sql.TAKE_LOST]
        if now >= self._beat_at:
            self._beat_at = now + self._pace.beat
            asked = (bid.run_id for asking in self._asking for bid in asking.bids)
            values["in_hand"] = [*itertools.chain(self._in_hand, asked, self._mail.ending())]
            writes.append(sql.DISOWN)
        if renewals := [bidding.as_renewal(bid) for bid in bids if bid.renews]:
            values["renewals"], reads["renewed"] = renewals, sql.RENEWED
            writes.append(sql.RENEW)
        if fresh := [bid for bid in bids if not bid.renews]:
            rows = [bidding.as_row(bid, again=bid.run_id in self._inherited) for bid in fresh]
            values["bids"] = rows
            writes += sql.CLAIM
            writes += [sql.REPLACE] * any("replaces" in row for row in rows)
            writes += [sql.BEGAN] * any("follows" in row for row in rows)
            reads["verdicts"] = sql.VERDICTS
            return writes, reads, values
        deletes, looks, limits = self.pruning.step()
        return writes + deletes, reads | looks, values | limits

    def _answer(
        self, batch: list[tuple[_Asking, ClaimRequest]], rows: Iterable[Row], now: Instant
    ) -> None:
        by_key = {row["key"]: row for row in rows}
        for asking, bid in batch:
            verdict = bidding.verdict(bid, by_key.get(bid.task.key), now)
            asking.verdicts[bid.run_id] = verdict
            if bid.renews:  # in hand until it is released
                continue
            if verdict.kind in ("won", "wait"):
                self._in_hand.add(bid.run_id)
            else:
                self._in_hand.discard(bid.run_id)
        for asking in [each for each in self._asking if len(each.verdicts) == len(each.bids)]:
            self._asking.remove(asking)
            self._loop.call_soon(asking.done, [asking.verdicts[bid.run_id] for bid in asking.bids])

    def _hear(self, news: dict[str, list[Row]]) -> None:
        self._members = [row["member"] for row in news["members"]]
        pausing = self._mail.pausing()
        for row in news["pauses"]:
            self._values["pause_turn"] = max(self._values["pause_turn"], row["turn"])
            if row["key"] not in pausing:
                pause = row["since"] and Pause(row["since"], row["until"], row["reason"])
                self._loop.call_soon(self.on_pause, row["key"], pause)
        # Before the standings, which would pass these failures off as another host's to tell.
        self._lost = news["lost"] if self._values["resumed"] else []
        for row in self._lost:
            if row["teller"]:
                why = f"run {row['run_id']} on {row['host']}: {row['detail']}"
                self._loop.call_soon(self.on_lost, row["key"], why, row["failures"])
        for row in news["standings"]:
            self._values["standing_turn"] = max(self._values["standing_turn"], row["turn"])
            task_state = row["key"], row["failures"], row["last_success_at"]
            self._loop.call_soon(self.on_task_state, *task_state)

    def _obey(self, kills: Iterable[Row]) -> None:
        wanted = {row["run_id"] for row in kills} & self._in_hand
        for run_id in wanted - self._killed:
            self._loop.call_soon(self.on_kill, run_id)
        self._killed = wanted


def _identity(state: str | None) -> str:
    """What tells this scheduler from others on its host. With a `state` folder, it lasts."""
    fresh = os.urandom(6).hex()
    if state is None:
        return fresh
    path = os.path.join(state, "fleet.id")
    with contextlib.suppress(FileExistsError):
        os.symlink(fresh, path)  # whole or absent, even on a full disk
    return os.readlink(path)
