"""The state of one `work` call: what its workers hold, and what has become of their jobs.

A transaction costs far more than a quick job, so a worker whose jobs are quick takes several at a
time, and records them as it claims the next batch. `maintain` steps in when a job is slow.
"""

from __future__ import annotations

import contextlib
import sqlite3
import threading
import time
from collections import Counter, deque

from ngnd.core.text import printable
from ngnd.runtime.database import transaction
from ngnd.runtime.queue import counts, leases
from ngnd.runtime.results import describe, trace
from ngnd.runtime.run_info import duration_ms, now

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ngnd.runtime.queue.job import Job
    from ngnd.runtime.queue.leaser import Leaser
    from ngnd.runtime.run_info import AbortSignal, Duration

_MAX_BATCH_JOBS = 256
_BATCH_TARGET_S = 0.005  # of work in one batch
SLOW_BATCH_S = 0.05  # a batch this old has its done jobs recorded, and the rest put back
_MAX_LOGGED_FAILURES = 20  # in one call; each is in its job's last_error
_LONGEST_WAIT_S = 1  # of an idle worker, before it looks at the queue and the deadline again
UNLIMITED = 1 << 62


class _PutBack:
    """A handler's request to return its job to the queue."""

    def __init__(
        self, delay_ms: int, *, refund: bool, stop_group: bool, give_up: str | None = None
    ) -> None:
        self.delay_ms = delay_ms
        self.refund = refund  # do not count the attempt
        self.stop_group = stop_group
        self.give_up = give_up  # the reason, if the job is to be dead


class Handle:
    """A handler's second argument: its worker's details, and ways to put its job back."""

    def __init__(self, index: int, signal: AbortSignal) -> None:
        self.index = index  # of the worker, from 0
        self.signal = signal
        self.resource: Any = None  # what the worker's setup returned
        self._put_back: _PutBack | None = None

    def release(self, delay: Duration = 0) -> None:
        """When the handler ends, put its job back for a later call, with the attempt refunded."""
        self._put_back = _PutBack(duration_ms(delay, "delay"), refund=True, stop_group=False)

    def stop_group(self, delay: Duration = 0, refund: bool = True) -> None:
        """Like `release`, and take no more of the job's group: in this call, nor within `delay`."""
        self._put_back = _PutBack(duration_ms(delay, "delay"), refund=refund, stop_group=True)

    def give_up(self, reason: object = None) -> None:
        """When the handler ends, make its job dead, whatever attempts it has left."""
        text = printable(str(reason or "its handler gave up"))
        self._put_back = _PutBack(0, refund=False, stop_group=False, give_up=text)


class WorkerBatch:
    """One worker's jobs, all from one claim."""

    def __init__(self, handle: Handle) -> None:
        self.handle = handle
        self.waiting: deque[Job] = deque()
        self.current: Job | None = None
        self.done: list[Job] = []
        self.size = 0
        self.claimed_at = 0.0  # monotonic seconds
        self.renewed_at = 0  # Unix milliseconds

    @property
    def busy(self) -> bool:
        return bool(self.current or self.waiting or self.done)

    def next_size(self) -> int:
        """How many jobs to claim next, going by how long the last batch took."""
        elapsed_s = max(time.monotonic() - self.claimed_at, 1e-9)
        size_for_target = int(self.size * _BATCH_TARGET_S / elapsed_s)
        return max(1, min(size_for_target, self.size * 4, _MAX_BATCH_JOBS))


