"""Projects with made-up histories and fleets' tables, for the benchmarks that read them."""

import contextlib
import json
import sqlite3
import tempfile
import time
from pathlib import Path

from ngnd.core import words
from ngnd.core.queues import QueueCount
from ngnd.core.run import TaskState
from ngnd.fleet import schema
from ngnd.fleet.connections import open_connection
from ngnd.store.records import encode_task_state
from tests.support import histories

_BUILD_TIMEOUT_S = 3600
_FIRES_PER_STEP = 500_000

# Ticks are a second apart, up to `:latest`. One fire in 17 failed, but never one of `backup`; one
# in 89 was retried; and none was skipped. Rare and absent values are the hard cases for a filter.
_ADD_FIRES = """WITH RECURSIVE numbers (n) AS (
    SELECT CAST(:first AS bigint) UNION ALL SELECT n + 1 FROM numbers WHERE n < :last),
keys AS MATERIALIZED ({rows keys: nth bigint, key text})
INSERT INTO ngn_fires (key, scheduled_for, last_for, trigger, status, host, run_id, attempt,
    started_at, ended_at, reported)
SELECT key, at, at, 'schedule',
    CASE WHEN n / 17 * 17 = n AND key != 'backup' THEN 'failure' ELSE 'success' END,
    'web-2', :fires - n, CASE WHEN n / 89 * 89 = n THEN 2 ELSE 1 END, at, at + 500, 1
FROM (SELECT n, :latest - 1000 * (n / :per_tick) AS at FROM numbers) fires
JOIN keys ON nth = n - n / :tasks * :tasks"""
_ADD_TASKS = """INSERT INTO ngn_tasks (key)
SELECT key FROM ({rows keys: nth bigint, key text}) keys WHERE true ON CONFLICT DO NOTHING"""


def add_keep_option(parser):
    parser.add_argument(
        "--keep",
        type=Path,
        metavar="FOLDER",
        help="build the large history there, or use the one that is there (4 GB for 10,000,000)",
    )


@contextlib.contextmanager
def sample_projects(keep, runs):
    """Gives the root of a project with that many runs, and a function that makes smaller ones.

    All their histories end at the same moment, even if the large one was kept from earlier.
    """
    with tempfile.TemporaryDirectory() as folder:
        large = (keep or Path(folder)) / f"{runs}-runs"
        stamp = large / "ends-at"  # written last, so that a build that was cut short is not used
        if not stamp.exists():
            now = time.time_ns() // 1_000_000
            _make_project(large, runs, 10, now)
            stamp.write_text(str(now))

        def make_smaller(runs, tasks):
            root = Path(tempfile.mkdtemp(dir=folder))
            _make_project(root, runs, tasks, ends_at(large))
            return root

        yield large, make_smaller


def ends_at(large):
    return int((large / "ends-at").read_text())


def _make_project(root, runs, tasks, now):
    root.mkdir(parents=True, exist_ok=True)
    path = root / "ngn.sqlite"
    path.unlink(missing_ok=True)
    histories.build(path, runs, tasks, now=now)
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        _add_events_and_chains(db, runs)
        _add_task_states(db, now)


def _add_task_states(db, now):
    """These make a row of `tasks` as wide as a scheduler does. Each `mail/digest` has a queue."""
    for kind in histories.KINDS:
        state = TaskState(timing=f"{kind.schedule} UTC", cursor=now, last_success_at=now)
        if kind.key == "mail/digest":
            state.queues = (QueueCount("/srv/mail.db", "mail"),)
        stored = json.dumps(encode_task_state(state), separators=(",", ":"))
        db.execute(
            "UPDATE tasks SET _state = ?, schedule_words = ? WHERE schedule = ?",
            [stored, words.schedule(kind.schedule, "UTC"), kind.schedule],
        )


def _add_events_and_chains(db, runs):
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


def fill_coordinator(url, keys, fires, latest, per_tick=1):
    """Make the shared tables, with fires that the keys take in turns.

    The newest is that of the first key. It was due at `latest`, and is run `fires` of `web-2`.
    """
    values = {"keys": [{"nth": nth, "key": key} for nth, key in enumerate(keys)]}
    values |= {"tasks": len(keys), "fires": fires, "latest": latest, "per_tick": per_tick}
    with contextlib.closing(open_connection(url, _BUILD_TIMEOUT_S)) as connection:
        schema.migrate(connection)
        connection.exchange([_ADD_TASKS], [], values)
        for first in reversed(range(0, fires, _FIRES_PER_STEP)):
            last = min(first + _FIRES_PER_STEP, fires) - 1
            connection.exchange([_ADD_FIRES], [], values | {"first": first, "last": last})
        connection.exchange(["{postgres_only ANALYZE}"], [], {})  # as autovacuum would have
