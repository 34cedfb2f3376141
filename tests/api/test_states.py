"""Each state in every report, acknowledgements, and states read with the scheduler stopped."""

import contextlib
import json
import re
import shutil
import sqlite3
from datetime import UTC, datetime, timedelta

import pytest

from ngnd import Schedule
from ngnd.api.history import History
from ngnd.api.task_states import TaskStates
from ngnd.core.health import TASK_STATES
from tests.api.test_health import dashboard, status_line  # noqa: F401
from tests.support import histories, wait_for
from tests.support.dashboard import text_of
from tests.support.project import report

MINUTE, DAY = 60_000, 86_400_000
MANUAL = {"schedule": "@manual", "command": "true"}
# A task for each state, under the state's name.
ONE_OF_EACH = {
    "disabled": {"enabled": False},
    "rejected": {},
    "failing": {"command": "false"},
    "behind": {"schedule": "0 0 1 1 *", "exclusive": "db"},
    "stale": {"notify": {"to": "ops", "stale": "1s"}},
    "paused": {},
    "retrying": {"command": "false", "retry": {"attempts": 2, "delay": "1h"}},
    "running": {"command": "sleep 600", "exclusive": "db"},
    "ok": {},
}


def define(project, key, /, **fields):
    project.write(f"tasks/{key}.yaml", json.dumps(MANUAL | fields))


def listed_states(project):
    return {task["key"]: task["state"] for task in report(project, "list")}


def put_in_every_state(project):
    project.configure("channels: {ops: {command: 'true'}}")
    for key, fields in ONE_OF_EACH.items():
        define(project, key, **fields)
    project.ask("reload")
    project.ask("pause", task="paused")
    for key in ("ok", "failing", "retrying", "running", "behind"):
        project.ask("trigger", task=key)
    define(project, "rejected", timout="1s")
    expected = {state: state for state in TASK_STATES}
    wait_for(lambda: listed_states(project) == expected, "a task in each state")
    return expected


def check_reports_from_the_history(project, dashboard, expected):  # noqa: F811
    assert listed_states(project) == expected
    for line in project.ngn("list").stdout.splitlines()[1:]:
        assert line.split().count(line.split()[0]) >= 2, line

    status = report(project, "status")
    assert (status["ok"], status["states"]) == (False, dict.fromkeys(TASK_STATES, 1))
    faulty = {fault["task"]: fault["kind"] for fault in status["faults"]}
    assert faulty == {state: state for state in ("rejected", "failing", "behind", "stale")}
    summary = project.ngn("status").stdout.splitlines()[1]
    assert [state for state in TASK_STATES if f"1 {state}" not in summary] == ["ok"]

    metrics = project.ngn("metrics").stdout
    assert dict(re.findall(r'ngn_task_state{task="(\w+)",state="(\w+)"} 1', metrics)) == expected
    assert dict(re.findall(r'ngn_task_fault{task="(\w+)",fault="(\w+)"} 1', metrics)) == faulty
    assert "\nngn_ok 0\n" in metrics

    overview = text_of(dashboard.page(""))
    rows = re.findall(
        r'<td class="name\b.*?task\?key=(\w+).*?<td class="tight">(.*?)</td>',
        dashboard.page("tasks"),
        re.DOTALL,
    )
    listed = {key: text_of(cell).strip() for key, cell in rows}
    for state in TASK_STATES:
        assert listed[state] == state
        assert f"{state} {state}" in text_of(dashboard.page("task", key=state))
    for state in faulty:
        assert f"{state.capitalize()} 1" in overview
    for state in (*faulty, "retrying"):
        assert re.findall(r"task\?key=(\w+)", dashboard.page("tasks", kind=state)) == [state]


def states_in_a_schedule(project):
    """Hand the project's ledger and its running job over to a program with the same tasks."""
    rows = {key: MANUAL | fields | {"key": key} for key, fields in ONE_OF_EACH.items()}
    del rows["stale"]["notify"]
    history = project.locations.history
    shutil.copytree(project.locations.state, f"{history}.state", symlinks=True)
    chain = Schedule().source(lambda: list(rows.values())).task(dict).history(history)
    schedule = chain.background()
    schedule.start()
    try:
        rows["rejected"] = rows["rejected"] | {"timout": "1s"}
        schedule.sync()
        status = schedule.status()
    finally:
        schedule.stop(timeout=0)
    assert not status.ok
    return {task.key: task.state for task in status.tasks}


