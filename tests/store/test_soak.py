"""Storage faults and restarts in a random order, judged by the jobs' own records.

NGND_SOAK=1 gives the full size.
"""

import contextlib
import random
import shutil
import time

import pytest

from tests.support import SOAK, wait_for
from tests.support.small_disk import (
    COUNTER,
    health_errors,
    long_reader,
    own_record,
    wait_until_healthy,
)

RECORD_FIRE = "echo $NGN_TASK $NGN_SCHEDULED_FOR >> fires"
TASKS = {
    "pulse.yaml": f"every: 1s\noverlap: allow\ncatch_up: all\ncommand: {RECORD_FIRE}",
    "slow.yaml": f"every: 1s\ncommand: {RECORD_FIRE}; flock -n only sleep 2 || echo 1 >> copies",
    "chatty.yaml": f"every: 1s\ncommand: {RECORD_FIRE}; seq 20000",
    "count.py": COUNTER.replace('"@manual"', '"* * * * * *"'),
}


class Faults:
    """What can happen to a project. Each public method leaves its scheduler running."""

    NAMES = (
        *("toggle_full_disk", "toggle_reader", "restart", "crash"),
        *("delete_live_ledger", "overwrite_live_ledger", "delete_ledger", "restore_old_ledger"),
    )

    def __init__(self, project, disk, old_ledger, chance):
        self._project, self._disk, self._old_ledger = project, disk, old_ledger
        self._chance = chance
        self._reader = contextlib.ExitStack()
        self._is_full = self._is_read = False
        self._ledger = disk.path / "ledger.sqlite"
        self.restart()

    def end_all(self):
        self._disk.free()
        self._reader.close()
        self._is_full = self._is_read = False

    def toggle_full_disk(self):
        self._is_full = not self._is_full
        self._disk.fill() if self._is_full else self._disk.free()

    def toggle_reader(self):
        self._is_read = not self._is_read
        if not self._is_read:
            self._reader.close()
        elif not self._is_full:  # on a full disk, SQLite may be unable to open it
            self._reader.enter_context(long_reader(self._project))

    def restart(self):
        self._project.stop()
        shutil.rmtree(self._old_ledger, ignore_errors=True)
        self._old_ledger.mkdir()
        for path in self._disk.path.glob("ledger.sqlite*"):
            shutil.copy(path, self._old_ledger)
        self._start()

    def crash(self):
        self._project.kill()
        self._start()

    def delete_live_ledger(self):
        self._lose_live_ledger(self._ledger.unlink)

    def overwrite_live_ledger(self):
        self._lose_live_ledger(lambda: self._ledger.write_bytes(b"garbage" * 1000))

    def delete_ledger(self):
        self._crash_and_delete_ledger()
        self._start()

    def restore_old_ledger(self):
        self._crash_and_delete_ledger()
        shutil.copytree(self._old_ledger, self._disk.path, dirs_exist_ok=True)
        self._start()

    def _lose_live_ledger(self, lose):
        project, notice = self._project, "was deleted or overwritten"
        wait_for(lambda: notice not in health_errors(project) or self.crash())
        lose()
        wait_for(lambda: notice in health_errors(project), "the loss to be noticed")
        project.ask("reload")  # which waits for the write that follows

    def _crash_and_delete_ledger(self):
        """What only the ledger holds would go with it, so the history catches up first."""
        project, since = self._project, time.time() * 1000
        self.end_all()
        wait_for(lambda: project.ask("reload") and "history" not in health_errors(project))
        wait_for(lambda: project.rows("SELECT 1 FROM task_runs WHERE ended_at > ?", since))
        project.kill()
        for path in self._disk.path.glob("ledger.sqlite*"):
            path.unlink()

    def _start(self):
        time.sleep(self._chance.uniform(0, 1))
        self._project.start()


@pytest.mark.parametrize("seed", range(3 if SOAK else 1))
def test_no_mix_of_faults_repeats_a_fire_or_takes_a_count_back(project, disk, tmp_path, seed):
    chance = random.Random(seed)
    project.configure(f"db_path: {project.locations.history}\nretention: {{size: 10M, keep: 5}}")
    for name, text in TASKS.items():
        project.write(f"tasks/{name}", text)
    faults = Faults(project.start(), disk, tmp_path / "old", chance)
    names = list(Faults.NAMES * (12 if SOAK else 1)) + ["toggle_full_disk", "crash"] * (
        6 if SOAK else 1
    )
    chance.shuffle(names)
    try:
        for name in names:
            print(time.time(), name)
            getattr(faults, name)()
            time.sleep(chance.uniform(0.1, 1.5))
    finally:
        faults.end_all()

    counted = len(own_record(project, "counted"))
    wait_for(lambda: len(own_record(project, "counted")) > counted + 1, "the count to go on")
    project.ask("pause", task="*")
    wait_until_healthy(project)
    open_rows = "SELECT * FROM task_runs WHERE status IN ('pending', 'running')"
    wait_for(lambda: not project.rows(open_rows), "every run to end")
    fires, counts = own_record(project, "fires"), own_record(project, "counted")
    print(len(fires), "fires;", len(counts), "counts")
    assert len(fires) == len(set(fires)) > 5
    assert own_record(project, "copies") == []
    assert counts == [str(count) for count in range(1, len(counts) + 1)]
    assert project.rows("SELECT value FROM kvs") == [{"value": counts[-1]}]
    assert project.rows("PRAGMA integrity_check") == [{"integrity_check": "ok"}]
