"""A scheduler whose ngn.yaml is broken, or names an address that it cannot bind."""

import json
import os
import socket
import subprocess
import urllib.request

import pytest

from tests.support import wait_for
from tests.support.project import BIN

JOB = "{schedule: '@manual', command: 'echo $WHERE'}"


@pytest.fixture
def good(project, web):
    """Settings on which the scheduler has run, and then stopped."""
    text = f"""
        channels: {{ops: {{webhook: "{web.up().url}/hunter2"}}}}
        defaults: {{env: {{WHERE: settings}}}}
    """
    project.configure(text)
    project.write("tasks/job.yaml", JOB)
    project.start().stop()
    return text.replace("        ", "").rstrip() + "\n"


def test_it_starts_on_the_last_good_settings_and_alerts_once(project, web, good):
    project.configure("channels: [")
    for _ in range(2):
        project.start()
        assert project.logs(project.trigger("job")["id"]) == ["settings"]
        wait_for(lambda: web.events, "the alert")
        project.stop()
    [alert] = web.alerts
    assert alert["summary"] == "the settings were rejected"
    assert "the last good settings are in use: line " in alert["why"]
    assert os.stat(project.locations.last_good_settings).st_mode & 0o777 == 0o600
    assert "hunter2" not in project.log

    project.start()
    status = project.ngn("status")
    assert (status.returncode, "last good settings" in status.stdout) == (1, True)
    project.configure(good.replace("WHERE: settings", "WHERE: reloaded"))
    assert project.ngn("reload").returncode == project.ngn("status").returncode == 0
    project.stop()
    project.configure("max_runing: 4")
    assert project.logs(project.start().trigger("job")["id"]) == ["reloaded"]


@pytest.mark.parametrize("broken", ["db_path: other.sqlite\nx: [", "db_pth: other.sqlite"])
def test_commands_find_the_history_while_the_settings_are_broken(project, broken):
    project.configure("db_path: other.sqlite")
    project.write("tasks/job.yaml", JOB)
    project.start()
    assert project.ngn("trigger", "job", "--wait").returncode == 0
    project.configure(broken)
    for _ in ("while it runs", "once it has stopped"):
        assert [run["task"] for run in json.loads(project.ngn("runs", "--json").stdout)] == ["job"]
        assert json.loads(project.ngn("status", "--json").stdout)["tasks"] == 1
        assert "job" in project.ngn("list").stdout
        project.stop()
    doctor = json.loads(project.ngn("doctor", "--json").stdout)
    assert ("settings", "fault") in [(each["name"], each["state"]) for each in doctor["checks"]]
    assert project.ngn("check").returncode == 1


@pytest.mark.parametrize("mistake", ["max_runing: 4", "retention: for ever", "colour: blue"])
def test_with_no_last_good_version_a_harmless_mistake_is_left_out(project, web, good, mistake):
    os.remove(project.locations.last_good_settings)
    project.configure(good + mistake)
    project.start()
    wait_for(lambda: web.events == ["rejected"], "the alert")
    assert "the other settings are in use" in web.alerts[0]["why"]
    assert project.logs(project.trigger("job")["id"]) == ["settings"]
    assert not os.path.exists(project.locations.last_good_settings)


@pytest.mark.parametrize("mistake", ["coordinater: sqlite:f", "user: nobody", "sources: 3"])
def test_with_no_last_good_version_any_other_mistake_alerts_once(project, web, good, mistake):
    os.remove(project.locations.last_good_settings)
    project.configure(good + mistake)
    for _ in range(2):
        done = subprocess.run([BIN / "ngnd", "--root", project.root], timeout=60)
        assert done.returncode == 1
    [alert] = web.alerts
    assert alert["summary"] == "the scheduler cannot start, so no task runs"
    assert mistake.partition(":")[0] in alert["why"]


def test_a_metrics_address_that_cannot_be_bound_is_a_health_error_until_it_can(project):
    project.write("tasks/job.yaml", JOB)
    with socket.create_server(("127.0.0.1", 0)) as other_program:
        port = other_program.getsockname()[1]
        project.configure(f"metrics_listen: {port}")
        assert project.start().trigger("job")["status"] == "success"
        status = project.ngn("status")
        assert (status.returncode, "cannot listen on" in status.stdout) == (1, True)
    wait_for(lambda: not project.ask("status")["troubles"], "the port to be bound")
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as page:
        assert b"ngn_up 1" in page.read()