class WorkSession:
    """Hands jobs to the workers of one `work` call, and records what becomes of them."""

    def __init__(
        self,
        leaser: Leaser,
        workers: int,
        max_jobs: int,
        per_group: int,
        group_interval_ms: int,
        should_stop: Callable[[], bool],
    ) -> None:
        self.leaser = leaser
        self.batches = [WorkerBatch(Handle(index, leaser.run.signal)) for index in range(workers)]
        self._lock = threading.RLock()  # guards the batches, the counts and the connection
        self._changed = threading.Condition(self._lock)
        self.error: BaseException | None = None
        self.stopped_by = "empty"
        self.shares_thread = False  # whether the workers take turns on one, as async ones do
        self._db = leaser.db._borrow()
        self._jobs_left = max_jobs
        self._per_group = per_group
        self._group_interval_ms = group_interval_ms
        self._reported_deaths = 0
        self._should_stop = should_stop
        self._taken_by_group: Counter[str] = Counter()
        self._stopped_groups: dict[str, None] = {}  # a set that keeps its order
        self._deferred: list[tuple[int, int]] = []  # wake_at and id, of jobs for a later call
        self._tally = Counter(done=0, failed=0, dead=0, released=0)
        self._failures = 0

    def next_in_batch(self, batch: WorkerBatch) -> Job | None:
        """The next job of the batch, if its lease is still good. Never waits on the database."""
        with self._lock:
            fresh = now() - batch.renewed_at < self.leaser.lease_ms // 2
            if batch.waiting and fresh and not self._is_stopping():
                batch.current = batch.waiting.popleft()
            return batch.current

    def next_from_queue(self, batch: WorkerBatch) -> Job | None:
        """Claim a new batch, waiting while another worker may free a job. None ends the worker."""
        with self._lock:
            size = 1 if self._group_interval_ms else batch.next_size()
            while not self._refill(batch, size):
                busy = any(other.busy for other in self.batches)
                pause_s = self._time_until_a_group_is_free()
                if self._is_stopping() or not (busy or pause_s is not None):
                    self._changed.notify_all()
                    return None
                self._changed.wait(_LONGEST_WAIT_S if pause_s is None else pause_s)
            batch.current = batch.waiting.popleft()
            return batch.current

    def finish(self, batch: WorkerBatch, job: Job, error: Exception | None) -> None:
        """Take note that the handler has returned, or has raised `error`."""
        put_back, batch.handle._put_back = batch.handle._put_back, None
        # Left open, the handler's transaction would lock its own worker out.
        if not self.shares_thread and self.leaser.db._roll_back_open_transaction():
            error = error or RuntimeError("the handler left a transaction open; it was rolled back")
        with self._lock:
            if error is None and put_back is None:
                batch.done.append(job)
            else:
                with transaction(self._db):
                    self._fail_or_release(batch, job, error, put_back)
            batch.current = None
        if error is not None:
            self._failures += 1
            if self._failures <= _MAX_LOGGED_FAILURES:
                self.leaser.log("warning", f"job {job['key'] or job._id} failed:\n{trace(error)}")

    def maintain(self) -> None:
        """Record slow workers' done jobs, release their unstarted ones, and renew leases."""
        # A handler may keep the database locked for long: then try again next time.
        with self._lock, contextlib.suppress(sqlite3.OperationalError):
            for batch in self.batches:
                slow = time.monotonic() - batch.claimed_at > SLOW_BATCH_S
                if slow and (batch.done or batch.waiting):
                    with transaction(self._db):
                        self._write_back(batch)
                if batch.current and now() - batch.renewed_at > self.leaser.lease_ms // 3:
                    now_ms, held = now(), [batch.current, *batch.waiting, *batch.done]
                    leases.renew(self._db, held, now_ms + self.leaser.lease_ms)
                    batch.renewed_at = now_ms
            if self._tally["dead"] != self._reported_deaths:  # the call may never return
                self.leaser.report_dead(self._db)
                self._reported_deaths = self._tally["dead"]

    def halt(self, error: BaseException) -> None:
        """Start no more jobs. The first such error is raised once the workers have ended."""
        with self._lock:
            self.error = self.error or error
            self._changed.notify_all()

    def close(self) -> dict[str, Any]:
        """Record or release every job that is still held, and return the summary."""
        try:
            with self._lock, transaction(self._db):
                for batch in self.batches:
                    if batch.current:
                        batch.waiting.append(batch.current)
                    self._write_back(batch)
                self._db.executemany(
                    "UPDATE _ngn_jobs SET wake_at = NULL"
                    " WHERE wake_at = ? AND id = ? AND status = 'ready'",
                    self._deferred,
                )
        finally:
            self.leaser.db._return_borrowed(self._db)
        self.leaser.log_setbacks(self._tally)
        self.leaser.report_dead()
        del self._tally["lost"]
        stats = counts.stats(self.leaser.db.client, self.leaser.queue_name, now())
        return {
            **self._tally,
            "remaining": stats["ready"],
            "oldest_age_ms": stats["oldest_age_ms"],
            "stopped_groups": list(self._stopped_groups),
            "stopped_by": "max" if self._jobs_left <= 0 else self.stopped_by,
        }

    def _is_stopping(self) -> bool:
        if self.stopped_by != "deadline" and self._should_stop():
            self.stopped_by = "deadline"
        return self.stopped_by == "deadline" or self.error is not None

    def _time_until_a_group_is_free(self) -> float | None:
        """Seconds to wait for a group's `group_interval` to pass. None if no job waits for one."""
        if not self._group_interval_ms or self._jobs_left <= 0:
            return None
        now_ms = now()
        until = now_ms + self._group_interval_ms
        paused = leases.paused_groups(self._db, self.leaser.queue_name, until)
        with contextlib.closing(paused):
            for group, wake_at in paused:
                if self._room(group) > 0:
                    return min(max(int(wake_at) - now_ms, 1) / 1000, _LONGEST_WAIT_S)
        return None

    def _begin_group_interval(self, jobs: list[Job], now_ms: int) -> None:
        for job in jobs if self._group_interval_ms else ():
            if job["group"]:
                until = now_ms + self._group_interval_ms
                leases.pause_group(self._db, self.leaser.queue_name, job["group"], until)

    def _refill(self, batch: WorkerBatch, size: int) -> bool:
        """Write the batch back and claim another. Returns whether there were any jobs."""
        jobs: list[Job] | None = None
        while jobs is None:
            with transaction(self._db):
                self._write_back(batch)
                if self._jobs_left <= 0 or self._is_stopping():
                    return False
                size = min(size, self._jobs_left)
                others_idle = any(not other.busy for other in self.batches if other is not batch)
                jobs = self.leaser.claim(
                    self._db, size, self._room, self._tally, sequential=True, one_group=others_idle
                )
                batch.renewed_at = now()
        batch.waiting.extend(jobs)
        batch.size, batch.claimed_at = len(jobs), time.monotonic()
        self._count_taken(jobs, 1)
        return bool(jobs)

    def _room(self, group: str) -> int:
        if not group:
            return UNLIMITED
        return (
            0
            if group in self._stopped_groups
            else self._per_group - self._taken_by_group.get(group, 0)
        )

    def _count_taken(self, jobs: list[Job], sign: int) -> None:
        """`sign` is 1 for jobs that were claimed, and -1 for those put back unstarted."""
        self._jobs_left -= sign * len(jobs)
        if self._per_group != UNLIMITED:
            for job in jobs:
                self._taken_by_group[job["group"]] += sign
        if jobs:
            self._changed.notify()  # one idle worker, which wakes another if it finds work too

    def _write_back(self, batch: WorkerBatch) -> None:
        """Complete the batch's done jobs, and release its unstarted ones."""
        now_ms = now()
        unstarted = list(batch.waiting)
        done = leases.complete(self._db, batch.done, now_ms)
        self._begin_group_interval(batch.done, now_ms)
        leases.release(self._db, unstarted, now_ms)
        self._tally.update(done=done, lost=len(batch.done) - done)
        self._count_taken(unstarted, -1)
        batch.done.clear()
        batch.waiting.clear()

    def _fail_or_release(
        self, batch: WorkerBatch, job: Job, error: Exception | None, put_back: _PutBack | None
    ) -> None:
        put_back = put_back or _PutBack(0, refund=False, stop_group=False)
        delay = put_back.delay_ms
        now_ms = now()
        wake_at = now_ms + delay if delay else None
        if error is not None and not delay:
            wake_at = self.leaser.retry_at(job, now_ms)
        if wake_at is None:
            # Hide it from this call. `close` wakes it; if the process dies, the delay runs out.
            wake_at = now_ms + self.leaser.lease_ms
            self._deferred.append((wake_at, job._id))
        if put_back.refund and error is None:
            outcome = "released" if leases.release(self._db, [job], now_ms, wake_at) else "lost"
        else:
            reason = put_back.give_up or "its group was stopped"
            text = describe(error) if error is not None else reason
            status = leases.fail(self._db, job, text, now_ms, wake_at, final=bool(put_back.give_up))
            outcome = {"ready": "failed", "dead": "dead", None: "lost"}[status]
        self._tally[outcome] += 1
        self._begin_group_interval([job], now_ms)
        if put_back.stop_group and job["group"]:
            self._stopped_groups[job["group"]] = None
            self._write_back(batch)
            if delay:
                leases.pause_group(self._db, self.leaser.queue_name, job["group"], now_ms + delay)
