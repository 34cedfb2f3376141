import contextlib
import itertools
import random
import sqlite3

import pytest

from ngnd.api import history, user_sql
from ngnd.api.history import STATUSES, History
from ngnd.api.queues import known_queues
from ngnd.api.task_states import TaskStates
from ngnd.system.sqlite import open_readonly
from tests.support import histories

NOW = 1_800_000_000_000


@pytest.mark.parametrize("seed", range(3))
def test_runs_are_those_that_a_plain_filter_finds(db, seed, monkeypatch):
    monkeypatch.setattr(history, "_TIME_SAMPLE_ROWS", 40)
    rng = random.Random(seed)
    db.execute("BEGIN")
    for number in range(1, 600):
        # Roughly in order, with old catch-ups and a spell under a clock that was years ahead.
        at = number * 10 + rng.randint(0, 100) - 3000 * (rng.random() < 0.05)
        at += 10**9 * (100 < number < 110)
        row = {"task": rng.choice("abc"), "status": rng.choice(STATUSES)}
        histories.insert(db, "task_runs", id=number * 2, scheduled_for=at, **row)
    everything = History(db).select("SELECT * FROM task_runs ORDER BY id DESC")
    for task, status, since, before, limit in itertools.product(
        [None, "a"], [None, *STATUSES], [None, 0, 3000, 5900, 10**10], [None, 500], [3, 999]
    ):
        expected = [
            row
            for row in everything
            if task in (None, row["task"]) and status in (None, row["status"])
            if (since is None or row["scheduled_for"] >= since) and row["id"] < (before or 10**6)
        ]
        found = History(db).runs(task=task, status=status, since=since, before=before, limit=limit)
        assert found == expected[:limit]


def steps(db, read):
    """The work that SQLite does, counted in tens of its own instructions."""
    ticks = []
    db.set_progress_handler(lambda: ticks.append(None), 10)
    read(db)
    return len(ticks)


@pytest.mark.parametrize(
    "read",
    [
        lambda history: TaskStates(history, NOW).possibly_faulty,
        lambda history: history.upcoming(NOW, 3),
        lambda history: history.removed_task_keys(),
        known_queues,
    ],
)
def test_finding_a_few_tasks_does_not_read_the_others(tmp_path, read):
    work = []
    for tasks in (10, 2000):
        histories.build(tmp_path / str(tasks), 0, tasks, now=NOW)
        with contextlib.closing(open_readonly(str(tmp_path / str(tasks)))) as db:
            work.append(steps(db, lambda db: read(History(db))))
    assert work[1] <= work[0] + 10


def test_work_does_not_grow_with_the_history(tmp_path, monkeypatch):
    monkeypatch.setattr(histories, "UNIQUE_RUNS", 2000)
    monkeypatch.setattr(history, "_TIME_SAMPLE_ROWS", 100)
    both = []
    for size in (2000, 40_000):
        histories.build(tmp_path / str(size), size, now=NOW)
        both.append(open_readonly(str(tmp_path / str(size))))
    reads = [
        lambda db, filters=filters: History(db).runs(**filters, limit=2)
        for task in (None, "renew-certs")
        for status in (None, *STATUSES)
        for since in (None, 0, NOW - 3_600_000)
        for filters in [{"task": task, "status": status, "since": since}]
    ]
    reads += [
        lambda db: History(db).open_runs(),
        lambda db: History(db).latest_started("backup"),
        lambda db: History(db).attempts(History(db).runs(limit=1)[0]),
        lambda db: History(db).logs(History(db).runs(limit=1)[0]["id"]),
        lambda db: History(db).log_tail(History(db).runs(limit=1)[0]["id"], 5),
    ]
    for read in reads:
        small, large = (steps(db, read) for db in both)
        assert large <= small + 5, read.__defaults__
    for db in both:
        db.close()


def test_tail_counts_lines_within_rows(db, add_run):
    run = add_run(output=["1\n2\n3", "4", "5\n6"])
    for lines in range(8):
        tail = [line for row in History(db).log_tail(run, lines) for line in row["value"].split()]
        assert tail == list("123456")[max(0, 6 - lines) :]


def test_a_reused_pid_is_not_the_scheduler(db, seems_live):
    assert History(db).daemon()["alive"]
    db.execute("UPDATE daemon SET identity = identity || '1'")
    assert not History(db).daemon()["alive"]


COUNTING = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT {} FROM n"


def test_the_console_keeps_to_its_limits(project, db):
    def ask(sql, seconds=60):
        with contextlib.closing(open_readonly(project.locations.history)) as reading:
            return user_sql.limited_query(
                reading, sql, max_rows=3, max_bytes=10_000, timeout_s=seconds
            )

    assert ask("SELECT 1 AS a") == (["a"], [(1,)], False)
    assert ask(COUNTING.format("i")) == (["i"], [(1,), (2,), (3,)], True)
    assert len(ask(COUNTING.format("zeroblob(6000)")).rows) == 1
    with pytest.raises(sqlite3.Error, match="too big"):
        ask("SELECT zeroblob(20000)")
    with pytest.raises(sqlite3.Error, match="stopped after"):
        ask(COUNTING.format("count(*)"), seconds=0.01)
    with pytest.raises(sqlite3.Error, match="only reading"):
        ask("DELETE FROM logs")
