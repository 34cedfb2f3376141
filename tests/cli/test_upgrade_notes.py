"""After an upgrade, `ngn doctor` names the tasks that behave differently."""

import json
import os
import time
from pathlib import Path

import pytest

SETTINGS = """
channels:
  old: {webhook: "https://discordapp.com/api/webhooks/1/secret"}
  same: {webhook: "https://discord.com/api/webhooks/1/secret"}
defaults: {allow_setuid: false}
"""
TASKS = """
- {key: plain, schedule: "@manual", command: "true"}
- {key: script, schedule: "@manual", command: "true; true"}
- {key: follower, after: plain, command: "true"}
- {key: spread, schedule: "0 0 29 2 *", jitter: 5m, command: "true"}
- {key: reformatted, schedule: "@manual", command: "true", notify: {to: old}}
- {key: alerting, schedule: "@manual", command: "true", notify: {to: same}}
- {key: variables, schedule: "@manual", command: "true", env: {A: b}}
- {key: unused, schedule: "@manual", command: "true; true", enabled: false}
"""


def notes(project):
    checks = json.loads(project.ngn("doctor", "--json").stdout)["checks"]
    return [check for check in checks if check["name"] == "upgrade"]


@pytest.fixture
def old_copy(project):
    """What the history's migration leaves, after these tasks were defined."""
    project.configure(SETTINGS)
    project.write("tasks/all.yaml", TASKS)
    project.start().stop()
    path = Path(f"{project.locations.history}.v1")
    path.touch()
    return path


def test_each_change_names_its_tasks_and_no_others(project, old_copy):
    *changes, _ = notes(project)
    keys_by_change = dict(change["detail"].split(": ", 1)[::-1] for change in changes)
    assert sorted(keys_by_change.values()) == [
        "alerting, reformatted",
        "follower",
        "reformatted",
        "script",
        "spread",
        "variables",
    ]
    assert keys_by_change["the default format of old is no longer json"] == "reformatted"
    assert all(change["fix"] and change["state"] == "limited" for change in changes)


def test_there_are_none_for_later_tasks_or_once_the_old_history_is_deleted(project, old_copy):
    assert notes(project)[-1]["fix"].endswith(f"rm {old_copy}")
    yesterday = time.time() - 86_400
    os.utime(old_copy, (yesterday, yesterday))
    assert notes(project) == []
    old_copy.unlink()
    assert notes(project) == []


def test_a_task_file_is_told_that_a_fleet_now_shares_its_keys(project):
    project.configure("coordinator: sqlite:fleet.sqlite")
    code = 'timing = "@manual"\ndef task(ctx): ...\n'
    project.write("tasks/shared.py", code)
    project.write("tasks/local.py", code + 'ngn = {"each_host": True}')
    project.start().stop()
    Path(f"{project.locations.history}.v1").touch()
    changes = json.loads(project.ngn("doctor", "--json").stdout)["changed_by_upgrade"]
    assert [change["keys"] for change in changes if "ctx.kv" in change["change"]] == [["shared"]]
    assert "shared: ctx.kv and ctx.lock" in project.ngn("doctor").stdout