def test_every_report_gives_the_same_states(project, status_line, dashboard):  # noqa: F811
    expected = put_in_every_state(project)
    counts = [f"1 {state}" for state in TASK_STATES if state not in ("disabled", "ok")]
    wait_for(lambda: all(count in status_line() for count in counts), "the status line")
    check_reports_from_the_history(project, dashboard, expected)
    project.stop()
    check_reports_from_the_history(project, dashboard, expected)
    assert listed_states(project.start()) == expected
    project.stop()
    # A schedule refuses `notify`, so it has no stale tasks.
    assert states_in_a_schedule(project) == expected | {"stale": "ok"}


def test_ack_clears_each_fault_until_a_new_one(project):
    project.start()
    put_in_every_state(project)
    define(project, "stale", notify={"to": "ops", "stale": "1d"})
    assert project.ngn("ack", "failing", "nosuch*").returncode == 1
    assert report(project, "ack", "failing", "b*", "re*", "--reason", "ticket 7") == {
        "acknowledged": {"behind": ["behind"], "failing": ["failing"], "rejected": ["rejected"]}
    }
    project.stop()
    status = project.start().ngn("status")
    assert status.returncode == 0, status.stdout
    assert re.search(r"Acknowledged\n.*: ticket 7\n", status.stdout)
    assert "\nngn_ok 1\n" in project.ngn("metrics").stdout
    assert "no fault" in project.ngn("ack", "failing").stderr

    project.trigger("failing")
    project.trigger("behind")
    define(project, "rejected", overlapp="skip")
    project.ask("reload")
    faults = {fault["kind"] for fault in report(project, "status")["faults"]}
    assert faults == {"failing", "behind", "rejected"}
    project.ask("kill", task="running")


def test_a_second_use_of_a_key_is_not_a_rejected_edit(project):
    define(project, "first", key="job")
    project.start()
    for fields in ({}, {"timout": "1s"}):
        define(project, "second", key="job", **fields)
        project.ask("reload")
        said = project.ngn("explain", "job").stderr
        assert re.search(r"another definition of it is rejected:\n +\S+second.yaml", said)
        assert "last good" not in said
        assert listed_states(project) == {"job": "ok"}
        assert project.ngn("status").returncode == 1
        assert project.ngn("run:once", "job").returncode == 0


def test_a_file_that_cannot_be_parsed_rejects_all_of_its_tasks(project):
    project.write("tasks/all.yaml", json.dumps([MANUAL | {"key": key} for key in "ab"]))
    project.start().write("tasks/all.yaml", "[ broken")
    project.ask("reload")
    assert listed_states(project) == {"a": "rejected", "b": "rejected"}
    project.ngn("ack", "a")
    assert report(project, "status")["problems"]
    project.ngn("ack", "b")
    assert project.ngn("status").returncode == 0


def test_a_fire_that_comes_while_the_scheduler_is_down_is_behind_at_once(project):
    due = datetime.now(UTC) + timedelta(seconds=6)
    define(project, "job", schedule=f"{due.second} {due.minute} {due.hour} * * *", grace="0s")
    project.start().stop()
    assert project.runs("job") == []
    wait_for(lambda: listed_states(project) == {"job": "behind"}, "the fire to be missed")
    assert "job is behind" in report(project, "status")["causes"][1]
    status = project.start().ngn("status")
    assert status.returncode == 1
    assert re.search(r"Behind\n +job +a fire was dropped .*missed", status.stdout)
    assert "trigger job" in status.stderr
    project.trigger("job")
    assert project.ngn("status").returncode == 0


@pytest.mark.parametrize(
    ("task", "paused_until", "behind_from"),
    [
        ({"schedule": "@daily"}, 0, DAY + MINUTE + 1),
        ({"schedule": "every 1m"}, 0, DAY + 15 * MINUTE),
        ({"schedule": "@daily"}, DAY + 1, 2 * DAY + MINUTE + 1),
        ({"schedule": "@daily"}, None, None),
        ({"schedule": "@daily", "grace_ms": None}, 0, DAY + 15 * MINUTE + 1),
        ({"schedule": "@daily", "grace_ms": None}, None, None),
    ],
)
def test_the_history_alone_tells_when_a_fire_is_missed(task, paused_until, behind_from):
    with contextlib.closing(histories.create(":memory:")) as db:
        row = {"key": "job", "defined": 1, "next_at": DAY, "grace_ms": MINUTE} | task
        histories.insert(db, "tasks", **row)
        histories.insert(db, "pauses", task="*", since=0, until=paused_until, reason="")

        def is_behind(now):
            return TaskStates(History(db), now).state("job", True) == "behind"

        assert not is_behind((behind_from or 100 * DAY) - 1)
        assert behind_from is None or is_behind(behind_from)


