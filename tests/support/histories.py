"""Made-up histories that look like a real server's, of any size."""

import contextlib
import heapq
import itertools
import json
import random
import sqlite3
import time
from typing import NamedTuple

from ngnd.store.schema import migrate

MINUTE, HOUR, DAY, MEGA = 60_000, 3_600_000, 86_400_000, 1 << 20
LOG_ROWS = 2  # of each run; their ids follow its own, as they do in a real history
UNIQUE_RUNS = 20_000  # older runs are copies of these, which SQLite makes far faster than Python


class Kind(NamedTuple):
    """A task for which a sample history is made."""

    key: str
    schedule: str
    period: int
    description: str
    command: str | None  # None: a Python task
    duration: int
    megabytes: int
    failure_rate: float
    complaint: str


# fmt: off
KINDS = (
    Kind("backup", "0 */6 * * *", 6 * HOUR, "Dump the shop's database",
         "pg_dump shop | zstd > shop.zst", 252_000, 310, 0.0,
         "pg_dump: error: could not write to output file: No space left on device"),
    Kind("scrape/prices", "*/15 * * * *", 15 * MINUTE, "Read suppliers' price lists", None,
         41_000, 140, 0.06, "TimeoutError: the read operation timed out"),
    Kind("health", "every 10m", 10 * MINUTE, "Check that the shop answers",
         "curl -fsS localhost/health", 85, 6, 0.01, "curl: (7) Failed to connect to localhost"),
    Kind("reports/sales", "0 * * * *", HOUR, "Add up the hour's orders", None,
         12_500, 220, 0.03, "KeyError: 'currency'"),
    Kind("sync-media", "*/30 * * * *", 30 * MINUTE, "Copy uploads to the mirror",
         "rsync -a /srv/media/ mirror:media/", 95_000, 48, 0.04,
         "rsync error: some files could not be transferred (code 23)"),
    Kind("sessions.cleanup", "*/20 * * * *", 20 * MINUTE, "Forget expired sessions",
         "shopctl purge-sessions", 640, 32, 0.0, "could not connect to the database"),
    Kind("renew-certs", "0 0 * * *", DAY, "Renew TLS certificates", "certbot renew -q",
         5_200, 75, 0.0, "too many requests"),
    Kind("search/reindex", "0 */2 * * *", 2 * HOUR, "Rebuild the search index",
         "shopctl reindex", 410_000, 440, 0.08, "loading 1,204,331 products"),
    Kind("mail/digest", "0 */12 * * *", 12 * HOUR, "Send the digest", None,
         28_000, 90, 0.02, "smtplib.SMTPServerDisconnected: Connection unexpectedly closed"),
    Kind("rotate-logs", "@daily", DAY, "", "logrotate /etc/shop/logrotate.conf",
         900, 9, 0.0, "error: state file is locked"),
)
# fmt: on

CODE = """timing = {schedule!r}
retry = 1


def task(ctx):
    with ctx.timing.start("fetch"):
        items = fetch(limit={limit})
    ctx.kv.set("cursor", items[-1].id)
    return {{"items": len(items)}}
"""


def create(path):
    """An empty history, open for writing."""
    db = sqlite3.connect(path, isolation_level=None)
    migrate(db, str(path))
    return db


def insert(db, table, **row):
    marks = ", ".join("?" * len(row))
    sql = f"INSERT INTO {table} ({', '.join(row)}) VALUES ({marks})"
    return db.execute(sql, list(row.values())).lastrowid


