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

from tests.bench.sample_projects import add_keep_option, ends_at, fill_coordinator, sample_projects
from tests.support import histories, postgres
from tests.support.dashboard import serving
from tests.support.project import Project
from tests.support.tasks import result_of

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
    "events?task=absent",
    "events?before={event}",
    "events?task=health&before={event}",
    "state?task=health&run={run}",
    "sql?sql=SELECT+*+FROM+task_runs+ORDER+BY+id+DESC+LIMIT+20",
)
FLEET_PAGES = (
    "",
    "task?key=backup",
    "task/keys?key=scrape/prices",
    "fleet",
    "fleet?task=health",
    "fleet?task=absent",
    "fleet?status=success",
    "fleet?status=failure",
    "fleet?status=skipped",
    "fleet?status=running",
    "fleet?task=backup&status=failure",
    "fleet?task=backup&status=pending",
    "fleet/run?host=web-2&id={run}&task=backup&at={at}",
)
# A tenth of the jobs are dead.
FILL_QUEUE = """
def task(ctx):
    queue = ctx.queue("mail")
    for start in range(0, {jobs}, 1000):
        queue.add({{"payload": n}} for n in range(start, start + 1000))
    queue.work(lambda job, handle: handle.give_up("refused"), max={jobs} // 10)
    return queue.db.client.execute("PRAGMA database_list").fetchone()[2]
"""


def add_flood(root, run):
    """The run has kept 200 MB of output."""
    with contextlib.closing(sqlite3.connect(root / "ngn.sqlite")) as db, db:
        db.executemany(
            "INSERT INTO logs (task_run_id, seq, status, stream, value, created_at)"
            " VALUES (?, ?, 'info', 'stdout', ?, 0)",
            ((run, seq, ("x" * 99 + "\n") * 640) for seq in range(10, 3200)),
        )


def timer(link, process, clock, **values):
    """A function that fetches a page, and gives the milliseconds that took."""
    url = urlsplit(link)
    server = http.client.HTTPConnection(url.netloc)
    server.request("GET", f"/?{url.query}")
    welcome = server.getresponse()
    welcome.read()
    server.close()  # the dashboard would, if the next case takes long to build
    cookie = {"Cookie": welcome.headers["Set-Cookie"].partition(";")[0]}
    clock_id = (~process.pid << 3 | 2) if clock == "cpu" else time.CLOCK_MONOTONIC

    def fetch(page):
        address = page.format(**values)
        start = time.clock_gettime(clock_id)
        server.request("GET", welcome.headers["Location"] + address, headers=cookie)
        response = server.getresponse()
        response.read()
        if response.status != 200:
            sys.exit(f"{page}: status {response.status}")
        return 1000 * (time.clock_gettime(clock_id) - start)

    return fetch


def compare(pages, timers, args):
    """`timers` has a function for each column. The ratio is of the second to the first."""
    print(f"\n{'ms, ' + args.clock:40}", *(f"{name:>16}" for name in timers), "     ratio")
    for page in pages:
        # Taken in turns, so that a busy moment costs each of them alike.
        rounds = [[fetch(page) for fetch in timers.values()] for _ in range(args.rounds + 1)]
        medians = [statistics.median(times[1:]) for times in zip(*rounds, strict=True)]
        cells = (f"{median:16.1f}" for median in medians)
        print(f"/{page[:39]:39}", *cells, f"{medians[1] / medians[0]:9.2f}x", flush=True)


def history_pages(stack, large, make_smaller, args):
    flooded = make_smaller(1000, 10)
    add_flood(flooded, 1000)
    cases = {
        "1,000 runs": (make_smaller(1000, 10), 1000),
        f"{args.runs:,} runs": (large, args.runs),
        f"{args.tasks:,} tasks": (make_smaller(20_000, args.tasks), 20_000),
        "200 MB output": (flooded, 1000),
    }
    since, until = (
        time.strftime("%Y-%m-%dT%H:%M", time.localtime(ends_at(large) / 1000 - hours * 3600))
        for hours in (24, 12)
    )
    timers = {}
    for name, (root, runs) in cases.items():
        values = {"run": runs, "chained": runs - 1, "event": runs // 10 - 10}
        served = stack.enter_context(serving("--db", root / "ngn.sqlite"))
        timers[name] = timer(*served, args.clock, since=since, until=until, **values)
    compare(PAGES, timers, args)


def fleet_pages(stack, large, make_smaller, args):
    """The coordinator has as many fires as the history has runs."""
    server = stack.enter_context(postgres.Postgres()) if args.postgres else None
    keys, latest, timers = [kind.key for kind in histories.KINDS], ends_at(large), {}
    for root, fires in ((make_smaller(1000, 10), 1000), (large, args.runs)):
        url = server.database() if server else f"sqlite:{root}/fleet.sqlite"
        if server or not (root / "fleet.sqlite").exists():
            fill_coordinator(url, keys, fires, latest)
        Project(root, f"coordinator: {url}")
        stack.callback((root / "ngn.yaml").unlink)
        served = stack.enter_context(serving("--root", root))
        timers[f"{fires:,} fires"] = timer(*served, args.clock, run=fires, at=latest)
    compare(FLEET_PAGES, timers, args)


def queue_page(stack, large, make_smaller, args):
    """It reads the queue's own database, through a scheduler, and no runs. So the queue grows."""
    timers = {}
    for jobs in (1000, args.jobs):
        project = Project(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.callback(project.close)
        path = result_of(project.start(), FILL_QUEUE.format(jobs=jobs))
        served = stack.enter_context(serving("--root", project.root))
        timers[f"{jobs:,} jobs"] = timer(*served, args.clock, path=path)
    compare(["queue?task=job&name=mail&path={path}"], timers, args)


def main():
    groups = {"history": history_pages, "fleet": fleet_pages, "queue": queue_page}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000_000)
    parser.add_argument("--tasks", type=int, default=50_000)
    parser.add_argument("--jobs", type=int, default=1_000_000, help="in the large queue")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", choices=groups)
    parser.add_argument(
        "--clock", choices=("wall", "cpu"), default="wall", help="cpu is the dashboard's own"
    )
    parser.add_argument(
        "--postgres", action="store_true", help="a throw-away coordinator, in place of SQLite"
    )
    add_keep_option(parser)
    args = parser.parse_args()
    with sample_projects(args.keep, args.runs) as projects:
        for name in [args.only] if args.only else groups:
            with contextlib.ExitStack() as stack:
                groups[name](stack, *projects, args)


if __name__ == "__main__":
    main()
