"""The queue beside huey's consumer, and with 1,000 and 1,000,000 jobs waiting.

Both write SQLite in WAL mode with synchronous=NORMAL, and add one job per call. Ours runs as a
task under a real scheduler. Usage: queues.py [LARGE BACKLOG]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.support.project import BIN, Project
from tests.support.tasks import result_of

JOBS = 20_000

HUEY = """
import os, signal, time
from huey import SqliteHuey
from huey.storage import SqliteStorage

class Storage(SqliteStorage):
    def _create_connection(self):
        connection = super()._create_connection()
        connection.execute("PRAGMA synchronous = NORMAL")
        return connection

huey = SqliteHuey(filename="huey.db", storage_class=Storage, results=False)
started = []

@huey.task()
def job(n, last):
    if not started:
        started.append(time.perf_counter())
    if last:
        print(time.perf_counter() - started[0], flush=True)
        os.kill(os.getpid(), signal.SIGINT)

def fill(count):
    start = time.perf_counter()
    for n in range(count):
        job(n, n == count - 1)
    print(time.perf_counter() - start)
"""

OURS = """
import time

def task(ctx):
    ctx.sqlite.destroy_db()
    queue = ctx.queue("bench")
    start = time.perf_counter()
    if {bulk}:
        queue.add({{"payload": n}} for n in range({jobs}))
    else:
        for n in range({jobs}):
            queue.add({{"payload": n}})
    added = time.perf_counter()
    assert queue.work(lambda job: None)["done"] == {jobs}
    return added - start, time.perf_counter() - added
"""

# The backlog stays as it is: each round adds as many jobs as it works.
BACKLOG = """
import statistics, time

def task(ctx):
    ctx.sqlite.destroy_db()
    queue = ctx.queue("bench")
    make = lambda n: {{"key": f"k{{n}}", "payload": n, **{shape}}}
    for start in range(0, {size}, 50_000):
        queue.add(make(n) for n in range(start, min(start + 50_000, {size})))
    rates = []
    for start in range({size}, {size} + 15 * 500, 500):
        began = time.process_time()
        queue.add(make(n) for n in range(start, start + 500))
        done = queue.work(lambda job: None, max={runnable})["done"]
        rates.append(done / (time.process_time() - began))
    return statistics.median(rates)
"""
SHAPES = {
    "no groups": ("{}", 500),
    "one group": ('{"group": "g"}', 500),
    "100 groups": ('{"group": n % 100}', 500),
    "a group each": ('{"group": n}', 500),
    "groups in no order": ('{"group": hex(n * 2654435761 % 2**32)}', 500),
    "a priority each": ('{"priority": n * 7919 % 1000003}', 500),
    "nine in ten delayed": ('{"delay": "1h" if n % 10 else 0, "priority": n % 10}', 50),
    "all mixed": ('{"group": n % 333, "priority": n % 7, "delay": "1h" if n % 2 else 0}', 250),
}


def huey(folder):
    (folder / "peer.py").write_text(HUEY)
    commands = (
        [sys.executable, "-c", f"import peer; peer.fill({JOBS})"],
        [next(BIN.glob("huey_consumer*")), "peer.huey", "--quiet", "--no-periodic"],
    )
    return [float(subprocess.check_output(each, cwd=folder, timeout=600)) for each in commands]


def main():
    large = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
    with tempfile.TemporaryDirectory() as folder:
        project = Project(Path(folder) / "project").start()
        try:
            rows = {"huey": huey(Path(folder))}
            for name, bulk in (("ngnd", False), ("ngnd, one add call", True)):
                rows[name] = result_of(project, OURS.format(jobs=JOBS, bulk=bulk))
            print(f"{'jobs/s':22}{'add':>10}{'work':>10}{'both':>10}{'x huey':>10}")
            for name, (add, work) in rows.items():
                rates = "".join(f"{JOBS / each:10.0f}" for each in (add, work, add + work))
                print(f"{name:22}{rates}{sum(rows['huey']) / (add + work):10.1f}")
            print(f"\n{'jobs/s of CPU, waiting':22}{1000:>10}{large:>10}{'ratio':>10}")
            for name, (shape, runnable) in SHAPES.items():
                few, many = (
                    result_of(project, BACKLOG.format(size=size, shape=shape, runnable=runnable))
                    for size in (1000, large)
                )
                print(f"{name:22}{few:10.0f}{many:10.0f}{many / few:10.2f}", flush=True)
        finally:
            project.close()


if __name__ == "__main__":
    main()