def build(path, runs=1000, tasks=10, *, now=None, seed=0):
    """Write a history of `runs` runs that ends at `now`, and return the tasks' keys.

    `backup` is failing. There are retries, skips, timeouts, an OOM kill or two, logs, timings,
    results, stored keys and two versions of each task. Nothing is running, and no scheduler is up.
    Outcomes are drawn newest first, so histories that differ only in length end in the same runs,
    and what it costs to read them can be compared.
    """
    now = now or time.time_ns() // 1_000_000
    kinds = [
        kind._replace(key=f"shop-{index // len(KINDS)}/{kind.key}") if index >= len(KINDS) else kind
        for index, kind in zip(range(tasks), itertools.cycle(KINDS))
    ]
    unique = min(runs, UNIQUE_RUNS)
    with contextlib.closing(create(path)) as db:
        db.executescript("PRAGMA synchronous = OFF; PRAGMA cache_size = -200000; BEGIN")
        versions = {kind.key: _define(db, kind, now) for kind in kinds}
        fires = list(itertools.islice(_fires_backwards(kinds, now), unique))
        chance = random.Random(seed)
        by_fire = [list(_attempts(*fire, now, chance)) for fire in fires]
        attempts = [row for rows in reversed(by_fire) for row in rows][-unique:]
        for run_id, (kind, row) in enumerate(attempts if runs else [], runs - unique + 1):
            newer = run_id > runs - unique // 3
            _record(db, kind, run_id, row | {"version_id": versions[kind.key][newer]}, chance)
        if runs > unique:
            _copy_backwards(db, runs - unique, unique, now - fires[-1][0])
        db.execute("COMMIT")
    return [kind.key for kind in kinds]


def _define(db, kind, now):
    file = f"/etc/ngn.d/{kind.key}.{'yaml' if kind.command else 'py'}"
    versions = []
    for age, timeout, limit in ((40 * DAY, "10m", 100), (DAY, "20m", 500)):
        fields = {"schedule": kind.schedule, "command": kind.command, "timeout": timeout}
        fields["limits"] = {"memory": "512M"}
        shown = {
            name: [value, f"{file}:{line}"]
            for line, (name, value) in enumerate(fields.items(), 1)
            if value
        }
        code = None if kind.command else CODE.format(schedule=kind.schedule, limit=limit)
        row = {"digest": f"{limit:x}" * 6, "definition": json.dumps(shown), "code": code}
        versions.append(insert(db, "task_versions", task=kind.key, created_at=now - age, **row))
    insert(
        db,
        "tasks",
        key=kind.key,
        defined=1,
        description=kind.description,
        schedule=kind.schedule,
        source="/etc/ngn.d",
        file=file,
        line=1,
        version_id=versions[-1],
        created_at=now - 40 * DAY,
        next_at=now - now % kind.period + kind.period,
    )
    if not kind.command:
        insert(db, "kvs", task=kind.key, key="cursor", value="48211", updated_at=now - HOUR)
    return versions


def _fires_backwards(kinds, now):
    def of(kind):
        latest = now - 2 * kind.duration - MINUTE  # so that every run is over by now
        times = itertools.count(latest - latest % kind.period, -kind.period)
        return ((at, kind) for at in times)

    return heapq.merge(*map(of, kinds), reverse=True)


def _attempts(at, kind, now, chance):
    row = {"scheduled_for": at, "due_at": at, "host": "web-1"}
    if kind.failure_rate and chance.random() < 0.01:
        reason = "previous run still in progress"
        yield kind, row | {"status": "skipped", "skip_reason": reason, "ended_at": at}
        return
    for attempt in (1,) if kind.command else (1, 2):
        broken = kind.key == "backup" and now - at < 13 * HOUR
        failed = broken or chance.random() < kind.failure_rate * attempt**2
        took = int(kind.duration * chance.uniform(0.7, 1.25) * (0.4 if failed else 1))
        row = row | {
            "attempt": attempt,
            "started_at": row["due_at"] + chance.randint(1, 3),
            "ended_at": row["due_at"] + 3 + took,
            "executor": "scope",
            "cpu_ms": int(took * chance.uniform(0.2, 0.6)),
            "memory_peak": int(kind.megabytes * MEGA * chance.uniform(0.8, 1.1)),
        }
        if not failed:
            result = None if kind.command else json.dumps({"items": chance.randint(180, 500)})
            yield kind, row | {"status": "success", "exit_code": 0, "result": result}
            return
        retried = attempt == 1 and not kind.command
        yield kind, row | {"status": "failure", "retried": retried} | _failure(kind)
        row["due_at"] = row["ended_at"] + 2000


