"""The part of a queue that both `claim` and `work` use."""

from __future__ import annotations

from collections.abc import Mapping

from ngnd.runtime.queue import claims, counts, schema
from ngnd.runtime.run_info import MAX_BACKOFF, duration_ms, now

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections import Counter
    from collections.abc import Callable
    from sqlite3 import Connection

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
    ) -> None:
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
        name = self.queue_name
        db.execute(schema.FILE_NEW_JOBS)
        if not claims.wake(db, name, now(), tally):
            return None
        chosen = claims.choose(db, name, limit, room, sequential=sequential, one_group=one_group)
        if not chosen:
            return []
        jobs = claims.lease(db, chosen, now(), self.lease_ms)
        counts.advance_first_fresh(db, name)
        tally["dead"] += len(chosen) - len(jobs)
        return jobs or None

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
