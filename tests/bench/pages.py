"""Time every dashboard page over HTTP, on small and large histories.

The peer is the same page at 1,000 runs: with many runs it should take at most 1.5 times as long.
"""

import argparse
import contextlib
import http.client
import sqlite3
import statistics
import sys
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from tests.support import histories
from tests.support.dashboard import serving

PAGES = (
    "",
    "?span=1h",
    "?span=7d",
    "?span=next+24h",
    "tasks",
    "tasks?q=absent",
    "tasks?kind=failing",
    "task?key=scrape/prices",
    "task?key=backup",
    "task/keys?key=scrape/prices",
    "task/versions?key=scrape/prices",
    "runs",
    "runs?task=health",
    "runs?status=failure",
    "runs?q=absent",
    "runs?task=SALES",
    "runs?status=failure&since={since}&until={until}",
    "runs/{run}",
    "runs/{chained}",
    "logs",
    "logs?task=health",
    "logs?status=error",
    "logs?q=absent",
    "logs?since={since}&until={until}",
    "queues",
    "events",
    "events?task=health",
    "state?task=health&run={run}",
    "sql?sql=SELECT+*+FROM+task_runs+ORDER+BY+id+DESC+LIMIT+20",
)


def make_history(path, runs, tasks, flood=False):
    """With `flood`, the last run has kept 200 MB of output."""
    histories.build(path, runs, tasks)
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        rows = ((runs, seq, ("x" * 99 + "\n") * 640) for seq in range(10, 3200) if flood)
        db.executemany(
            "INSERT INTO logs (task_run_id, seq, status, stream, value, created_at)"
            " VALUES (?, ?, 'info', 'stdout', ?, 0)",
            rows,
        )
        add_events_and_chains(db, runs)
    return path


def add_events_and_chains(db, runs):
    """One run in ten has an event and steps, and comes after the run before it."""
    tenth = "FROM task_runs WHERE id % 10 = (:runs - 1) % 10"
    for sql in (
        "INSERT INTO events (at, task, action, detail, account, task_run_id)"
        f" SELECT scheduled_for, task, 'trigger', '', 'root', id {tenth}",
        f"INSERT INTO run_followers SELECT id - 1, id {tenth}",
        f"UPDATE task_runs SET upstream_runs = json_array(id - 1) WHERE id IN (SELECT id {tenth})",
        "INSERT INTO steps (task_run_id, position, name, status, started_at, ended_at)"
        f" SELECT id, 1, 'all', status, started_at, ended_at {tenth}",
    ):
        db.execute(sql, {"runs": runs})


def timer(link, process, run, clock):
    """A function that fetches a page, and gives the milliseconds that took."""
    url = urlsplit(link)
    server = http.client.HTTPConnection(url.netloc)
    server.request("GET", f"/?{url.query}")
    welcome = server.getresponse()
    welcome.read()
    cookie = {"Cookie": welcome.headers["Set-Cookie"].partition(";")[0]}
    clock_id = (~process.pid << 3 | 2) if clock == "cpu" else time.CLOCK_MONOTONIC

    since, until = (
        time.strftime("%Y-%m-%dT%H:%M", time.localtime(time.time() - hours * 3600))
        for hours in (24, 12)
    )

    def fetch(page):
        address = page.format(run=run, chained=run - 1, since=since, until=until)
        start = time.clock_gettime(clock_id)
        server.request("GET", welcome.headers["Location"] + address, headers=cookie)
        response = server.getresponse()
        response.read()
        if response.status != 200:
            sys.exit(f"{page}: status {response.status}")
        return 1000 * (time.clock_gettime(clock_id) - start)

    return fetch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000_000)
    parser.add_argument("--tasks", type=int, default=50_000)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--clock", choices=("wall", "cpu"), default="wall")
    args = parser.parse_args()
    cases = {
        "1,000 runs": (1000, 10),
        f"{args.runs:,} runs": (args.runs, 10),
        f"{args.tasks:,} tasks": (20_000, args.tasks),
        "200 MB output": (1000, 10, True),
    }
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        paths = [make_history(folder / name, *case) for name, case in cases.items()]
        timers = [
            timer(*stack.enter_context(serving("--db", path)), case[0], args.clock)
            for path, case in zip(paths, cases.values(), strict=True)
        ]
        print(f"{'ms, ' + args.clock:34}", *(f"{name:>16}" for name in cases), " runs ratio")
        for page in PAGES:
            # Taken in turns, so that a busy moment costs each of them alike.
            rounds = [[fetch(page) for fetch in timers] for _ in range(args.rounds + 1)]
            medians = [statistics.median(times[1:]) for times in zip(*rounds, strict=True)]
            cells = (f"{median:16.1f}" for median in medians)
            print(f"/{page[:33]:33}", *cells, f"{medians[1] / medians[0]:10.2f}x")


if __name__ == "__main__":
    main()
