"""The state of one `work` call: what its workers hold, and what has become of their jobs.

A transaction costs far more than a quick job, so a worker whose jobs are quick takes several at a
time, and settles them as it takes the next. `tend` covers for it when one proves slow.
"""

from __future__ import annotations

import contextlib
import sqlite3
import threading
import time
from collections import Counter, deque

from ngnd.runtime.database import transaction
from ngnd.runtime.queue import leases
from ngnd.runtime.results import describe, trace
from ngnd.runtime.slot import millis, now

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ngnd.runtime.queue.job import Job
    from ngnd.runtime.queue.queue import Queue
    from ngnd.runtime.slot import Duration, Signal

MAX_BATCH = 256
BATCH_SECONDS = 0.005  # of work in one batch
SLOW_SECONDS = 0.05  # a batch this old is settled as far as it has got, and the rest put back
TRACES = 20  # failures in one call that are logged; each is in its job's last_error
UNLIMITED = 1 << 62


class Handle:
    """A handler's second argument."""

    def __init__(self, index: int, signal: Signal) -> None:
        self.index = index  # of the worker, from 0
        self.signal = signal
        self.resource: Any = None  # what the worker's setup returned
        self._verdict: tuple[bool, int, bool] | None = None  # stop the group, delay, refund

    def release(self, delay: Duration = 0) -> None:
        """When the handler ends, put its job back for a later call, with the attempt refunded."""
        self._verdict = False, millis(delay, "delay"), True

    def stop_group(self, delay: Duration = 0, refund: bool = True) -> None:
        """Like `release`, and take no more of the job's group: in this call, nor within `delay`."""
        self._verdict = True, millis(delay, "delay"), refund


class Hand:
    """One worker's jobs, all from one claim."""

    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        self.waiting: deque[Job] = deque()
        self.current: Job | None = None
        self.done: list[Job] = []
        self.size = 0
        self.taken_at = 0.0
        self.renewed_at = 0

    @property
    def busy(self) -> bool:
        return bool(self.current or self.waiting or self.done)


