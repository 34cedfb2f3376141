import contextlib
import os
import time

import pytest

from ngnd.system.identity import process_identity
from tests.support import histories
from tests.support.project import BIN
from tests.support.project import report as report_of
from tests.support.terminals import Running


@pytest.fixture
def db(project):
    """The project's history, empty and open for writing."""
    with contextlib.closing(histories.create(project.locations.history)) as connection:
        yield connection


@pytest.fixture
def add_run(db):
    """Write a row of task_runs, with its task and its output, and return its id."""

    def add(task="job", status="success", *, ago=60_000, output=(), **columns):
        at = time.time_ns() // 1_000_000 - ago
        sql = "INSERT OR IGNORE INTO tasks (key, defined, schedule) VALUES (?, 1, '@daily')"
        db.execute(sql, [task])
        row = {"scheduled_for": at, "due_at": at, "started_at": at + 2, "ended_at": at + 500}
        run = histories.insert(db, "task_runs", task=task, status=status, **row | columns)
        for seq, value in enumerate(output):
            line = {"status": "info", "stream": "stdout", "value": value, "created_at": at}
            histories.insert(db, "logs", task_run_id=run, seq=seq, **line)
        return run

    return add


@pytest.fixture
def seems_live(db):
    """Have the history name a living process as its scheduler."""
    me = {"pid": os.getpid(), "identity": process_identity(os.getpid()), "started_at": 0}
    histories.insert(db, "daemon", host="here", executor="process", version="0", **me)


@pytest.fixture
def report(project):
    """A command's JSON."""
    return lambda *args: report_of(project, *args)


@pytest.fixture
def launch(project):
    """Start a command, and end it with the test."""
    with contextlib.ExitStack() as stack:

        def start(*args, columns=None, **environment):
            argv = [BIN / "ngn", "--root", project.root, *args]
            env = {**os.environ, "TERM": "xterm", "NO_COLOR": "", **environment}
            return stack.enter_context(Running(argv, columns=columns, env=env))

        yield start
