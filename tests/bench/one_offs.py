"""Adding one-off jobs to SQLite and firing them, beside APScheduler's SQLAlchemy job store.

    python -m tests.bench.one_offs [--jobs 10000 100000] [--rounds N] [--only ngnd]

Each case is a fresh process with default settings and a new file. It adds every job, one durable
transaction each, and waits until all have run and their rows are gone. The jobs are due `now`, as
they are added, or all `later`, after the last has been added. CPU is the whole process's.
The file is in $TMPDIR, which should be on a disk.
"""

import argparse
import contextlib
import json
import os
import resource
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime

done = []


def note(number):
    done.append(number)


def ngnd(path, paused):
    from ngnd import Registry, RowParser, Schedule, SqliteSource

    def start():
        registry = Registry("note", lambda ctx: note(ctx.args["number"]))
        schedule = chain.registry(registry).background()
        schedule.start()
        return schedule

    def add(number, when):
        target = {"type": "handler", "key": "note", "args": {"number": number}}
        producer.add({"key": f"job/{number}", "at": when, "target": target})

    chain = Schedule().source(SqliteSource(path)).task(RowParser).sync("60s", allow_empty=True)
    producer = chain.background() if paused else start()
    return add, start, "task_definitions"


def apscheduler(path, paused):
    from apscheduler.schedulers.background import BackgroundScheduler

    def add(number, when):
        # With its default grace of a second, it would drop the jobs that it is late for.
        scheduler.add_job(note, "date", run_date=when, args=[number], misfire_grace_time=None)

    scheduler = BackgroundScheduler(timezone="UTC")
    scheduler.add_jobstore("sqlalchemy", url=f"sqlite:///{path}")
    scheduler.start(paused=paused)
    return add, scheduler.resume, "apscheduler_jobs"


def measure(who, due, jobs):
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "jobs.db")
        add, release, table = {"ngnd": ngnd, "APScheduler": apscheduler}[who](path, due == "later")
        cpu, wall = time.process_time(), time.perf_counter()
        for number in range(jobs):
            add(number, datetime.now(UTC))
        _kept = release() if due == "later" else None
        while len(done) < jobs:
            time.sleep(0.02)
        with contextlib.closing(sqlite3.connect(path, timeout=60)) as db:
            while db.execute(f"SELECT 1 FROM {table} LIMIT 1").fetchall():
                time.sleep(0.02)
        cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    assert sorted(done) == list(range(jobs)), "each job must run once"
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"wall": wall, "cpu": cpu, "each": cpu / jobs * 10**6, "memory": peak_mb}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, nargs="+", default=[10_000])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", choices=["ngnd", "APScheduler"])
    parser.add_argument("--case", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.case:
        print(json.dumps(measure(*json.loads(args.case))))
        return
    print(f"{'':27}{'wall s':>8}{'CPU s':>8}{'CPU µs/job':>12}{'peak MB':>9}")
    for jobs in args.jobs:
        for due in ("now", "later"):
            for who in [args.only] if args.only else ["ngnd", "APScheduler"]:
                command = [sys.executable, __file__, "--case", json.dumps([who, due, jobs])]
                rounds = [json.loads(subprocess.check_output(command)) for _ in range(args.rounds)]
                row = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
                figures = "{wall:8.1f}{cpu:8.1f}{each:12.0f}{memory:9.0f}".format(**row)
                print(f"{jobs:7} {due:6} {who:12}{figures}", flush=True)


if __name__ == "__main__":
    main()