def test_waiting_for_a_fire_fails_if_nothing_ran(project):
    define(project, "holder", command="sleep 600", exclusive="db")
    define(project, "locked", exclusive="db")
    define(project, "idle", condition="false")
    project.start().ask("trigger", task="holder")
    for key, code in {"locked": 1, "holder": 1, "idle": 0}.items():
        assert project.ngn("trigger", key, "--wait").returncode == code, key
        assert project.ngn("run:once", key).returncode == code, key
    project.ask("kill", task="holder")


def test_waiting_for_a_fire_fails_while_the_coordinator_is_down(project):
    project.write("fleet.sqlite", "not a database" * 100)
    project.configure(f"coordinator: sqlite:{project.root}/fleet.sqlite")
    define(project, "job")
    done = project.start().ngn("trigger", "job", "--wait")
    assert done.returncode == 1
    assert "could not be claimed" in done.stderr


def test_retention_that_cannot_delete_is_a_health_error_and_no_fault_is_lost_to_it(project):
    project.configure("retention: {age: 1s, keep: 1}")
    define(project, "holder", command="sleep 600", exclusive="db")
    define(project, "job", exclusive="db")
    define(project, "pulse", schedule="* * * * * *")
    project.start()
    with contextlib.closing(sqlite3.connect(project.locations.history, timeout=30)) as db:
        db.execute(
            "CREATE TRIGGER refuse BEFORE DELETE ON task_runs BEGIN SELECT raise(FAIL, 'no'); END"
        )
        project.ask("trigger", task="holder")
        dropped = project.trigger("job")
        project.ask("kill", task="holder")
        errors = wait_for(lambda: report(project, "status")["troubles"], "a health error")
        assert "old runs cannot be deleted" in errors[0]
        db.execute("DROP TRIGGER refuse")
    define(project, "job", condition="false")
    project.trigger("job")
    wait_for(lambda: dropped not in project.runs("job"), "retention to delete the dropped fire")
    wait_for(lambda: not project.ask("status")["troubles"], "the health error to clear")
    assert listed_states(project)["job"] == "behind"


def test_pause_and_resume_take_globs(project):
    for key in ("db/a", "db/b", "d?", "dx"):
        define(project, key)
    project.start()

    def paused():
        return [pause["task"] for pause in report(project, "status")["pauses"]]

    assert report(project, "pause", "db*")["paused"] == ["db/a", "db/b"]
    assert report(project, "resume", "*/a") == {"resumed": ["db/a"]}
    assert report(project, "pause", "d?")["paused"] == ["d?"]
    assert "no task matches" in project.ngn("pause", "web*").stderr
    project.ngn("pause", "--all")
    assert "resume '*'" in project.ngn("resume", "--all").stderr
    assert paused() == ["d?", "db/b"]
    project.ngn("pause", "*")
    assert paused() == ["d?", "db/a", "db/b", "dx"]
    project.ngn("resume", "*")
    assert paused() == []


def test_pause_until_a_time(project):
    define(project, "job")
    project.start()
    assert project.ngn("pause", "job", "--until", "2100-01-01T01:00+01:00").returncode == 0
    assert report(project, "status")["pauses"][0]["until"] == 4_102_444_800_000
    done = project.ngn("pause", "job", "--until", "2001-01-01")
    assert (done.returncode, "has passed" in done.stderr) == (2, True)


def test_a_timeout_does_not_read_as_a_job_that_is_alive(project, dashboard):  # noqa: F811
    define(project, "job", command="sleep 600", timeout="100ms")
    assert project.start().trigger("job")["detail"] == "timed out after 100ms"
    assert "\n    timed out after 100ms\n" in project.ngn("status").stdout
    assert "timed out after 100ms" in dashboard.page("")


def test_last_good_versions_that_cannot_be_saved_are_a_health_error(project):
    (project.root / ".ngn/last-good.sqlite").mkdir(parents=True)
    define(project, "job")
    project.start()
    errors = wait_for(lambda: report(project, "status")["troubles"], "a health error")
    assert "last good definitions cannot be saved" in errors[0]
