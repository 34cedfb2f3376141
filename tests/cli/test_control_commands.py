"""status, trigger, kill, pause, resume and reload, against a real scheduler."""

import json
import re
import shlex
import signal
import sqlite3

import pytest

from tests.support import wait_for


def define(project, key, command, **fields):
    project.write(
        f"tasks/{key}.yaml", json.dumps({"schedule": "@manual", "command": command, **fields})
    )


def held(project):
    """A command that prints, waits to be let go, and prints again; and how to let it go."""
    gate = project.root / "go"
    return f"echo before; until [ -e {gate} ]; do sleep 0.05; done; echo after", gate.touch


def test_status_follows_the_scheduler(project, report):
    def down():
        done = project.ngn("status")
        return done.returncode == 1 and "not running" in done.stdout and " run\n" in done.stderr

    assert down()
    define(project, "job", "true", schedule="0 0 1 1 *")
    project.start()
    done = project.ngn("status")
    assert done.returncode == 0
    assert "process executor" in done.stdout
    assert re.search(r"Next\n +job", done.stdout)
    assert report("status").items() >= {"ok": True, "causes": [], "tasks": 1}.items()
    project.kill()
    assert down()
    assert "has died" in report("status")["causes"][0]
    project.start().stop()
    assert down()


def test_status_leads_to_the_cause_of_a_failure(project):
    define(project, "backup", "echo 'disk is full' >&2; test -e fixed")
    project.start().trigger("backup")
    done = project.ngn("status")
    assert done.returncode == 1
    assert "disk is full" in done.stdout
    advice = shlex.split(re.search(r"To see why: +(.*)", done.stderr)[1])
    assert "failure (exit)" in project.ngn(*advice[3:]).stdout
    project.write("fixed", "")
    project.trigger("backup")
    assert project.ngn("status").returncode == 0


def test_a_rejected_definition_fails_reload_and_status(project, report):
    define(project, "job", "true")
    project.start()
    assert report("reload") == {"tasks": 1, "errors": []}
    define(project, "job", "true", timout="1s")
    reload, status = project.ngn("reload"), project.ngn("status")
    assert reload.returncode == status.returncode == 1
    assert "did you mean timeout?" in reload.stderr
    assert "did you mean timeout?" in status.stdout


def test_an_emptied_source_fails_status_until_it_is_confirmed(project, report):
    project.write("lines.txt", "0 0 1 1 * file:/bin/true name=job\n")
    project.configure("sources: [{type: file, path: lines.txt}]")
    project.start().write("lines.txt", "")
    assert project.ngn("reload").returncode == 1
    assert report("status")["causes"][0].startswith("a source fails")
    assert project.ngn("reload", "--allow-empty").returncode == 0
    assert report("status").items() >= {"ok": True, "tasks": 0}.items()


@pytest.mark.parametrize("overlap", ["skip", "queue", "allow"])
def test_a_run_that_outlasts_its_next_fire_fails_status(project, report, overlap):
    define(project, "slow", "sleep 600", schedule="* * * * * *", overlap=overlap)
    project.start()
    causes = wait_for(lambda: report("status")["causes"], "a cause")
    assert causes[0].endswith("of slow has outlasted its next fire")
    assert "past its next fire" in project.ngn("status").stdout


def test_status_names_a_history_that_cannot_be_written(project, report):
    define(project, "job", "true", schedule="* * * * * *", overlap="allow")
    project.start()
    intruder = sqlite3.connect(project.locations.history, isolation_level=None, timeout=30)
    intruder.execute("BEGIN IMMEDIATE")
    health_errors = wait_for(lambda: report("status")["troubles"], "a health error")
    done = project.ngn("status")
    intruder.close()
    assert done.returncode == 1
    assert "locked" in health_errors[0]
    assert "locked" in done.stdout


def test_trigger_wait_streams_the_output(project, launch):
    command, let_go = held(project)
    define(project, "job", command)
    project.start()
    waiting = launch("trigger", "job", "--wait")
    waiting.expect("before\n")
    assert project.ngn("status").returncode == 0
    let_go()
    assert waiting.finish() == 0
    assert re.fullmatch(r"before\nafter\nrun \d+ of job succeeded after \S+\n", waiting.text)


