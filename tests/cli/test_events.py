"""`ngn events` and the table behind it."""

import json
import os
import pwd

import pytest

from ngnd.api.events import find_events
from ngnd.api.history import History
from ngnd.core.settings import Retention
from ngnd.store.retention import prune
from tests.support import histories, wait_for

JOB = "schedule: '@manual'\ncommand: {}\n"


def story(project, *arguments, **options):
    done = project.ngn("events", "--json", "--limit", 100, *arguments, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)[::-1]


def actions(project):
    project.ask("reload")
    rows = project.rows("SELECT task, action FROM events ORDER BY id")
    return [(row["task"], row["action"]) for row in rows]


def test_each_request_is_recorded_with_its_account(project):
    project.write("tasks/job.yaml", JOB.format("sleep 60") + "params: {SIZE: {default: s}}")
    project.start()
    first = project.ask("trigger", task="job", params={"SIZE": "xl"}, via="dashboard")["run"]
    wait_for(lambda: project.runs("job", "running"), "the run")
    project.ask("kill", task="job")
    second = project.ask("rerun", run=first)["run"]
    project.ask("kill", run=second)
    project.ask("pause", task="job", duration=7_200_000, reason="audit \x1b[2J")
    project.ask("pause", task="*")
    assert project.ngn("resume", "job", env=os.environ | {"SUDO_USER": "alice"}).returncode == 1
    assert project.ngn("trigger", "nope").returncode == 1

    events = story(project, "job")
    assert [(each["action"], each["task_run_id"], each["detail"]) for each in events[1:]] == [
        ("trigger", first, "SIZE=xl"),
        ("kill", first, ""),
        ("rerun", second, f"of run {first}"),
        ("kill", second, ""),
        ("pause", None, "for 2h: audit \x1b[2J"),
        ("pause", None, "until resumed"),
        ("resume", None, ""),
    ]
    assert {each["account"] for each in events[1:]} == {pwd.getpwuid(os.getuid()).pw_name}
    assert [each["via"] for each in events[:3]] == [None, "dashboard", "command"]
    assert events[-1]["login"]
    text = project.ngn("events").stdout
    assert "in the dashboard" in text
    assert "\x1b" not in text
    assert "there is no task nope" in project.ngn("events", "nope").stderr


def test_an_acknowledgement_is_recorded_only_if_there_was_a_fault(project):
    project.write("tasks/job.yaml", JOB.format("exit 1"))
    project.start().trigger("job")
    for _ in range(2):
        project.ask("ack", tasks=["j*"], reason="known")
    assert [each["detail"] for each in story(project) if each["action"] == "ack"] == [
        "failing: known"
    ]


def test_definitions_are_recorded_once_even_if_edited_while_the_scheduler_is_down(project):
    for key in ("edited", "gone", "same"):
        project.write(f"tasks/{key}.yaml", JOB.format("'true'") + "enabled: false")
    project.write("tasks/bad.yaml", "comand: x")
    project.start()
    before = actions(project)
    assert before == [*((key, "added") for key in ("edited", "gone", "same")), ("bad", "rejected")]
    assert story(project, "bad")[0]["detail"].count("did you mean command") == 1

    project.stop()
    project.write("tasks/edited.yaml", JOB.format("'false'") + "enabled: false")
    (project.root / "tasks/gone.yaml").unlink()
    project.start()
    after = [*before, ("edited", "changed"), ("gone", "removed")]
    assert actions(project) == after
    assert story(project, "edited")[-1]["detail"].startswith("command, in ")

    project.kill()
    project.start()
    project.write("tasks/gone.yaml", JOB.format("'true'"))
    assert actions(project) == [*after, ("gone", "added")]


def fill(db, count):
    db.execute(
        """WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < ?)
        INSERT INTO events (at, task, action, detail)
        SELECT i / 2, iif(i < 30, 'rare', 'busy'), 'trigger', '' FROM n""",
        [count],
    )


@pytest.mark.parametrize(
    "query", [{}, {"task": "rare"}, {"task": "busy", "before": 99}, {"since": 10**9}]
)
def test_a_query_costs_the_same_however_many_events_there_are(query):
    def steps(count):
        db = histories.create(":memory:")
        fill(db, count)
        counted = []
        db.set_progress_handler(lambda: counted.append(1), 1)
        find_events(History(db), **query)
        return len(counted)

    assert steps(50_000) == steps(200)


def test_pages_miss_no_event_of_the_same_instant():
    db = histories.create(":memory:")
    fill(db, 29)
    seen, before = [], None
    while page := find_events(History(db), task="rare", before=before, limit=3):
        seen += [event["id"] for event in page]
        before = seen[-1]
    assert seen == list(range(29, 0, -1))


@pytest.mark.parametrize(
    ("policy", "oldest"), [(Retention(age=1000), 8000), (Retention(size=1_000_000), 9001)]
)
def test_retention_removes_the_oldest_events(policy, oldest):
    db = histories.create(":memory:")
    fill(db, 10_000)
    list(prune(db, policy, now=5000))
    assert db.execute("SELECT min(id), max(id) FROM events").fetchone() == (oldest, 10_000)
