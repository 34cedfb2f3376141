"""A ledger that is deleted, overwritten or out of date, and backing up and restoring."""

import contextlib
import json
import os
import re
import shutil
from pathlib import Path

import pytest

from ngnd.store.ledger import Ledger
from tests.support import wait_for
from tests.support.project import Project
from tests.support.small_disk import (
    COUNTER,
    health_errors,
    locked_history,
    own_record,
    run_to_end,
)

MANUAL = Path(__file__).parents[2] / "man/ngnd.8.md"
PULSE = "every: 500ms\noverlap: queue\ncatch_up: all\ncommand: echo $NGN_SCHEDULED_FOR >> fires"
UNTIL_RELEASED = "until test -e release; do sleep 0.05; done"
HELD = """
    every: 500ms
    exclusive: site
    command: echo $NGN_RUN_ID >> held; until test -e release; do sleep 0.05; done; echo end; exit 7
"""


ALERTS = """
    channels: {ops: {command: cat >> alerts}}
    defaults: {notify: {to: ops}}
"""


def ledger_of(project):
    return project.root / ".ngn/ledger.sqlite"


def delete_ledger(project):
    for path in project.root.glob(".ngn/ledger.sqlite*"):
        path.unlink()


def overwrite_ledger(project):
    ledger_of(project).write_bytes(b"not a database" * 1000)


def wait_for_more_fires(project, count=2):
    enough = len(own_record(project, "fires")) + count
    wait_for(lambda: len(own_record(project, "fires")) >= enough, "more fires")


def assert_no_fire_ran_twice(project):
    wait_for_more_fires(project)
    fires = own_record(project, "fires")
    assert len(fires) == len(set(fires))


@pytest.mark.parametrize("lose", [delete_ledger, overwrite_ledger])
def test_a_live_run_is_adopted_without_the_ledger(project, lose):
    project.write("tasks/held.yaml", HELD)
    project.write("tasks/rival.yaml", "schedule: '@manual'\nexclusive: site\ncommand: 'true'")
    project.write("tasks/paused.yaml", "every: 1h\ncommand: 'false'")
    project.start().trigger("paused")
    project.ask("pause", task="paused", reason="audit")
    (held,) = wait_for(lambda: project.runs("held", "running"))
    project.stop()
    delete_ledger(project)
    if lose is overwrite_ledger:
        overwrite_ledger(project)
    project.start()
    assert ("the ledger was damaged" in project.log) == (lose is overwrite_ledger)

    skipped = len(project.runs("held", "skipped"))
    wait_for(lambda: len(project.runs("held", "skipped")) > skipped + 1, "fires to be skipped")
    assert own_record(project, "held") == [str(held["id"])]
    assert project.trigger("rival")["skip_reason"] == 'lock "site" is held'
    project.write("release", "")
    ended = wait_for(lambda: project.runs("held", "failure"))[0]
    assert (ended["id"], ended["exit_code"], project.logs(held["id"])) == (held["id"], 7, ["end"])
    assert ended["version_id"] == held["version_id"]
    assert project.rows("SELECT task, reason FROM pauses") == [
        {"task": "paused", "reason": "audit"}
    ]
    assert project.rows("SELECT 1 FROM tasks WHERE key = 'paused' AND failures_in_row = 1")


def test_a_spool_is_found_when_neither_ledger_nor_history_has_its_run(project):
    project.write("tasks/count.py", COUNTER)
    project.start()
    with locked_history(project):
        run_to_end(project, "count")
        wait_for(lambda: list(project.root.glob(".ngn/spool/*[!t]")), "a spool")
        project.kill()
    delete_ledger(project)
    project.start().trigger("count")
    assert [run["id"] for run in project.runs("count", "success")] == [1, 2]
    assert own_record(project, "counted") == ["1", "2"]


def test_a_run_that_is_found_without_the_ledger_keeps_what_it_was_asked_for(project):
    wait = "until test -e release; do sleep 0.05; done; exit 7"
    fields = "schedule: '@manual'\nretry: 3\nparams: {TARGET: production}"
    project.write("tasks/job.yaml", f"{fields}\ncommand: {wait}")
    assert project.start().ngn("trigger", "job", "-p", "TARGET=staging").returncode == 0
    (running,) = wait_for(lambda: project.runs("job", "running"))
    project.kill()
    delete_ledger(project)
    project.start().write("release", "")
    (ended,) = wait_for(lambda: project.runs("job", "failure"))
    assert (ended["params"], ended["retried"]) == (running["params"], 0)
    assert project.rows("SELECT failures_in_row FROM tasks") == [{"failures_in_row": 0}]


