"""runs, show and logs, with the scheduler stopped."""

import json
import os
import pwd
import re
import sqlite3
import time

import pytest

from tests.support import histories

HOUR = 3_600_000


def test_runs_are_newest_first_with_the_tables_columns(project, report, add_run):
    ids = [add_run("a" if number % 2 else "b") for number in range(25)]
    assert report("runs") == project.rows("SELECT * FROM task_runs ORDER BY id DESC LIMIT 20")
    assert [run["id"] for run in report("runs", "a", "--limit", 2)] == [ids[23], ids[21]]


def test_runs_filters(report, add_run):
    old = add_run("a", "failure", ago=5 * HOUR)
    new = add_run("a", "failure", ago=HOUR)
    add_run("a", "success")
    other = add_run("b", "failure")

    def ids(*args):
        return [run["id"] for run in report("runs", "--status", "failure", *args)]

    two_hours_ago = time.strftime("%FT%T", time.localtime(time.time() - 7200))
    assert ids() == [other, new, old]
    assert ids("a") == [new, old]
    assert ids("a", "--since", "2h") == ids("a", "--since", two_hours_ago) == [new]


def test_runs_says_why(project, add_run):
    add_run("a", "failure", reason="exit", exit_code=3, ago=3 * HOUR)
    add_run("a", "skipped", skip_reason="missed", fires=1440, started_at=None)
    _, skipped, failed = project.ngn("runs").stdout.splitlines()
    assert skipped.endswith("missed (1,440 fires)")
    assert failed.endswith("exit code 3")
    assert " 3h " in failed


@pytest.mark.parametrize("command", ["runs", "logs", "show"])
def test_a_mistyped_key_gets_a_suggestion(project, add_run, command):
    add_run("backup")
    add_run("reports/sales")
    for typed, meant in (("bakcup", "backup"), ("sales", "reports/sales")):
        done = project.ngn(command, typed)
        assert (done.returncode, done.stdout) == (1, "")
        assert f"did you mean {meant}?" in done.stderr


@pytest.mark.parametrize("number", ["7", "9" * 30])
def test_an_unknown_run(project, db, number):
    done = project.ngn("show", number)
    assert done.returncode == 1
    assert f"there is no run {number}" in done.stderr


def test_without_a_history_readers_say_how_to_start_and_make_none(project):
    runs, logs = project.ngn("runs", "--json"), project.ngn("logs", "job")
    assert (runs.returncode, runs.stdout, logs.returncode) == (0, "[]\n", 1)
    assert f"ngn --root {project.root} run" in runs.stderr
    assert "no history yet" in logs.stderr
    assert not os.path.exists(project.locations.history)


def test_a_file_that_is_not_a_history_is_named(project):
    project.write("ngn.sqlite", "not a database at all, but long enough to be taken for one" * 5)
    done = project.ngn("runs")
    assert done.returncode == 1
    assert f"cannot read {project.locations.history}" in done.stderr


def test_readers_follow_db_path_and_do_not_wait_for_a_writer(project, report):
    project.configure("db_path: elsewhere.sqlite")
    histories.build(project.root / "elsewhere.sqlite", 30)
    writer = sqlite3.connect(project.root / "elsewhere.sqlite", isolation_level=None)
    writer.executescript("PRAGMA journal_mode = WAL; BEGIN IMMEDIATE; DELETE FROM task_runs")
    assert len(report("runs")) == 20
    writer.close()


def test_show_has_what_it_takes_to_find_the_cause(project, report):
    histories.build(project.locations.history)
    failed = report("runs", "backup", "--limit", 1)[0]
    text = project.ngn("show", failed["id"]).stdout
    for fact in (
        "failure (exit)",
        "No space left",
        "pg_dump shop",
        "backup.yaml:1",
        "Last success",
    ):
        assert fact in text
    assert report("show", "backup").items() >= failed.items()


def test_show_and_explain_name_the_user_of_a_task_that_sets_none(project):
    project.write("tasks/job.yaml", 'schedule: "@manual"\ncommand: id -un\n')
    user = project.ngn("run:once", "job").stdout.strip()
    assert re.search(rf"User +{user} \(the default\)\n", project.ngn("show", "job").stdout)
    assert re.search(rf"user +{user}\n", project.ngn("explain", "job").stdout)


def test_explain_names_the_default_user_of_a_confined_source(project):
    project.write("more/job.yaml", 'schedule: "@manual"\ncommand: "true"\ncwd: /\n')
    user = pwd.getpwuid(os.geteuid() or 1).pw_name  # only root may name another account
    project.write("ngn.yaml", f"sources: [{{type: folder, path: more, users: [{user}]}}]")
    assert re.search(rf"user +{user}\n", project.ngn("explain", "job").stdout)


def test_status_does_not_blame_a_good_run_for_another_hosts_failure(project, db, add_run):
    add_run("shared")
    db.execute("UPDATE tasks SET failures_in_row = 1")
    done = project.ngn("status")
    assert "shared  on another host" in done.stdout
    assert "runs --fleet shared" in done.stderr


def test_show_lists_attempts_and_timings(project, db, add_run):
    first = add_run("a", "failure", reason="timeout", signal=15, retried=1)
    second = add_run("a", attempt=2, retry_of=first, output=map(str, range(100)))
    for seq in (200, 201):
        timing = {"label": "fetch", "started_at": 0, "duration_ms": 600}
        histories.insert(db, "timings", task_run_id=second, seq=seq, **timing)
    assert "SIGTERM" in project.ngn("show", first).stdout
    done = project.ngn("show", second)
    assert "try 1: timed out" in done.stdout
    assert "fetch  1.2s  2 times" in done.stdout
    assert done.stdout.endswith("  98\n  99\n")
    assert f"logs {second}" in done.stderr


def test_logs_of_a_task_are_those_of_its_latest_run_that_started(project, report, add_run):
    add_run(output=["old"])
    run = add_run(output=["one\ntwo", "\x1b[1;31mthree\x1b[0m\r"])
    add_run(status="skipped")
    assert project.ngn("logs", "job").stdout == "one\ntwo\nthree\n"
    assert project.ngn("logs", run, "-n", 2).stdout == "two\nthree\n"
    first, second = project.rows("SELECT * FROM logs WHERE task_run_id = ?", run)
    as_of_today = {"value": "three", "styled": "\x1b[1;31mthree\x1b[0m", "continued": 0}
    assert report("logs", run) == [first | {"continued": 0}, second | as_of_today]
    stamped = project.ngn("logs", run, "-t").stdout.splitlines()
    assert [line.split()[2] for line in stamped] == ["one", "two", "three"]


def test_a_long_log_comes_whole(project, add_run, db):
    db.execute("BEGIN")
    run = add_run(output=map(str, range(1700)))
    db.execute("COMMIT")
    assert project.ngn("logs", run).stdout.split() == list(map(str, range(1700)))
    lines = project.ngn("logs", run, "-f", "--json").stdout.splitlines()
    assert [json.loads(line)["seq"] for line in lines] == list(range(1700))


def test_a_timeout_that_an_earlier_release_recorded_does_not_read_as_alive(project, add_run):
    add_run("a", "failure", reason="timeout", detail="still running after 3s")
    assert project.ngn("runs").stdout.endswith(" timed out after 3s\n")
