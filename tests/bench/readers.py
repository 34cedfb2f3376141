"""Time every reading command, on small and large histories.

The peer is the start-up of `python3 -c "import sqlite3, json"`. A command should take under five
times that, and under 1.5 times as long with many runs as with few.
"""

import argparse
import contextlib
import os
import sqlite3
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from ngnd.api.history import History
from ngnd.system.identity import process_identity
from tests.bench.sample_projects import add_keep_option, sample_projects
from tests.support import histories

NGN = str(Path(sys.executable).with_name("ngn"))
PEER = [os.path.realpath(sys.executable), "-c", "import sqlite3, json"]  # outside any venv
COMMANDS = (
    "status",
    "status --json",
    "runs",
    "runs health",
    "runs --status failure",
    "runs sessions.cleanup --status failure",
    "runs --since 1h",
    "runs --since 3650d --status running",
    "runs renew-certs --since 2d",
    "show RUN",
    "logs RUN",
    "logs backup",
    "events",
    "events --json",
    "events health",
    "events --since 2d",
    "events renew-certs --since 3650d",
    "list",
    "list --json",
    "explain backup",
    "next",
    "next backup",
    "sql SELECT(1)",
)


@contextlib.contextmanager
def standing_in_for_scheduler(root):
    """Has the history say that this process is its scheduler. Gives the newest run's id."""
    with contextlib.closing(sqlite3.connect(root / "ngn.sqlite", isolation_level=None)) as db:
        db.execute("PRAGMA journal_mode = WAL")
        me = {"pid": os.getpid(), "identity": process_identity(os.getpid()), "started_at": 0}
        histories.insert(db, "daemon", host="web-1", executor="scope", version="", **me)
        # In a history that was kept, they would have passed, and every task would be behind.
        soon = time.time_ns() // 1_000_000 + histories.HOUR
        db.execute("UPDATE tasks SET next_at = max(next_at, ?)", [soon])
        try:
            yield History(db).runs(limit=1)[0]["id"]
        finally:
            db.execute("DELETE FROM daemon")


def time_once(argv, clock):
    quiet = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
    started = time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawn(argv[0], argv, os.environ, file_actions=quiet), 0)
    elapsed = time.perf_counter() - started
    if os.waitstatus_to_exitcode(status) != ("status" in argv):  # no scheduler answers, so it is 1
        sys.exit(f"failed: {' '.join(argv)}")
    return 1000 * (usage.ru_utime + usage.ru_stime if clock == "cpu" else elapsed)


def medians(commands, rounds, clock):
    """Taken in turns, so that a busy moment costs each of them alike."""
    times = [[time_once(argv, clock) for argv in commands] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000_000, help="a tenth have an event")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--clock", choices=("wall", "cpu"), default="wall")
    parser.add_argument("--only", default="", metavar="WORD", help="the commands that begin so")
    add_keep_option(parser)
    args = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with contextlib.ExitStack() as stack:
        large, make_smaller = stack.enter_context(sample_projects(args.keep, args.runs))
        sizes = {
            "1,000 runs": make_smaller(1000, 10),
            f"{args.runs:,} runs": large,
            "5,000 tasks": make_smaller(20_000, 5000),
            "50,000 tasks": make_smaller(20_000, 50_000),
        }
        roots = sizes.values()
        newest = [stack.enter_context(standing_in_for_scheduler(root)) for root in roots]
        print(f"{args.clock} ms (and times the peer's); growth is many runs against few")
        print(f"{'ngn':<40}{'peer':>6}{''.join(f'{name:>17}' for name in sizes)}{'growth':>8}")
        for command in [each for each in COMMANDS if each.startswith(args.only)]:
            argvs = [
                [NGN, "--root", str(root), *command.replace("RUN", str(run)).split()]
                for root, run in zip(roots, newest, strict=True)
            ]
            peer, *ours = medians([PEER, *argvs], args.rounds, args.clock)
            cells = "".join(f"{f'{ms:.0f} ({ms / peer:.1f}x)':>17}" for ms in ours)
            print(f"{command:<40}{peer:>6.0f}{cells}{ours[1] / ours[0]:>7.2f}x", flush=True)


if __name__ == "__main__":
    main()