def lose_ledger_during_run(project):
    wait_for(lambda: own_record(project, "began") and project.runs("job", "running"))
    project.kill()
    delete_ledger(project)
    project.start().write("release", "")


def test_a_watched_file_is_not_run_again_after_its_run_is_found_without_the_ledger(project):
    command = f'basename "$NGN_FILE" >> began; {UNTIL_RELEASED}'
    project.write("tasks/job.yaml", f"watch: {{path: in/*, settle: 100ms}}\ncommand: {command}")
    first = project.write("in/first", "")
    lose_ledger_during_run(project.start())
    wait_for(lambda: project.runs("job", "success"), "the adopted run")
    project.write("in/second", "")
    wait_for(lambda: "second" in own_record(project, "began"), "the next file")
    assert own_record(project, "began") == ["first", "second"]
    assert project.runs("job")[0]["file"] == str(first)


def test_a_backfill_counts_its_run_that_is_found_without_the_ledger(project):
    command = f"echo $NGN_DATE >> began; {UNTIL_RELEASED}; test $NGN_DATE != 2020-01-01"
    project.write("tasks/job.yaml", f"schedule: '@daily'\ncommand: {command}")
    project.start().ngn("backfill", "job", "--from", "2020-01-01", "--to", "2020-01-02")
    lose_ledger_during_run(project)
    progress = json.loads(project.ngn("backfill", "job", "--wait", "--json").stdout)
    assert (progress["done"], progress["failed"]) == (2, 1)
    assert own_record(project, "began") == ["2020-01-01", "2020-01-02"]


def test_another_schedulers_runs_are_left_alone(project, tmp_path):
    project.write("tasks/held.yaml", HELD)
    project.start()
    wait_for(lambda: project.runs("held", "running"))
    with contextlib.closing(Project(tmp_path / "other").start()) as other:
        assert other.runs("held") == []
    project.write("release", "")
    assert wait_for(lambda: project.runs("held", "failure"))[0]["reason"] == "exit"


def test_an_older_state_folder_repeats_no_fire_and_takes_no_key_back(project, tmp_path):
    project.write("tasks/pulse.yaml", PULSE)
    project.write("tasks/count.py", COUNTER)
    wait_for_more_fires(project.start())
    with locked_history(project):  # so the old ledger holds a count
        run_to_end(project, "count")
        project.kill()
    state, older = project.root / ".ngn", tmp_path / "older"
    shutil.copytree(state, older, symlinks=True, ignore=shutil.ignore_patterns("*.sock", "*.part"))
    project.start().trigger("count")
    wait_for_more_fires(project)
    project.stop()
    shutil.rmtree(state)
    older.rename(state)

    assert "the ledger was out of date" in project.start().log
    assert_no_fire_ran_twice(project)
    project.trigger("count")
    assert own_record(project, "counted") == ["1", "2", "3"]


@pytest.mark.parametrize("lose", [delete_ledger, overwrite_ledger])
def test_a_ledger_that_is_lost_under_the_daemon_is_noticed_and_rebuilt(project, lose):
    project.write("tasks/count.py", COUNTER)
    project.write(
        "tasks/flaky.yaml", "every: 1d\ncommand: 'false'\nretry: {attempts: 2, delay: 1h}"
    )
    project.configure(ALERTS.replace("alerts", str(project.root / "alerts")))
    project.start().ask("pause", task="count")
    project.ask("trigger", task="flaky")
    (retry,) = wait_for(lambda: [run for run in project.runs("flaky") if run["attempt"] == 2])
    with locked_history(project):
        run_to_end(project, "count")
        lose(project)
        wait_for(lambda: "the ledger was deleted or overwritten" in health_errors(project))
        wait_for(lambda: "has been rebuilt" in "".join(own_record(project, "alerts")), "an alert")
        assert project.ngn("backup", project.root / "copy").returncode == 0  # beside the outbox
        project.stop()
    with contextlib.closing(Ledger(str(ledger_of(project)))) as ledger:
        recovered = ledger.recovered
    assert (recovered.is_incomplete, list(recovered.pauses)) == (False, ["count"])
    assert {run.task: run.status for run in recovered.runs} == {
        "flaky": "pending",
        "count": "success",
    }
    assert [write.value for write in recovered.keys.values()] == ["1"]
    assert project.start().runs("flaky", "pending") == [retry]


