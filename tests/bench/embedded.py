"""An embedded handler's start delay and CPU per fire, beside APScheduler's.

    python -m tests.bench.embedded [--ticks N] [--rounds N] [--tasks 1 1000]

Each case is a fresh process whose tasks all fire every second, with default settings. The handler
itself reads the clock. CPU is the whole process's, all threads, over whole ticks.
"""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import time

WARM_UP = 2  # ticks
starts = []


def handler():
    starts.append(time.time_ns())


async def async_handler():
    starts.append(time.time_ns())


async def ngnd(who, function, tasks):
    from ngnd import Registry, Schedule

    target = {"type": "handler", "key": "job"}
    rows = [{"key": f"job{n}", "expression": "* * * * * *", "target": target} for n in range(tasks)]
    schedule = Schedule().source(lambda: rows).task(dict).registry(Registry("job", function))()
    await schedule.start()
    return schedule


async def apscheduler(who, function, tasks):
    from apscheduler.schedulers.asyncio import AsyncIOScheduler
    from apscheduler.schedulers.background import BackgroundScheduler

    kind = AsyncIOScheduler if "asyncio" in who else BackgroundScheduler
    scheduler = kind(timezone="UTC")
    for _ in range(tasks):
        scheduler.add_job(function, "cron", second="*")
    scheduler.start()
    return scheduler


async def measure(who, kind, tasks, ticks):
    start = ngnd if who == "ngnd" else apscheduler
    _kept = await start(who, async_handler if kind == "async" else handler, tasks)
    await asyncio.sleep(WARM_UP + 1.6 - time.time() % 1)  # to a quiet moment between ticks
    starts.clear()
    cpu = time.process_time()
    await asyncio.sleep(ticks)
    cpu = time.process_time() - cpu
    delays = sorted(at % 10**9 / 10**6 for at in starts)
    return {
        "fires": len(delays),
        "median": statistics.median(delays),
        "p99": delays[len(delays) * 99 // 100],
        "cpu": cpu / len(delays) * 10**6,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ticks", type=int, default=33)  # ngnd reads that many fires ahead
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--tasks", type=int, nargs="+", default=[1, 1000])
    parser.add_argument("--case", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.case:
        print(json.dumps(asyncio.run(measure(*json.loads(args.case), args.ticks))))
        return
    print(f"{'':34}{'fires':>8}{'median ms':>11}{'p99 ms':>9}{'CPU µs/fire':>13}")
    for tasks in args.tasks:
        for kind in ("sync", "async"):
            results = {"ngnd": [], "APScheduler, asyncio": []}
            results |= {"APScheduler, thread": []} if kind == "sync" else {}
            for who in [*results] * args.rounds:
                case = ["--ticks", str(args.ticks), "--case", json.dumps([who, kind, tasks])]
                results[who].append(
                    json.loads(subprocess.check_output([sys.executable, __file__, *case]))
                )
            for who, rounds in results.items():
                row = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
                figures = "{fires:8.0f}{median:11.2f}{p99:9.2f}{cpu:13.0f}".format(**row)
                print(f"{tasks:5} {kind:6} {who:21}{figures}", flush=True)


if __name__ == "__main__":
    main()
