"""Each edit of a definition is a version, and nothing else is."""

import contextlib
import json
import shutil
from pathlib import Path

from ngnd.api.database import open_history
from ngnd.api.history import field_values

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
