"""`ctx.queue`: a named queue, and what can be done to its jobs."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Mapping

from ngnd.runtime.database import Database, transaction
from ngnd.runtime.generic import Generic, Payload
from ngnd.runtime.queue import counts, leases, schema
from ngnd.runtime.queue import job as rows
from ngnd.runtime.queue.job import Job, checked_integer
from ngnd.runtime.queue.leaser import Leaser
from ngnd.runtime.queue.work import work
from ngnd.runtime.results import describe
from ngnd.runtime.run_info import duration_ms, now

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ngnd.core.messages import Message
    from ngnd.runtime.queue.job import NewJob
    from ngnd.runtime.queue.session import Handle
    from ngnd.runtime.queue.work import Summary, Until
    from ngnd.runtime.run_info import Duration, RunInfo

    Filter = Mapping[str, Any]

REOPEN = "UPDATE _ngn_jobs SET status = 'ready', attempts = 0, wake_at = NULL, updated_at = :now"
_FILTER_SQL = {"group": "{} IN", "group_not_in": "{} NOT IN", "key": "key IN"}


class Queue(Generic[Payload]):
    """A named queue of jobs in a SQLite database: see ngn-queues(7)."""

    def __init__(
        self,
        db: Database,
        name: str,
        run: RunInfo,
        log: Callable[[str, str], None],
        *,
        max_attempts: int | None,
        backoff: Duration | Mapping[str, Duration],
        lease: Duration,
        report: Callable[[Message], None] | None = None,
    ) -> None:
        if not isinstance(db, Database):
            raise TypeError('db must be a database, such as ctx.sqlite.init_db("jobs.db") gives')
        self.name = name
        self.db = db
        if max_attempts is not None:
            checked_integer(max_attempts, "max_attempts", 1)
        self._max_attempts = max_attempts
        self._leaser = Leaser(
            db,
            name,
            run,
            log,
            backoff=backoff,
            lease=lease,
            max_attempts=max_attempts,
            report=report,
        )
        schema.prepare(db)
        self._leaser.report_dead()

    def add(self, jobs: NewJob[Payload] | Iterable[NewJob[Payload]]) -> int:
        """Add a job or several, all or none. Returns how many had a key that was not there yet."""
        now_ms = now()
        if isinstance(jobs, (dict, Mapping)):  # the check for dict is much faster
            return self.db.client.execute(rows.INSERT, self._row(jobs, now_ms)).rowcount
        added = [self._row(job, now_ms) for job in jobs]  # a slow generator must not hold the lock
        with transaction(self.db.client) as db:
            return max(db.executemany(rows.INSERT, added).rowcount, 0)

    def add_statement(self, job: NewJob[Payload]) -> dict[str, Any]:
        """What `add` would run, for `db.batch`."""
        return {"sql": rows.INSERT, "args": self._row(job, now())}

    def claim(self, limit: int = 1) -> list[Job[Payload]]:
        """Lease up to `limit` jobs, one at most of each group."""
        checked_integer(limit, "limit", 1)
        tally = Counter[str]()
        jobs = None
        while jobs is None:
            with transaction(self.db.client) as db:
                jobs = self._leaser.claim(db, limit, lambda group: 1 if group else limit, tally)
        self._leaser.log_setbacks(tally)
        if tally["dead"]:
            self._leaser.report_dead()
        return jobs

    def complete(self, job: Job) -> bool:
        """False, here and below, if the job's lease has passed to another worker."""
        return bool(leases.complete(self.db.client, [_checked_claimed(job)], now()))

    def fail(self, job: Job, error: BaseException | str = "failed") -> bool:
        """Count the attempt. The job backs off, or is dead if that was its last."""
        text = describe(error) if isinstance(error, BaseException) else str(error)
        now_ms = now()
        wake_at = self._leaser.retry_at(_checked_claimed(job), now_ms)
        status = leases.fail(self.db.client, job, text, now_ms, wake_at)
        if status == "dead":
            self._leaser.report_dead()
        return bool(status)

    def release(self, job: Job, delay: Duration = 0) -> bool:
        """Put the job back, without counting the attempt."""
        now_ms = now()
        delay_ms = duration_ms(delay, "delay")
        wake_at = now_ms + delay_ms if delay_ms else None
        return bool(leases.release(self.db.client, [_checked_claimed(job)], now_ms, wake_at))

    def park(self, filter: Filter, reason: str | None = None) -> int:
        """Set the ready jobs that match aside, until they are reopened. Returns how many."""
        change = (
            "UPDATE _ngn_jobs SET status = 'parked', wake_at = NULL, updated_at = :now,"
            " fresh = 0, last_error = coalesce(:reason, last_error)"
        )
        return self._change_matching(change, filter, ["ready"], reason=reason)

    def reopen(self, filter: Filter | None = None, from_: Iterable[str] = ("parked",)) -> int:
        """Make the jobs that match ready again, with all their attempts. Returns how many."""
        return self._change_matching(REOPEN, filter, _checked_statuses(from_, "from_"))

    def prune(
        self,
        older_than: Duration,
        statuses: Iterable[str] = ("done",),
        filter: Filter | None = None,
    ) -> int:
        """Delete jobs that ended this long ago, which frees their keys. Returns how many."""
        before = now() - duration_ms(older_than, "older_than")
        chosen = _checked_statuses(statuses, "statuses")
        return self._change_matching("DELETE FROM _ngn_jobs", filter, chosen, before=before)

    def get(self, key: str | int) -> Job[Payload] | None:
        sql = f"SELECT {rows.COLUMNS} FROM _ngn_jobs WHERE queue = ? AND key = ?"
        found = self.db.execute(sql, (self.name, rows.checked_name(key, "key"))).rows
        return rows.from_row(found[0]) if found else None

    def stats(self) -> dict[str, Any]:
        """The number of jobs in each status, and `oldest_age_ms` of the oldest ready one."""
        return counts.stats(self.db.client, self.name, now())

    def work(
        self,
        handler: Callable[[Job[Payload]], object] | Callable[[Job[Payload], Handle], object],
        concurrency: int = 1,
        max: int | None = None,
        per_group: int | None = None,
        until: Until | None = None,
        worker: object = None,
        group_interval: Duration = 0,
        timeout: Duration | None = None,
    ) -> Summary:
        """Call `handler(job)` or `handler(job, handle)` on job after job. Await it in async code.

        A handler returns to complete its job, and raises to fail the attempt.
        """
        return work(
            self._leaser,
            handler,
            concurrency,
            max,
            per_group,
            until,
            worker,
            group_interval,
            timeout,
        )

    def _row(self, job: Mapping[str, Any], now_ms: int) -> tuple[object, ...]:
        return rows.to_row(job, self.name, self._max_attempts, now_ms)

    def _change_matching(
        self, change: str, filter: Filter | None, statuses: list[str], **values: object
    ) -> int:
        """Run an UPDATE or DELETE on the jobs that match. Returns how many it changed."""
        filter = filter or {}
        # Without INDEXED BY, SQLite would scan every job of the status to find a few.
        if "key" in filter:
            index = "by_key"
        elif statuses == ["ready"]:
            index = "ready"
        else:
            index = "ended"
        where = "queue = :queue"
        for field, wanted in filter.items():
            if field not in _FILTER_SQL:
                raise ValueError(
                    f"a filter has no field {field!r}; it has {', '.join(_FILTER_SQL)}"
                )
            many = isinstance(wanted, Iterable) and not isinstance(wanted, str)
            names = [rows.checked_name(each, field) for each in (wanted if many else [wanted])]
            values[field] = json.dumps(names)
            test = _FILTER_SQL[field].format("name" if index == "ready" else "group_key")
            where += f" AND {test} (SELECT value FROM json_each(:{field}))"
        if index == "ready":
            where = f"group_id IN (SELECT id FROM _ngn_groups WHERE {where})"
        elif index == "ended":
            where += f" AND {schema.ENDED}"
        if "before" in values:
            where += " AND updated_at <= :before"
        values.update(queue=self.name, now=now())
        change = change.replace("_ngn_jobs", f"_ngn_jobs INDEXED BY _ngn_jobs_{index}")
        with transaction(self.db.client) as db:
            db.execute(schema.FILE_NEW_JOBS)
            sql = f"{change} WHERE {where} AND status = "
            changed = sum(db.execute(f"{sql}'{each}'", values).rowcount for each in statuses)
            counts.advance_first_fresh(db, self.name)
        self._leaser.report_dead()
        return changed


def _checked_claimed(job: Job) -> Job:
    if not isinstance(job, Job) or job._lease is None:
        raise TypeError("this takes a job as claim() returned it")
    return job


def _checked_statuses(given: Iterable[str], field: str) -> list[str]:
    statuses = [given] if isinstance(given, str) else list(given)
    if not set(statuses) <= {"done", "dead", "parked"}:
        raise ValueError(f"{field} takes done, dead and parked, not {statuses}")
    return statuses