def _failure(kind):
    if kind.key.endswith("reindex"):
        detail = "killed for going over its memory limit of 512M"
        return {"reason": "oom", "detail": detail, "signal": 9, "memory_peak": 512 * MEGA}
    if kind.key.endswith("health"):
        return {"reason": "timeout", "detail": "timed out", "signal": 15}
    if kind.command:
        return {"reason": "exit", "detail": "exited with code 1", "exit_code": 1}
    return {"reason": "throw", "detail": kind.complaint, "exit_code": 1}


def _record(db, kind, run_id, row, chance):
    if row.get("attempt", 1) > 1:
        row["retry_of"] = run_id - 1
    if row["status"] != "skipped":
        row["unit"] = f"ngn-{kind.key.replace('/', '_')}-{run_id}.scope"
    insert(db, "task_runs", id=run_id, task=kind.key, **row)
    if row["status"] == "skipped":
        return
    start, end = row["started_at"], row["ended_at"]
    stream = "stdout" if kind.command else "log"
    lines = [("info", stream, f"starting: {kind.description or kind.key}", start)]
    if row["status"] == "success":
        lines.append(("info", stream, f"done, {chance.randint(12, 9000)} items", end))
        change = f"failures_in_row = 0, last_success_at = {end}"
    else:
        lines.append(("error", "stderr", kind.complaint, end))
        change = f"failures_in_row = failures_in_row + {int(not row['retried'])}"
    db.execute(f"UPDATE tasks SET {change} WHERE key = ?", [kind.key])
    db.executemany(
        "INSERT INTO logs (id, task_run_id, seq, status, stream, value, created_at)"
        " VALUES (?, ?, ?, ?, ?, ?, ?)",
        [(LOG_ROWS * run_id + seq, run_id, seq, *line) for seq, line in enumerate(lines)],
    )
    if not kind.command:
        timing = {"label": "fetch", "started_at": start, "duration_ms": (end - start) * 0.7}
        insert(db, "timings", task_run_id=run_id, seq=len(lines), **timing)


def _copy_backwards(db, missing, block, span):
    """Fill ids 1 to `missing` with earlier copies of the runs above, and of their logs."""
    tally = db.execute("SELECT sql FROM sqlite_master WHERE name = '_run_added'").fetchone()[0]
    db.execute("DROP TRIGGER _run_added")
    shifts = dict.fromkeys(("id", "retry_of"), " - :ids")
    shifts |= dict.fromkeys(("scheduled_for", "due_at", "started_at", "ended_at"), " - :ms")
    names = [row[1] for row in db.execute("PRAGMA table_info(task_runs)")]
    copied = ", ".join(name + shifts.get(name, "") for name in names)
    for step in range(-(-missing // block), 0, -1):
        args = {"ids": step * block, "ms": step * span, "above": max(missing, step * block)}
        db.execute(f"INSERT INTO task_runs SELECT {copied} FROM task_runs WHERE id > :above", args)
        db.execute(
            "INSERT INTO logs (id, task_run_id, seq, status, stream, value, created_at)"
            f" SELECT id - {LOG_ROWS} * :ids, task_run_id - :ids, seq, status, stream, value,"
            " created_at - :ms FROM logs WHERE task_run_id > :above",
            args,
        )
    db.execute(tally)
    count = (
        "(SELECT count(*) FROM task_runs INDEXED BY runs_by_outcome WHERE task = key"
        " AND status = '{}' AND status NOT IN ('pending', 'running'))"
    )
    db.execute(
        f"UPDATE tasks SET successes = {count.format('success')},"
        f" failures = {count.format('failure')}, skips = {count.format('skipped')}"
    )
