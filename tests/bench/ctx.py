"""The time that each `ctx` call takes, inside a task under a real scheduler."""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.support.project import Project
from tests.support.tasks import result_of

TASK = """
import time
from statistics import median

def hold(ctx):
    with ctx.lock("name"):
        pass

def task(ctx):
    large, steps = "x" * 100_000, [{"id": "1", "up": "CREATE TABLE t (n)"}]
    db, queue = lambda: ctx.sqlite.init_db("bench.db", steps), []
    calls = {
        "log.info": lambda: ctx.log.info("a line"),
        "timing.start, stop": lambda: ctx.timing.start("label")(),
        "run.signal.aborted": lambda: ctx.run.signal.aborted,
        "kv.set": lambda: ctx.kv.set("small", "value"),
        "kv.get": lambda: ctx.kv.get("small"),
        "kv.set, 100 kB": lambda: ctx.kv.set("large", large),
        "kv.get, 100 kB": lambda: ctx.kv.get("large"),
        "kv.delete": lambda: ctx.kv.delete("small"),
        "lock, unlock": lambda: hold(ctx),
        "sqlite.execute, select": lambda: ctx.sqlite.execute("SELECT 1"),
        "sqlite.init_db": db,
        "sqlite.execute, create": lambda: ctx.sqlite.execute("CREATE TABLE IF NOT EXISTS t (n)"),
        "sqlite.execute, insert": lambda: ctx.sqlite.execute("INSERT INTO t VALUES (1)"),
        "sqlite.execute, 100 kB": lambda: ctx.sqlite.execute("INSERT INTO t VALUES (?)", [large]),
        "sqlite.batch of 100": lambda: ctx.sqlite.batch(["INSERT INTO t VALUES (1)"] * 100),
        "queue": lambda: queue.append(ctx.queue("q")),
        "queue.add": lambda: queue[0].add({"payload": 1}),
        "queue.claim, complete": lambda: queue[0].complete(*queue[0].claim()),
        "queue.stats": lambda: queue[0].stats(),
        "queue.work, empty": lambda: queue[0].work(print),
    }
    rows = {}
    for name, call in calls.items():
        times = []
        for _ in range(200):
            start = time.perf_counter()
            call()
            times.append((time.perf_counter() - start) * 1e6)
        ctx.kv.get("drained")
        rows[name] = times[0], median(times), max(times[1:])
    return rows
"""


def main():
    with tempfile.TemporaryDirectory() as folder:
        project = Project(folder).start()
        try:
            rows = result_of(project, TASK)
        finally:
            project.close()
    print(f"{'microseconds':26}{'first':>10}{'median':>10}{'worst':>10}")
    for name, times in rows.items():
        print(f"{name:26}" + "".join(f"{each:10.1f}" for each in times))


if __name__ == "__main__":
    main()