def test_trigger_wait_follows_retries_and_fails_if_the_last_does(project, report):
    define(project, "job", "echo try $NGN_ATTEMPT; exit 3", retry={"attempts": 2, "delay": "50ms"})
    done = project.start().ngn("trigger", "job", "--wait")
    assert (done.returncode, done.stdout) == (1, "try 1\ntry 2\n")
    last = report("trigger", "job", "--wait")
    assert (last["status"], last["attempt"], last["exit_code"]) == ("failure", 2, 3)


def test_trigger_wait_fails_if_the_retry_is_called_off(project, launch):
    define(project, "job", "exit 3", retry={"attempts": 2, "delay": "1h"})
    project.start()
    waiting = launch("trigger", "job", "--wait")
    waiting.expect("is pending")
    assert project.ngn("kill", "job").returncode == 0
    assert waiting.finish() == 1


def test_a_run_outlives_whoever_waited_for_it(project, launch):
    command, let_go = held(project)
    define(project, "job", command)
    project.start()
    waiting = launch("trigger", "job", "--wait")
    waiting.expect("before")
    waiting.process.send_signal(signal.SIGINT)
    assert waiting.finish() == 130
    assert "the run continues" in waiting.text
    let_go()
    wait_for(lambda: project.runs("job", "success"), "the run to end")


def test_trigger_wait_rides_out_a_restart(project, launch):
    command, let_go = held(project)
    define(project, "job", f"{command}; exit 7")
    project.start()
    waiting = launch("trigger", "job", "--wait")
    waiting.expect("before")
    project.kill()
    let_go()
    waiting.expect("the scheduler has stopped")
    project.start()
    assert waiting.finish() == 1
    assert re.search(r"after\nrun \d+ of job failed after .*7\n", waiting.text)
    assert waiting.text.count("before") == 1


def test_logs_follow_a_run_to_its_end_and_a_task_for_good(project, report, launch):
    command, let_go = held(project)
    define(project, "job", f"{command} $NGN_RUN_ID")
    project.start()
    first = report("trigger", "job")["id"]
    of_run, of_task = launch("logs", first, "-f"), launch("logs", "job", "-f")
    of_run.expect("before")
    of_task.expect("before")
    assert "previous run still in progress" in project.ngn("trigger", "job").stdout
    let_go()
    assert of_run.finish() == 0
    assert of_run.text.startswith(f"before\nafter {first}\n")
    second = project.trigger("job")["id"]
    of_task.expect(f"after {second}\n")
    assert of_task.text.count("before") == 2


def test_kill(project, report):
    define(project, "job", "sleep 600", overlap="allow")
    project.start()
    first, *others = (report("trigger", "job")["id"] for _ in range(3))
    assert project.ngn("kill", first).stdout == f"ended run {first} of job\n"
    assert sorted(report("kill", "job")["killed"]) == others
    assert {run["reason"] for run in project.runs("job")} == {"killed"}
    for which in ("job", first):
        assert project.ngn("kill", which).returncode == 1


def test_pause_shows_and_is_no_fault(project, report):
    define(project, "job", "true", schedule="0 0 1 1 *")
    project.start()
    assert project.ngn("pause", "job", "--for", "2h", "--reason", "disk swap").returncode == 0
    [pause] = report("status")["pauses"]
    assert pause["until"] - pause["since"] == 7_200_000
    done = project.ngn("status")
    assert done.returncode == 0
    assert "disk swap" in done.stdout
    assert "resume job" in done.stderr
    assert report("list")[0]["paused"]
    assert report("resume", "job") == {"resumed": ["job"]}
    assert report("status")["pauses"] == []


def test_resuming_one_task_does_not_end_a_pause_of_all(project, report):
    define(project, "job", "true")
    project.start().ngn("pause", "--all")
    done = project.ngn("resume", "job")
    assert done.returncode == 1
    assert "resume --all" in done.stderr
    assert project.ngn("resume", "--all").stdout == "resumed all tasks\n"
    assert not report("list")[0]["paused"]


