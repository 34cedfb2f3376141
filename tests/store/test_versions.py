"""Each edit of a definition is a version, and nothing else is."""

import contextlib
import json
import os
import re
import shutil
from pathlib import Path

from ngnd.api.database import open_history
from ngnd.api.history import field_values
from tests.support import need

RELEASED = Path(__file__).parents[1] / "fixtures/0.1.0/ngn.sqlite"


def save(project, word, password="one", above=""):
    text = f"{above}schedule: '@manual'\ncommand: echo {word}\nenv: {{PASSWORD: {password}}}\n"
    project.write("tasks/job.yaml", text)
    return project.trigger("job")["version_id"]


def versions(project):
    return project.rows("SELECT * FROM task_versions WHERE task = 'job' ORDER BY id")


def test_going_back_to_an_earlier_definition_is_an_edit_too(project):
    project.write("tasks/other.yaml", "schedule: '@manual'\ncommand: 'true'")
    project.start()
    ran_with = [save(project, word) for word in "ABAC"]
    rows = versions(project)
    assert ran_with == [row["id"] for row in rows]
    assert [field_values(row)["command"][-1] for row in rows] == list("ABAC")
    with contextlib.closing(open_history(project.locations.history)) as history:
        assert [history.previous_version(row) for row in rows] == [None, *rows[:-1]]


def test_a_changed_hidden_value_is_noted_but_a_comment_or_a_restart_is_no_version(project):
    project.write("tasks/other.yaml", "schedule: '@manual'\ncommand: 'true'")
    project.start()
    first = save(project, "A")
    assert save(project, "A", above="# a comment\n\n") == first
    assert json.loads(versions(project)[0]["definition"])["command"][1].endswith(":4")
    assert save(project, "A", password="two") != first
    project.stop()
    project.write(
        "tasks/job.yaml", (project.root / "tasks/job.yaml").read_text().replace("two", "six")
    )
    project.start().stop()
    project.start()
    save(project, "A", password="six")
    assert [row["hidden_changes"] for row in versions(project)] == [None, "env", "env"]

    # With another key, the same value gives another digest. That is no edit.
    digests = versions(project)[-1]["_hidden"]
    project.stop()
    (project.root / ".ngn/versions.key").unlink()
    project.start()
    save(project, "A", password="six")
    assert len(versions(project)) == 3
    assert json.loads(versions(project)[-1]["_hidden"])["env"] not in digests


def test_an_upgrade_adds_no_version(project):
    shutil.copy(RELEASED, project.root)
    before = project.rows("SELECT * FROM task_versions WHERE code IS NULL ORDER BY id DESC")[0]
    fields = {"key": before["task"]} if "key" in field_values(before) else {}
    project.write(f"tasks/{before['task']}.yaml", json.dumps(fields | field_values(before)))
    project.start().stop()
    (task,) = project.rows("SELECT * FROM tasks WHERE key = ? AND defined", before["task"])
    assert task["version_id"] == before["id"]


def test_show_names_the_account_of_each_run_even_if_it_is_the_default(project):
    need(os.geteuid() == 0, "only root can run a job as another account")

    def run_as(user):
        project.configure(f"sources: [{{type: folder, path: app, users: [{user}]}}]")
        return project.trigger("theirs")["id"]

    def shown_user(run):
        return re.search(r"User +(.*(?:\n {8,}.*)*)", project.ngn("show", run).stdout)[1]

    project.write("app/theirs.yaml", "schedule: '@manual'\ncommand: 'true'\ncwd: /")
    project.write("tasks/plain.yaml", "schedule: '@manual'\ncommand: 'true'")
    steps = "steps: [{name: a, command: 'true'}, {name: b, command: 'true', user: nobody}]"
    project.write("tasks/numbered.yaml", f"schedule: '@manual'\nuser: '0'\n{steps}")
    project.start()
    first, second = run_as("nobody"), run_as("daemon")
    assert (shown_user(first), shown_user(second)) == (
        "nobody (the default)",
        "daemon (the default)",
    )
    assert json.loads(project.ngn("show", first, "--json").stdout)["user"] == "nobody"
    explained = json.loads(project.ngn("explain", "theirs", "--json").stdout)["fields"]["user"]
    assert explained == {"value": "daemon", "origin": "default"}
    assert shown_user(project.trigger("plain")["id"]) == "root (the default)"
    lines = shown_user(project.trigger("numbered")["id"]).split("\n")
    assert [line.strip() for line in lines] == ["root (0)", "nobody for the step b"]
