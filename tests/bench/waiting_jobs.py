"""What a `Schedule` costs while many one-off jobs wait for later.

    python -m tests.bench.waiting_jobs [--jobs 1000 100000] [--history]

Times are the whole process's CPU, in milliseconds. With `--history`, `ngn list` reads that too.
"""

import argparse
import contextlib
import multiprocessing
import resource
import sqlite3
import subprocess
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import psutil

from tests.bench.one_offs import done, job, schedule_class
from tests.support import wait_for
from tests.support.project import BIN

_ADDS = 200
# Each copy has a key, an argument and a time of its own.
_COPY_FIRST_ROW = """
    WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < ?)
    INSERT INTO task_definitions (key, target, options)
    SELECT 'job/' || n, json_set(target, '$.args.number', n), json_set(
        options, '$.at.times[0]', strftime('%Y-%m-%dT%H:%M:%SZ', 'now', (86400 + n) || ' seconds'))
    FROM numbers, task_definitions WHERE key = 'job/0'
"""


def measure(jobs, with_history):
    figures = {}

    @contextlib.contextmanager
    def timed(name, calls=1):
        began = time.process_time()
        yield
        figures[name] = (time.process_time() - began) * 1000 / calls

    def wait_until_idle():
        before = 0
        while time.process_time() - before > 0.01:
            before = time.process_time()
            time.sleep(1)

    tomorrow = datetime.now(UTC) + timedelta(days=1)
    with tempfile.TemporaryDirectory() as folder:
        schedule = schedule_class(folder, "history" if with_history else "sqlite").background()
        schedule.add(job(0, tomorrow))
        with contextlib.closing(sqlite3.connect(f"{folder}/jobs.db")) as db, db:
            db.execute(_COPY_FIRST_ROW, [jobs])
        with timed("start"):
            schedule.start()
            wait_until_idle()
        with schedule:
            figures["memory, MB"] = psutil.Process().memory_info().rss / 2**20
            with timed("status, with no tasks"):
                assert schedule.status(with_tasks=False).ok
            with timed("status"):
                assert len(schedule.status().tasks) == jobs
            with timed("sync, as each minute"):
                schedule.sync()
            with timed("one more add", _ADDS):
                for number in range(jobs, jobs + _ADDS):
                    schedule.add(job(number, tomorrow))
                wait_until_idle()
            with timed("add one and run it"):
                schedule.add(job(-1, datetime.now(UTC)))
                wait_for(lambda: done, "the job")
            if with_history:
                figures["ngn list"] = list_cpu_ms(folder, jobs)
    return figures


def list_cpu_ms(folder, jobs):
    Path(folder, "ngn.yaml").write_text("db_path: history.db")
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    listed = subprocess.check_output([BIN / "ngn", "--root", folder, "list"])
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert listed.count(b"\n") > jobs
    return 1000 * (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, nargs="+", default=[1000, 100_000])
    parser.add_argument("--history", action="store_true")
    args = parser.parse_args()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as new:
        columns = [new.submit(measure, jobs, args.history).result() for jobs in args.jobs]
    print(f"{'jobs':22}", *(f"{jobs:12,}" for jobs in args.jobs))
    for name in columns[0]:
        print(f"{name:22}", *(f"{figures[name]:12,.2f}" for figures in columns))


if __name__ == "__main__":
    main()