def test_a_callers_variables_are_wiped_from_the_ledger_after_the_run(project):
    wait = "until test -e release; do sleep 0.05; done"
    project.write("tasks/job.yaml", f"schedule: '@manual'\ncommand: {wait}")
    env = {"PATH": os.environ["PATH"], "TOKEN": "hunter2-" * 2000}
    project.start().ask("trigger", task="job", trigger="once", env=env)

    def is_on_disk():
        files = project.root.glob(".ngn/ledger.sqlite*")
        return any(b"hunter2-" in path.read_bytes() for path in files)

    wait_for(is_on_disk, "the variables to be stored")
    assert project.ngn("backup", project.root / "copy").returncode == 0
    assert b"hunter2-" not in (project.root / "copy/state/ledger.sqlite").read_bytes()
    project.write("release", "")
    wait_for(lambda: not is_on_disk(), "the variables to be wiped")


def manual_scripts():
    section = MANUAL.read_text().partition("\n## Backing up\n")[2].partition("\n## ")[0]
    return re.findall(r"```sh\n(.*?)```", section, re.S)


def test_the_manual_backs_up_and_restores_the_service(box):
    back_up, restore = manual_scripts()
    box.define_pulse(catch_up="all", overlap="queue")
    box.write("count.py", COUNTER.replace('"counted"', '"/srv/test/counted"'))
    box.trigger("count")
    box.sh("ngn pause count --reason audit; rm -rf /var/backups/ngn")
    box.wait_runs("pulse")
    box.sh(f"set -e\n{back_up}")
    since = box.now()
    held = box.hold("held")
    box.sh("ngn resume count")
    box.wait_runs("pulse", f"status = 'success' AND scheduled_for > {since}", count=2)

    box.sh(f"set -e\n{restore}")
    assert box.rows("SELECT task, reason FROM pauses") == [{"task": "count", "reason": "audit"}]
    assert box.trigger("count")["result"].startswith('"2 ')
    assert box.sh("stat -c %U:%G:%a /var/lib/ngn/ngn.sqlite") == "root:adm:640"
    assert box.runs("held", "status = 'running'")[0]["unit"] == held["unit"]
    box.sh("touch /srv/test/release")
    assert box.ended(held)["exit_code"] == 7
    box.wait_runs("pulse", f"status = 'success' AND scheduled_for > {box.now()}")
    fires = box.sh("cat /srv/test/pulse").split()
    assert len(fires) == len(set(fires))
    assert box.runs("pulse", "detail LIKE '%may have run already'")


def test_a_backup_is_private_and_whole_and_replaces_nothing(project, tmp_path):
    assert "nothing to back up" in project.ngn("backup", tmp_path / "copy").stderr
    project.write("tasks/count.py", COUNTER)
    project.start()
    with locked_history(project):  # so only the ledger has the run and its key
        run_to_end(project, "count")
        assert project.ngn("backup", tmp_path / "copy").returncode == 0
    copy = tmp_path / "copy"
    assert {path.stat().st_mode & 0o077 for path in (copy, *copy.rglob("*"))} == {0}
    assert "exists" in project.ngn("backup", copy).stderr

    with contextlib.closing(Project(tmp_path / "restored")) as restored:
        restored.write("tasks/count.py", COUNTER)
        shutil.copy(copy / "ngn.sqlite", restored.root)
        shutil.copytree(copy / "state", restored.root / ".ngn")
        restored.start().trigger("count")
        assert [run["result"][:3] for run in restored.runs("count")] == ['"1 ', '"2 ']

    project.stop()
    Path(project.locations.history).write_bytes(b"not a database" * 1000)
    assert "cannot copy" in project.ngn("backup", tmp_path / "second").stderr
    assert not list(tmp_path.glob("*second*"))