def test_refusals_come_with_the_fix(project):
    define(project, "backup", "true")
    for command in (["trigger", "backup"], ["trigger", "backup", "--wait"], ["reload"]):
        done = project.ngn(*command)
        assert done.returncode == 1
        assert "not running; start it with" in done.stderr
    project.start()
    for command in (["trigger"], ["trigger", "--wait"], ["kill"], ["pause"], ["resume"]):
        done = project.ngn(*command, "bakup")
        assert done.returncode == 1
        assert done.stderr.count("did you mean backup?") == 1


@pytest.mark.parametrize("text", ["schedule: */5 * * * *", "schedule: '@daily'\ncomand: x"])
def test_a_rejected_task_is_not_called_unknown(project, text):
    project.write("tasks/db/job.yaml", text)
    project.start()
    for command in ("trigger", "pause", "logs", "explain"):
        done = project.ngn(command, "db/job")
        assert done.returncode == 1
        assert re.search(r"definition of db/job is rejected: .*job.yaml:\d", done.stderr), command


def test_trigger_says_when_it_ran_the_last_good_version(project):
    define(project, "job", "echo old")
    project.start()
    assert "last good" not in project.ngn("trigger", "job", "--wait").stderr
    define(project, "job", "echo new", timout="1m")
    project.ask("reload")
    done = project.ngn("trigger", "job", "--wait")
    assert done.stdout == "old\n"
    assert re.search(r"last good version.*\n.*timout", done.stderr)


def test_settings_that_await_a_reload_are_remarked_on(project):
    project.start()
    assert "has changed" not in project.ngn("status").stderr
    project.configure("channels: {ops: {command: cat}}")
    for command in (["status"], ["check"], ["notify-test", "ops"]):
        assert "ngn.yaml has changed" in project.ngn(*command).stderr
    project.ask("reload")
    assert "has changed" not in project.ngn("status").stderr


def test_status_gives_the_cause_once_and_the_last_words(project):
    define(project, "job", "printf 'one\\nno socket\\n\\tIs it running?\\n'; exit 3")
    project.start().trigger("job")
    expected = "\n    exit code 3\n    > no socket\n    > Is it running?\n"
    assert expected in project.ngn("status").stdout


def test_a_failure_that_comes_of_a_default_is_explained(project):
    define(project, "pipe", "yes | head -n 1")
    define(project, "fixed", "yes | head -n 1", shell="/bin/sh")
    define(project, "own", "exit 141")
    project.start()
    assert "shell: /bin/sh" in project.ngn("trigger", "pipe", "--wait").stderr
    assert "shell: /bin/sh" in project.ngn("show", "pipe").stderr
    assert project.ngn("trigger", "fixed", "--wait").returncode == 0
    assert "hint" not in project.ngn("trigger", "own", "--wait").stderr


def test_status_says_why_a_scheduler_cannot_start(project, report):
    project.configure("max_runing: 3")
    assert "did you mean max_running" in report("status")["causes"][1]


@pytest.mark.parametrize("field", ["until", "duration"])
def test_a_pause_that_ended_long_ago_is_over_and_the_history_is_still_written(project, field):
    define(project, "job", "true")
    project.start()
    project.ask("pause", task="job", **{field: -(10**30)})
    assert project.ask("status")["troubles"] == []
    assert not json.loads(project.ngn("list", "--json").stdout)[0]["paused"]


def test_without_a_history_no_command_takes_the_scheduler_for_stopped(project):
    project.configure("db_path: ':memory:'")
    define(project, "job", "sleep 1.5", schedule="@daily")
    project.start()
    listed = project.ngn("list")
    assert ("job" in listed.stdout, listed.stderr) == (True, "")
    done = project.ngn("backfill", "job", "--from", "2026-01-01", "--to", "2026-01-01", "--wait")
    assert (done.returncode, done.stderr) == (0, "")
