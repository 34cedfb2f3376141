"""The part of a queue that both `claim` and `work` use."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from ngnd.runtime.database import transaction
from ngnd.runtime.queue import claims, counts, schema
from ngnd.runtime.queue.holders import LeaseHolder, holder_for
from ngnd.runtime.run_info import MAX_BACKOFF, duration_ms, now

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from sqlite3 import Connection

    from ngnd.core.messages import Message
    from ngnd.runtime.database import Database
    from ngnd.runtime.queue.job import Job
    from ngnd.runtime.run_info import Duration, RunInfo

_NEXT_TICK = "next-tick"
_SETBACK_MESSAGES = {
    "lost": ("warning", "had passed to another worker"),
    "failed": ("warning", "failed, and will be tried again; see last_error"),
    "dead": ("error", "died, and will not be tried again unless reopened; see last_error"),
}


class Leaser:
    """Leases one queue's jobs for a run, and decides when a failed job is tried again."""

    def __init__(
        self,
        db: Database,
        queue_name: str,
        run: RunInfo,
        log: Callable[[str, str], None],
        *,
        backoff: Duration | Mapping[str, Duration],
        lease: Duration,
        max_attempts: int | None,
        report: Callable[[Message], None] | None,
    ) -> None:
        """`report` sends a message to the supervisor."""
        self._max_attempts = max_attempts
        self._report = report
        self._reported: Message | None = None
        self.db = db
        self.queue_name = queue_name
        self.run = run
        self.log = log
        self._backoff_ms = _parse_backoff(backoff)
        self.lease_ms = duration_ms(lease, "lease")
        if not self.lease_ms:
            raise ValueError('lease: it must be longer than 0; write one like "10m"')

    def claim(
        self,
        db: Connection,
        limit: int,
        room: Callable[[str], int],
        tally: Counter[str],
        *,
        sequential: bool = False,
        one_group: bool = False,
    ) -> list[Job] | None:
        """Lease the jobs that `claims.choose` picks, inside the caller's transaction.

        None means: commit, then call again. Jobs that are found dead are counted in `tally`.
        """
        name, holder, max_attempts = self.queue_name, holder_for(self.db.path), self._max_attempts
        if not self._wake(db, holder, tally):
            return None
        chosen = claims.choose(
            db,
            name,
            limit,
            room,
            sequential=sequential,
            one_group=one_group,
            max_attempts=max_attempts,
        )
        if not chosen:
            return []
        token = holder.new_token(db, name, self.lease_ms)
        jobs = claims.lease(db, chosen, token, now(), self.lease_ms, max_attempts)
        counts.advance_first_fresh(db, name)
        tally["dead"] += len(chosen) - len(jobs)
        return jobs or None

    def end_leases_that_are_over(self) -> None:
        """As a claim does before it chooses."""
        is_done = False
        while not is_done:
            with transaction(self.db.client) as db:
                is_done = self._wake(db, holder_for(self.db.path), Counter())

    def _wake(self, db: Connection, holder: LeaseHolder, tally: Counter[str]) -> bool:
        db.execute(schema.FILE_NEW_JOBS)
        holder.end_abandoned_leases(db, self.queue_name, now())
        return claims.wake(db, self.queue_name, now(), tally)

    def count_dead(self, db: Connection | None = None) -> Message:
        db, name = db or self.db.client, self.queue_name
        dead = counts.dead(db, name)
        died_at = counts.latest_death(db, name) if dead else 0
        return {"path": self.db.path, "name": name, "dead": dead, "died_at": died_at}

    def report_dead(self, db: Connection | None = None) -> None:
        """Tell the scheduler of the queue and its dead jobs, unless it has been told the same."""
        if self._report is None:
            return
        counted_at, count = now(), self.count_dead(db)
        if count != self._reported:
            self._reported = count
            self._report({"op": "queue", "at": counted_at, **count})

    def retry_at(self, job: Job, now_ms: int) -> int | None:
        """When a failed job may run again. None if that is the next tick, and none is ahead."""
        if self._backoff_ms is None:
            next_at = self.run.next_at
            return next_at if next_at is not None and next_at > now_ms else None
        base, longest = self._backoff_ms
        doublings = min(int(job["attempts"]) - 1, 62)
        return now_ms + min(base << doublings, longest)

    def log_setbacks(self, tally: Counter[str]) -> None:
        """Log how many jobs were lost, failed or died, as the run itself may well succeed."""
        for outcome, (status, text) in _SETBACK_MESSAGES.items():
            if count := tally.get(outcome):
                jobs = "1 job" if count == 1 else f"{count} jobs"
                self.log(status, f"queue {self.queue_name}: {jobs} {text}")


def _parse_backoff(backoff: Duration | Mapping[str, Duration]) -> tuple[int, int] | None:
    """The first and the longest wait in milliseconds, or None to wait for the next tick."""
    if backoff == _NEXT_TICK:
        return None
    if not isinstance(backoff, Mapping):
        wait = duration_ms(backoff, "backoff")
        return wait, wait
    if "base" not in backoff or backoff.keys() - {"base", "max"}:
        raise ValueError('backoff: write {"base": "1m", "max": "1h"}, a duration, or "next-tick"')
    base = duration_ms(backoff["base"], "base")
    if "max" in backoff:
        return base, duration_ms(backoff["max"], "max")
    return base, max(base, duration_ms(MAX_BACKOFF, "max"))