class Shift:
    def __init__(
        self, queue: Queue, most: int, per_group: int, is_over: Callable[[], bool]
    ) -> None:
        self.queue = queue
        self.hands: list[Hand] = []
        self._lock = threading.RLock()  # guards the hands, the counts and the connection
        self._changed = threading.Condition(self._lock)
        self.error: BaseException | None = None
        self.stopped_by = "empty"
        self.shares_thread = False  # whether the workers take turns on one, as async ones do
        self._db = queue.db._borrow()
        self._left = most
        self._per_group = per_group
        self._is_over = is_over
        self._taken: Counter[str] = Counter()
        self._stopped: dict[str, None] = {}
        self._held_over: list[tuple[int, int]] = []  # wake_at and id, of jobs for a later call
        self._tally = Counter(done=0, failed=0, dead=0, released=0)
        self._failures = 0

    def next_in_hand(self, hand: Hand) -> Job | None:
        """The next job, if it takes no visit to the database."""
        with self._lock:
            fresh = now() - hand.renewed_at < self.queue._lease // 2
            if hand.waiting and fresh and not self._stopping():
                hand.current = hand.waiting.popleft()
            return hand.current

    def next(self, hand: Hand) -> Job | None:
        """Claim anew, waiting while a sibling might yet free a job. None ends the worker."""
        with self._lock:
            took = time.monotonic() - hand.taken_at
            size = min(hand.size * 4, int(hand.size * BATCH_SECONDS / (took or 1e-9)), MAX_BATCH)
            while not self._refill(hand, max(size, 1)):
                busy = any(other.busy for other in self.hands)
                if self._stopping() or not busy:
                    self._changed.notify_all()
                    return None
                self._changed.wait(1)
            hand.current = hand.waiting.popleft()
            return hand.current

    def finish(self, hand: Hand, job: Job, error: Exception | None) -> None:
        verdict, hand.handle._verdict = hand.handle._verdict, None
        # Left open, the handler's transaction would lock its own worker out.
        if not self.shares_thread and self.queue.db._abandon_transaction():
            error = error or RuntimeError("the handler left a transaction open; it was rolled back")
        with self._lock:
            if error is None and verdict is None:
                hand.done.append(job)
            else:
                with transaction(self._db):
                    self._set_back(hand, job, error, verdict)
            hand.current = None
        if error is not None:
            self._failures += 1
            if self._failures <= TRACES:
                self.queue._log("warning", f"job {job['key'] or job._id} failed:\n{trace(error)}")

    def tend(self) -> None:
        """Settle what slow workers have done, share out what they have not, and keep leases."""
        # A handler may keep the database locked for long: that only puts this off.
        with self._lock, contextlib.suppress(sqlite3.OperationalError):
            for hand in self.hands:
                slow = time.monotonic() - hand.taken_at > SLOW_SECONDS
                if slow and (hand.done or hand.waiting):
                    with transaction(self._db):
                        self._settle(hand)
                if hand.current and now() - hand.renewed_at > self.queue._lease // 3:
                    moment, held = now(), [hand.current, *hand.waiting, *hand.done]
                    leases.renew(self._db, held, moment + self.queue._lease)
                    hand.renewed_at = moment

    def halt(self, error: BaseException) -> None:
        with self._lock:
            self.error = self.error or error
            self._changed.notify_all()

    def close(self) -> dict[str, Any]:
        """Hand everything back, and sum up."""
        try:
            with self._lock, transaction(self._db):
                for hand in self.hands:
                    if hand.current:
                        hand.waiting.append(hand.current)
                    self._settle(hand)
                self._db.executemany(
                    "UPDATE _ngn_jobs SET wake_at = NULL"
                    " WHERE wake_at = ? AND id = ? AND status = 'ready'",
                    self._held_over,
                )
        finally:
            self.queue.db._hand_back(self._db)
        self.queue._report(self._tally)
        del self._tally["lost"]
        stats = self.queue.stats()
        return {
            **self._tally,
            "remaining": stats["ready"],
            "oldest_age_ms": stats["oldest_age_ms"],
            "stopped_groups": list(self._stopped),
            "stopped_by": "max" if self._left <= 0 else self.stopped_by,
        }

    def _stopping(self) -> bool:
        if self.stopped_by != "deadline" and self._is_over():
            self.stopped_by = "deadline"
        return self.stopped_by == "deadline" or self.error is not None

    def _refill(self, hand: Hand, size: int) -> bool:
        jobs: list[Job] | None = None
        while jobs is None:
            with transaction(self._db):
                self._settle(hand)
                if self._left <= 0 or self._stopping():
                    return False
                size = min(size, self._left)
                idle = not all(other.busy or other is hand for other in self.hands)
                jobs = self.queue._claim(
                    self._db, size, self._room, self._tally, in_turn=True, shared=idle
                )
                hand.renewed_at = now()
        hand.waiting.extend(jobs)
        hand.size, hand.taken_at = len(jobs), time.monotonic()
        self._count_taken(jobs, 1)
        return bool(jobs)

    def _room(self, group: str) -> int:
        if not group:
            return UNLIMITED
        return 0 if group in self._stopped else self._per_group - self._taken.get(group, 0)

    def _count_taken(self, jobs: list[Job], each: int) -> None:
        self._left -= each * len(jobs)
        if self._per_group != UNLIMITED:
            for job in jobs:
                self._taken[job["group"]] += each
        if jobs:
            self._changed.notify()  # an idle sibling, who wakes another if it finds work too

    def _settle(self, hand: Hand) -> None:
        moment, unstarted = now(), list(hand.waiting)
        done = leases.complete(self._db, hand.done, moment)
        leases.release(self._db, unstarted, moment)
        self._tally.update(done=done, lost=len(hand.done) - done)
        self._count_taken(unstarted, -1)
        hand.done.clear()
        hand.waiting.clear()

    def _set_back(
        self, hand: Hand, job: Job, error: Exception | None, verdict: tuple[bool, int, bool] | None
    ) -> None:
        stop, delay, refund = verdict or (False, 0, False)
        moment = now()
        wake_at = moment + delay if delay else None
        if error is not None and not delay:
            refund, wake_at = False, self.queue._retry_at(job, moment)
        if wake_at is None:
            # Out of this call's reach; should the process die, no longer than a lease.
            wake_at = moment + self.queue._lease
            self._held_over.append((wake_at, job._id))
        if refund and error is None:
            fate = "released" if leases.release(self._db, [job], moment, wake_at) else "lost"
        else:
            text = describe(error) if error is not None else "its group was stopped"
            status = leases.fail(self._db, job, text, moment, wake_at)
            fate = {"ready": "failed", "dead": "dead", None: "lost"}[status]
        self._tally[fate] += 1
        if stop and job["group"]:
            self._stopped[job["group"]] = None
            self._settle(hand)
            if delay:
                leases.pause_group(self._db, self.queue.name, job["group"], moment + delay)
