"""Claims per second on one coordinator, beside a bare INSERT and UPDATE for each fire.

    python -m tests.bench.claims [--seconds N] [--history ROWS]

Each host is a process that claims every fire, as in a fleet, and releases those that it wins.
A fire counts once, when won. The server is a throw-away PostgreSQL on loopback that syncs its disk.
"""

import argparse
import asyncio
import multiprocessing
import tempfile
import time

from ngnd.fleet.intervals import FleetIntervals
from tests.bench.sample_projects import fill_coordinator
from tests.support import postgres
from tests.support.fleet import FleetHost, at, task


def ours(url, name, burst_size, first, seconds, gate):
    async def claim():
        host = FleetHost(url, name, **FleetIntervals()._asdict())
        tasks = [
            task(f"job{n}", overlap="allow" if gate.parties > 1 else "skip")
            for n in range(burst_size)
        ]
        await host.flush()
        gate.wait()
        won, tick, began = 0, first, time.monotonic()
        while time.monotonic() < began + seconds:
            tick += 1
            for each, result in zip(
                tasks, await host.claim_all([(t, tick) for t in tasks]), strict=True
            ):
                if result.kind == "won":
                    won += 1
                    host.release(each, tick)
            host.ids.clear()
        await host.flush()
        host.die()
        return won / (time.monotonic() - began)

    return asyncio.run(claim())


def bare(url, name, burst_size, first, seconds, gate):
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        gate.wait()
        won, fire, began = 0, first, time.monotonic()
        while time.monotonic() < began + seconds:
            fire += 1
            if connection.execute(
                "INSERT INTO runs VALUES ('job', %s) ON CONFLICT DO NOTHING", [fire]
            ).rowcount:
                connection.execute(
                    "UPDATE runs SET ok = true WHERE key = 'job' AND at = %s", [fire]
                )
                won += 1
        return won / (time.monotonic() - began)


def rate(how, url, hosts, burst_size, seconds):
    first = time.time_ns() // 10**6 - 1_800_000 if how is ours else time.time_ns()
    with multiprocessing.Manager() as manager, multiprocessing.Pool(hosts) as pool:
        gate = manager.Barrier(hosts)
        cases = [(url, f"host{n}", burst_size, first, seconds, gate) for n in range(hosts)]
        return sum(pool.starmap(how, cases, chunksize=1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--history", type=int, default=1_000_000, help="rows already there")
    args = parser.parse_args()

    def show(label, how, url, hosts, burst_size):
        fires = rate(how, url, hosts, burst_size, args.seconds)
        print(f"{label:22}{hosts:6}{burst_size:12}{fires:10,.0f}{fires * hosts:10,.0f}", flush=True)

    print(f"{'':22}{'hosts':>6}{'fires/tick':>12}{'fires/s':>10}{'claims/s':>10}")
    with postgres.Postgres(durable=True) as server, tempfile.TemporaryDirectory() as folder:
        url = server.database()
        # PostgreSQL plans by the history, so its ticks are as large as those that are measured.
        keys = [f"job{n}" for n in range(1000)]
        fill_coordinator(url, keys, args.history, at(0), per_tick=len(keys))
        postgres.query(
            url, "CREATE TABLE runs (key text, at bigint, ok bool, PRIMARY KEY (key, at))"
        )
        postgres.query(url, "CHECKPOINT")
        for hosts in (1, 3):
            show("INSERT and UPDATE", bare, url, hosts, 1)
            for burst_size in (1, 1000):
                show("ngnd on PostgreSQL", ours, url, hosts, burst_size)
                show("ngnd on SQLite", ours, f"sqlite:{folder}/fleet.sqlite", hosts, burst_size)


if __name__ == "__main__":
    main()
