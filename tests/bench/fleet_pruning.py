"""How long a fleet takes to forget many one-off jobs, and how long a claim may wait for that.

    python -m tests.bench.fleet_pruning [--jobs 100000] [--tasks 50000]

Beside the jobs, which are all past their retention, are recurring tasks with ten old fires each,
which must stay. No exchange should come near the 5 s after which a host gives up on it.
"""

import argparse
import asyncio
import contextlib
import statistics
import tempfile
import time

from ngnd.core.settings import Retention
from ngnd.fleet.connections import open_connection
from tests.bench.sample_projects import fill_coordinator
from tests.support import postgres
from tests.support.fleet import FleetHost, at, select, until


def fill(url, jobs, tasks):
    fill_coordinator(url, [f"job/{n}" for n in range(jobs)], jobs, at(-3600))
    with contextlib.closing(open_connection(url, 600)) as connection:
        connection.exchange(["UPDATE ngn_tasks SET one_off_until = :at"], [], {"at": at(-3600)})
    fill_coordinator(url, [f"task{n}" for n in range(tasks)], 10 * tasks, at(-3600))


async def prune(url):
    """Returns the seconds that each exchange of one pruning took."""
    host = FleetHost(url, "a", retention=Retention(age=60_000), prune_s=300, heartbeat_s=1)
    pruner, times = host.coordinator.pruner, []
    add_to, advance = pruner.add_to, pruner.advance
    began = 0.0

    def timed_add_to(exchange):
        nonlocal began
        began = time.monotonic()
        add_to(exchange)

    def timed_advance(rows):
        times.append(time.monotonic() - began)
        advance(rows)

    pruner.add_to, pruner.advance = timed_add_to, timed_advance
    await until(lambda: times and not pruner.stage, "the pruning", 3600)
    host.die()
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--tasks", type=int, default=50_000)
    args = parser.parse_args()
    with postgres.Postgres(durable=True) as server, tempfile.TemporaryDirectory() as folder:
        for name, url in (("PostgreSQL", server.database()), ("SQLite", f"sqlite:{folder}/fleet")):
            fill(url, args.jobs, args.tasks)
            times = asyncio.run(prune(url))
            counts = "SELECT (SELECT count(*) FROM ngn_tasks) AS tasks, count(*) FROM ngn_fires"
            assert select(url, counts) == [(args.tasks, 10 * args.tasks)]
            print(
                f"{name:12}{sum(times):6.1f} s in {len(times)} exchanges:"
                f" median {statistics.median(times):.2f} s, longest {max(times):.2f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
