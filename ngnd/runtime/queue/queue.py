"""`ctx.queue`: a named queue, and what can be done to its jobs."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Mapping

from ngnd.runtime.database import Database, transaction
from ngnd.runtime.queue import claims, counts, layout, leases
from ngnd.runtime.queue import job as rows
from ngnd.runtime.queue.job import Job, whole
from ngnd.runtime.results import describe
from ngnd.runtime.slot import MAX_BACKOFF, millis, now

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from sqlite3 import Connection
    from typing import Any

    from ngnd.runtime.queue.work import Summary, Until
    from ngnd.runtime.slot import Duration, RunInfo

    Filter = Mapping[str, Any]

NEXT_TICK = "next-tick"
FILTERS = {"group": "{} IN", "group_not_in": "{} NOT IN", "key": "key IN"}
SETBACKS = {
    "lost": ("warning", "had passed to another worker"),
    "failed": ("warning", "failed, and will be tried again; see last_error"),
    "dead": ("error", "died, and will not be tried again unless reopened; see last_error"),
}


class Queue:
    def __init__(
        self,
        db: Database,
        name: str,
        run: RunInfo,
        log: Callable[[str, str], None],
        *,
        max_attempts: int,
        backoff: Duration | Mapping[str, Duration],
        lease: Duration,
    ) -> None:
        if not isinstance(db, Database):
            raise TypeError('db must be a database, such as ctx.sqlite.init_db("jobs.db") gives')
        self.name = name
        self.db = db
        self._run = run
        self._log = log
        self._max_attempts = whole(max_attempts, "max_attempts", 1)
        self._backoff = _read_backoff(backoff)
        self._lease = millis(lease, "lease")
        if not self._lease:
            raise ValueError('lease: it must be longer than 0; write one like "10m"')
        layout.prepare(db)

    def add(self, jobs: Mapping[str, Any] | Iterable[Mapping[str, Any]]) -> int:
        """Add a job or several, all or none. Returns how many had a key that was not there yet."""
        moment = now()
        if isinstance(jobs, (dict, Mapping)):  # a dict is much the quicker to tell
            return self.db.client.execute(rows.INSERT, self._row(jobs, moment)).rowcount
        added = [self._row(job, moment) for job in jobs]  # a slow generator must not hold the lock
        with transaction(self.db.client) as db:
            return max(db.executemany(rows.INSERT, added).rowcount, 0)

    def add_statement(self, job: Mapping[str, Any]) -> dict[str, Any]:
        """What `add` would run, for `db.batch`."""
        return {"sql": rows.INSERT, "args": self._row(job, now())}

    def claim(self, limit: int = 1) -> list[Job]:
        """Lease up to `limit` jobs, one at most of each group."""
        whole(limit, "limit", 1)
        jobs, tally = None, Counter[str]()
        while jobs is None:
            with transaction(self.db.client) as db:
                jobs = self._claim(db, limit, lambda group: 1 if group else limit, tally)
        self._report(tally)
        return jobs

    def complete(self, job: Job) -> bool:
        """False, here and below, if the job's lease has passed to another worker."""
        return bool(leases.complete(self.db.client, [_claimed(job)], now()))

    def fail(self, job: Job, error: BaseException | str = "failed") -> bool:
        """Count the attempt. The job backs off, or is dead if that was its last."""
        text = describe(error) if isinstance(error, BaseException) else str(error)
        moment = now()
        wake_at = self._retry_at(_claimed(job), moment)
        return bool(leases.fail(self.db.client, job, text, moment, wake_at))

    def release(self, job: Job, delay: Duration = 0) -> bool:
        """Put the job back, without counting the attempt."""
        moment, wait = now(), millis(delay, "delay")
        wake_at = moment + wait if wait else None
        return bool(leases.release(self.db.client, [_claimed(job)], moment, wake_at))

    def park(self, filter: Filter, reason: str | None = None) -> int:
        """Set the ready jobs that match aside, until they are reopened. Returns how many."""
        change = (
            "UPDATE _ngn_jobs SET status = 'parked', wake_at = NULL, updated_at = :now,"
            " fresh = 0, last_error = coalesce(:reason, last_error)"
        )
        return self._change(change, filter, ["ready"], reason=reason)

    def reopen(self, filter: Filter | None = None, from_: Iterable[str] = ("parked",)) -> int:
        """Make the jobs that match ready again, with all their attempts. Returns how many."""
        change = (
            "UPDATE _ngn_jobs SET status = 'ready', attempts = 0, wake_at = NULL, updated_at = :now"
        )
        return self._change(change, filter, _statuses(from_, "from_"))

    def prune(
        self,
        older_than: Duration,
        statuses: Iterable[str] = ("done",),
        filter: Filter | None = None,
    ) -> int:
        """Delete jobs that ended this long ago, which frees their keys. Returns how many."""
        before = now() - millis(older_than, "older_than")
        chosen = _statuses(statuses, "statuses")
        return self._change("DELETE FROM _ngn_jobs", filter, chosen, before=before)

    def get(self, key: str | int) -> Job | None:
        sql = f"SELECT {rows.COLUMNS} FROM _ngn_jobs WHERE queue = ? AND key = ?"
        found = self.db.execute(sql, (self.name, rows.name(key, "key"))).rows
        return rows.from_row(found[0]) if found else None

    def stats(self) -> dict[str, Any]:
        """The number of jobs in each status, and `oldest_age_ms` of the oldest ready one."""
        return counts.stats(self.db.client, self.name, now())

    def work(
        self,
        handler: Callable[..., object],
        concurrency: int = 1,
        max: int | None = None,
        per_group: int | None = None,
        until: Until | None = None,
        worker: object = None,
    ) -> Summary:
        """Call `handler(job)` or `handler(job, handle)` on job after job. Await it in async code.

        A handler returns to complete its job, and raises to fail the attempt.
        """
        from ngnd.runtime.queue.work import work

        return work(self, handler, concurrency, max, per_group, until, worker)

    def _row(self, job: Mapping[str, Any], moment: int) -> tuple[object, ...]:
        return rows.to_row(job, self.name, self._max_attempts, moment)

    def _claim(
        self,
        db: Connection,
        most: int,
        room: Callable[[str], int],
        tally: Counter[str],
        *,
        in_turn: bool = False,
        shared: bool = False,
    ) -> list[Job] | None:
        """None means commit, then ask again. Jobs found dead on the way go in the tally."""
        db.execute(layout.FILE)
        if not claims.wake(db, self.name, now(), tally):
            return None
        chosen = claims.choose(db, self.name, most, room, in_turn=in_turn, shared=shared)
        jobs = claims.lease(db, chosen, now(), self._lease)
        if chosen:
            counts.advance(db, self.name)
            tally["dead"] += len(chosen) - len(jobs)
        return jobs if jobs or not chosen else None

    def _report(self, tally: Counter[str]) -> None:
        """The run may well succeed, and need not return its summary, so its log has to say."""
        for fate, (status, text) in SETBACKS.items():
            if tally.get(fate):
                jobs = "1 job" if tally[fate] == 1 else f"{tally[fate]} jobs"
                self._log(status, f"queue {self.name}: {jobs} {text}")

    def _retry_at(self, job: Job, moment: int) -> int | None:
        """None if it is to wait for the next tick, and none is ahead."""
        if self._backoff is None:
            next_at = self._run.next_at
            return next_at if next_at is not None and next_at > moment else None
        base, most = self._backoff
        return moment + min(base << min(int(job["attempts"]) - 1, 62), most)

    def _change(
        self, change: str, filter: Filter | None, statuses: list[str], **values: object
    ) -> int:
        filter = filter or {}
        # Left to itself, SQLite would pass over every job of the status to find a few.
        index = "by_key" if "key" in filter else "ready" if statuses == ["ready"] else "ended"
        where = "queue = :queue"
        for field, wanted in filter.items():
            if field not in FILTERS:
                raise ValueError(f"a filter has no field {field!r}; it has {', '.join(FILTERS)}")
            many = isinstance(wanted, Iterable) and not isinstance(wanted, str)
            names = [rows.name(each, field) for each in (wanted if many else [wanted])]
            values[field] = json.dumps(names)
            test = FILTERS[field].format("name" if index == "ready" else "group_key")
            where += f" AND {test} (SELECT value FROM json_each(:{field}))"
        if index == "ready":
            where = f"group_id IN (SELECT id FROM _ngn_groups WHERE {where})"
        elif index == "ended":
            where += f" AND {layout.ENDED}"
        if "before" in values:
            where += " AND updated_at <= :before"
        values.update(queue=self.name, now=now())
        change = change.replace("_ngn_jobs", f"_ngn_jobs INDEXED BY _ngn_jobs_{index}")
        with transaction(self.db.client) as db:
            db.execute(layout.FILE)
            sql = f"{change} WHERE {where} AND status = "
            changed = sum(db.execute(f"{sql}'{each}'", values).rowcount for each in statuses)
            counts.advance(db, self.name)
            return changed


def _claimed(job: Job) -> Job:
    if not isinstance(job, Job) or job._lease is None:
        raise TypeError("this takes a job as claim() returned it")
    return job


def _statuses(given: Iterable[str], field: str) -> list[str]:
    statuses = [given] if isinstance(given, str) else list(given)
    if not set(statuses) <= {"done", "dead", "parked"}:
        raise ValueError(f"{field} takes done, dead and parked, not {statuses}")
    return statuses


def _read_backoff(backoff: Duration | Mapping[str, Duration]) -> tuple[int, int] | None:
    if backoff == NEXT_TICK:
        return None
    if not isinstance(backoff, Mapping):
        wait = millis(backoff, "backoff")
        return wait, wait
    if "base" not in backoff or backoff.keys() - {"base", "max"}:
        raise ValueError('backoff: write {"base": "1m", "max": "1h"}, a duration, or "next-tick"')
    base = millis(backoff["base"], "base")
    most = millis(backoff.get("max", MAX_BACKOFF), "max")
    return base, most if "max" in backoff else max(base, most)
