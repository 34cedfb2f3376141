"""A project whose history and state are on a small disk of their own, which a test can fill."""

import contextlib
import errno
import os
import sqlite3
import subprocess

import pytest

from ngnd.system import control
from tests.support import need, wait_for

DISK_BYTES = 60 << 20

# Its own record, in `counted`, has each count that `ctx.kv` accepted.
COUNTER = """
    timing = "@manual"
    def task(ctx):
        count = int(ctx.kv.get("count", "0")) + 1
        ctx.kv.set("count", str(count))
        with open("counted", "a") as record:
            print(count, file=record)
        return str(count).ljust(2000)
"""


class SmallDisk:
    """A mounted file system."""

    def __init__(self, path):
        self.path = path

    def fill(self):
        with (self.path / "filler").open("ab", buffering=0) as filler:
            try:
                while True:
                    filler.write(bytes(1 << 20))
            except OSError as error:
                assert error.errno == errno.ENOSPC

    def free(self):
        (self.path / "filler").unlink(missing_ok=True)


@pytest.fixture
def disk(project):
    """The disk of the `project` fixture's state folder, to which this moves its history."""
    need(os.getuid() == 0, "mounting a file system takes root")
    path = project.root / ".ngn"
    path.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK_BYTES}", "none", path], check=True)
    project.locations = project.locations._replace(history=str(path / "ngn.sqlite"))
    project.configure(f"db_path: {project.locations.history}")
    yield SmallDisk(path)
    project.close()
    subprocess.run(["umount", "--lazy", path], check=True)


@contextlib.contextmanager
def long_reader(project):
    """Keeps a query of the history open."""
    with contextlib.closing(sqlite3.connect(project.locations.history, timeout=30)) as db:
        db.executescript("BEGIN; SELECT count(*) FROM task_runs")
        yield


@contextlib.contextmanager
def locked_history(project):
    with contextlib.closing(sqlite3.connect(project.locations.history, timeout=30)) as db:
        db.execute("BEGIN IMMEDIATE")
        yield


def health_errors(project):
    return " ".join(project.ask("status")["troubles"])


def wait_until_healthy(project):
    wait_for(lambda: not health_errors(project), "the health errors to clear", 60)


def run_to_end(project, key):
    """Run a task without a look at the history, and return its status."""
    request = {"op": "trigger", "task": key, "wait": True}
    *_, last = control.replies(project.locations.socket, request, timeout=60)
    return last["status"]


def own_record(project, name):
    """The lines that jobs have written to a file in the project's folder."""
    path = project.root / name
    return path.read_text().splitlines() if path.exists() else []
