"""Adding one-off jobs and firing them, beside APScheduler's SQLAlchemy job store.

    python -m tests.bench.one_offs [--jobs 10000 100000] [--rounds N] [--only ngnd] [--setup ...]

Each case is a fresh process with default settings and a new database. It adds every job, one
durable transaction each, and waits until all have run and their rows are gone. The jobs are due
`now`, as they are added, or all `later`, after the last has been added. CPU is the whole process's.
The files are in $TMPDIR, which should be on a disk.

The peer has nothing like the setups `async`, `coordinator` and `history`, so they are ngnd's alone.
"""

import argparse
import asyncio
import contextlib
import json
import resource
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime

SETUPS = ("sqlite", "postgres", "async", "coordinator", "history")
SETUPS_OF_PEER = ("sqlite", "postgres")

done = []


def note(number):
    done.append(number)


def job(number, when):
    target = {"type": "handler", "key": "note", "args": {"number": number}}
    return {"key": f"job/{number}", "at": when, "target": target}


def schedule_class(folder, setup="sqlite", url=None):
    from ngnd import PostgresSource, Registry, RowParser, Schedule, SqliteSource

    source = PostgresSource(url) if url else SqliteSource(f"{folder}/jobs.db")
    registry = Registry("note", lambda ctx: note(ctx.args["number"]))
    chain = Schedule().source(source).task(RowParser).registry(registry)
    if setup == "coordinator":
        chain = chain.coordinator(f"sqlite:{folder}/fleet.db")
    elif setup == "history":
        chain = chain.executor("process").history(f"{folder}/history.db")
    return chain.sync("60s", allow_empty=True)


# Each of the next three adds the jobs, and calls `wait` while they run.


def ngnd(chain, jobs, is_paused, wait):
    schedule = chain.background()
    if not is_paused:
        schedule.start()
    for number in range(jobs):
        schedule.add(job(number, datetime.now(UTC)))
    with schedule:
        wait()


async def ngnd_async(chain, jobs, is_paused, wait):
    schedule = chain()
    if not is_paused:
        await schedule.start()
    for number in range(jobs):
        await schedule.add(job(number, datetime.now(UTC)))
    async with schedule:
        await asyncio.to_thread(wait)


def apscheduler(scheduler, jobs, is_paused, wait):
    scheduler.start(paused=is_paused)
    for number in range(jobs):
        # With its default grace of a second, it would drop the jobs that it is late for.
        when = datetime.now(UTC)
        scheduler.add_job(note, "date", run_date=when, args=[number], misfire_grace_time=None)
    scheduler.resume()
    wait()
    scheduler.shutdown()


def peer_scheduler(folder, url):
    from apscheduler.schedulers.background import BackgroundScheduler

    scheduler = BackgroundScheduler(timezone="UTC")
    store = url.replace("://", "+psycopg://") if url else f"sqlite:///{folder}/jobs.db"
    scheduler.add_jobstore("sqlalchemy", url=store, tablename="task_definitions")
    return scheduler


def measure(who, due, jobs, setup="sqlite", url=None):
    def has_rows():
        query = "SELECT 1 FROM task_definitions LIMIT 1"
        if url:
            import psycopg

            with psycopg.connect(url) as db:
                return db.execute(query).fetchall()
        with contextlib.closing(sqlite3.connect(f"{folder}/jobs.db", timeout=60)) as db:
            return db.execute(query).fetchall()

    def wait():
        while len(done) < jobs or has_rows():
            time.sleep(0.02)

    with tempfile.TemporaryDirectory() as folder:
        made = schedule_class(folder, setup, url) if who == "ngnd" else peer_scheduler(folder, url)
        cpu, wall = time.process_time(), time.perf_counter()
        if setup == "async":
            asyncio.run(ngnd_async(made, jobs, due == "later", wait))
        else:
            (ngnd if who == "ngnd" else apscheduler)(made, jobs, due == "later", wait)
        cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    assert sorted(done) == list(range(jobs)), "each job must run once"
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return {"wall": wall, "cpu": cpu, "each": cpu / jobs * 10**6, "memory": peak_mb}


def measure_in_new_process(server, who, due, jobs, setup):
    url = server.database() if setup == "postgres" else None
    case = json.dumps([who, due, jobs, setup, url])
    return json.loads(
        subprocess.check_output([sys.executable, "-m", __spec__.name, "--case", case])
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, nargs="+", default=[10_000])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", choices=["ngnd", "APScheduler"])
    parser.add_argument("--due", choices=["now", "later"], nargs="+", default=["now", "later"])
    parser.add_argument("--setup", choices=SETUPS, nargs="+", default=["sqlite"])
    parser.add_argument("--case", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.case:
        print(json.dumps(measure(*json.loads(args.case))))
        return
    from tests.support import postgres  # not in a case, whose memory would include pytest's

    cases = [
        (who, due, jobs, setup)
        for jobs in args.jobs
        for setup in args.setup
        for due in args.due
        for who in ("ngnd", "APScheduler")
        if args.only in (None, who) and (who == "ngnd" or setup in SETUPS_OF_PEER)
    ]
    needs_server = "postgres" in args.setup
    print(f"{'':39}{'wall s':>8}{'CPU s':>8}{'CPU µs/job':>12}{'peak MB':>9}")
    with postgres.Postgres(durable=True) if needs_server else contextlib.nullcontext() as server:
        for case in cases:
            rounds = [measure_in_new_process(server, *case) for _ in range(args.rounds)]
            row = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
            figures = "{wall:8.1f}{cpu:8.1f}{each:12.0f}{memory:9.0f}".format(**row)
            print("{2:7} {3:12}{1:6} {0:12}".format(*case) + figures, flush=True)


if __name__ == "__main__":
    main()
