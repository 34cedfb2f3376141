"""A project folder with a real scheduler, under the process executor."""

import contextlib
import json
import os
import sqlite3
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

from ngnd.core import locations
from ngnd.core.problem import RefusedError
from ngnd.system import control
from ngnd.system.sqlite import open_readonly
from tests.support import wait_for

BIN = Path(sys.executable).parent


class Project:
    """A project folder, and the scheduler that a test runs in it."""

    def __init__(self, root, settings=""):
        self.root = Path(root)
        self.locations = locations.project(str(root))
        self.daemon = None
        (self.root / "tasks").mkdir(parents=True, exist_ok=True)
        self.configure(settings)

    def configure(self, settings):
        self.write("ngn.yaml", "executor: process\n" + textwrap.dedent(settings))

    def write(self, relative, text):
        """Save a file by rename, with its text dedented."""
        path = self.root / relative
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.draft")
        draft.write_text(textwrap.dedent(text))
        return draft.rename(path)

    def start(self, **environment):
        with (self.root / "daemon.log").open("a") as log:
            self.daemon = subprocess.Popen(
                [BIN / "ngnd", "--root", self.root],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, **environment},
            )
        wait_for(self._answers, "the scheduler to start")
        return self

    def _answers(self):
        assert self.daemon.poll() is None, self.log
        with contextlib.suppress(RefusedError):
            return self.ask("status")
        return None

    @property
    def log(self):
        return (self.root / "daemon.log").read_text()

    def stop(self):
        """Stop the scheduler as systemd would: its runs go on."""
        self.daemon.terminate()
        assert self.daemon.wait(30) == 0, self.log

    def kill(self):
        self.daemon.kill()
        self.daemon.wait()

    def close(self):
        """End the scheduler and whatever it is running."""
        if self.daemon and self.daemon.poll() is None:
            family = psutil.Process(self.daemon.pid).children(recursive=True)
            self.kill()
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    def ask(self, op, **fields):
        return control.ask(self.locations.socket, {"op": op, **fields}, timeout=60)

    def ngn(self, *args, **options):
        return subprocess.run(
            [BIN / "ngn", "--root", self.root, *map(str, args)],
            **{"capture_output": True, "text": True, "timeout": 120, **options},
        )

    def rows(self, sql, *args):
        with contextlib.closing(open_readonly(self.locations.history)) as history:
            history.row_factory = sqlite3.Row
            return [dict(row) for row in history.execute(sql, args)]

    def runs(self, key, status=None):
        rows = self.rows("SELECT * FROM task_runs WHERE task = ? ORDER BY id", key)
        return [row for row in rows if status in (None, row["status"])]

    def trigger(self, key):
        """Apply what has been saved, run the task to its end, and return its last attempt's row."""
        self.ask("reload")
        request = {"op": "trigger", "task": key, "wait": True}
        *_, last = control.replies(self.locations.socket, request, timeout=120)
        return self.rows("SELECT * FROM task_runs WHERE id = ?", last["done"])[0]

    def logs(self, run_id):
        """A run's log, as lines."""
        rows = self.rows("SELECT value FROM logs WHERE task_run_id = ? ORDER BY seq", run_id)
        return [line for row in rows for line in row["value"].split("\n")]


def report(project, *args):
    """A command's JSON."""
    return json.loads(project.ngn(*args, "--json").stdout)


@pytest.fixture
def project(tmp_path):
    made = Project(tmp_path / "project")
    yield made
    started = made.daemon is not None
    made.close()
    assert not started or "Traceback" not in made.log, made.log
