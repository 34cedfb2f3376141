"""Every status report gives the answer of core/health.py."""

import contextlib
import itertools
import json
import re
import signal
import socket
import uuid

import pytest

from ngnd.core.faults import Fault
from ngnd.core.health import TaskFacts, assess_health, task_health
from ngnd.core.problem import SOURCE_KEY, Problem
from ngnd.dashboard import site
from tests.support import wait_for
from tests.support.dashboard import DashboardClient, text_of


def test_a_pause_or_a_run_never_hides_a_failure():
    for paused, running in itertools.product((False, True), repeat=2):
        assert task_health(TaskFacts("a", True, 1, paused, running), 0) == "failing"
        assert task_health(TaskFacts("a", False, 1, paused, running), 0) == "disabled"
    assert task_health(TaskFacts("a", True, 0, paused=True, running=True), 0) == "paused"
    assert task_health(TaskFacts("a", True, 0, running=True), 0) == "running"
    assert task_health(TaskFacts("a", True, 0), 0) == "ok"


def test_the_state_is_the_first_that_applies():
    order = ["disabled", "rejected", "failing", "behind", "stale", "paused", "retrying", "running"]
    for flags in itertools.product((False, True), repeat=len(order)):
        has = dict(zip(order, flags, strict=True))
        faults = [Fault(kind, 0, 5) for kind in ("stale", "behind", "rejected") if has[kind]]
        activity = (has["paused"], has["running"], has["retrying"])
        facts = TaskFacts("a", not has["disabled"], int(has["failing"]), *activity, faults)
        assert task_health(facts, 5) == next((state for state in order if has[state]), "ok")


def test_any_one_fault_is_not_ok():
    assert assess_health([TaskFacts("a", False, 3), TaskFacts("b", True, 0, True)], [], 0).ok
    assert not assess_health([TaskFacts("a", True, 1)], [], 0).ok
    for key in ("a", None, SOURCE_KEY):
        assert not assess_health([], [Problem("a.yaml", 1, None, "bad", key)], 0).ok
    for fault in ({"errors": ["disk full"]}, {"scheduler_fault": "down"}):
        assert not assess_health([], [], 0, **fault).ok
    for kind in ("behind", "stale", "overdue", "of a later release"):
        task = TaskFacts("a", True, 0, faults=[Fault(kind, 0, 5)])
        assert assess_health([task], [], 4).ok
        assert not assess_health([task], [], 5).ok


@pytest.fixture
def dashboard(project):
    return DashboardClient(site.Site(project.locations.history, project.locations))


@pytest.fixture
def status_line(project):
    """Starts the scheduler as systemd would, and gives a reader of its latest STATUS."""
    address = f"ngnd-test-{uuid.uuid4()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as receiver:
        receiver.bind("\0" + address)
        receiver.setblocking(False)
        project.start(NOTIFY_SOCKET="@" + address)
        lines = [""]

        def latest():
            with contextlib.suppress(BlockingIOError):
                while True:
                    message = receiver.recv(1 << 16)
                    assert len(message) <= 4096 and b"\0" not in message, "systemd would ignore it"
                    lines.extend(re.findall("STATUS=(.*)", message.decode()))
            return lines[-1]

        yield latest


def test_a_disabled_task_is_not_failing(project, status_line, dashboard):
    definition = "schedule: '@manual'\ncommand: exit 1\n"
    project.write("tasks/job.yaml", definition)
    project.trigger("job")
    wait_for(lambda: "1 failing" in status_line(), "the failure in the status line")
    assert project.ngn("status").returncode == 1
    assert "Failing 1" in text_of(dashboard.page(""))
    assert "job exit code 1 failing" in text_of(dashboard.page("tasks", kind="failing"))

    project.write("tasks/job.yaml", definition + "enabled: false\n")
    project.ask("reload")
    wait_for(lambda: "0 failing" in status_line(), "the status line to clear")
    status = project.ngn("status", "--json")
    assert (status.returncode, json.loads(status.stdout)["failing"]) == (0, [])
    assert "Failing 0" in text_of(dashboard.page(""))
    assert "No task matches" in dashboard.page("tasks", kind="failing")


def test_systemd_accepts_the_status_line_however_many_errors_it_has(project, status_line):
    for number in range(30):
        project.write(f"tasks/w{number}.yaml", f"watch: missing/{'é' * 50}/*\ncommand: 'true'")
    project.ask("reload")
    wait_for(lambda: len(project.ask("status")["troubles"]) == 30, "the watches to fail")
    project.ask("reload")
    wait_for(lambda: status_line().count(" watches ") > 1, "the errors in the status line")
    assert status_line().startswith("30 tasks")


def test_control_characters_in_the_status_line_are_escaped(project, status_line):
    project.write("tasks/a\x1b[2J.yaml", "schedule: '@daily'\ncommand: 'true'")
    project.ask("reload")
    wait_for(lambda: "1 rejected" in status_line(), "the rejection in the status line")
    assert "a\\x1b[2J.yaml" in status_line()


def test_a_definition_with_several_mistakes_counts_once(project, status_line, dashboard):
    project.write("tasks/a.yaml", "schedule: never\ncommand: 'true'\n")
    project.write("tasks/b.yaml", "schedule: never\ncommand: 'true'\n")
    mistakes = "timeout: x\noverlap: y\njitter: z\n"
    project.write("tasks/c.yaml", "schedule: '@daily'\ncommand: 'true'\n" + mistakes)
    assert len(project.ask("reload")["problems"]) == 5
    wait_for(lambda: "3 rejected" in status_line(), "the status line")
    assert "3 rejected" in project.ngn("status").stdout
    assert "ngn_definitions_rejected 3\n" in project.ngn("metrics").stdout
    assert "Rejected 3" in text_of(dashboard.page(""))


def test_a_stopped_process_is_not_shown_as_up(project, dashboard, monkeypatch):
    project.start()
    assert "Scheduler up" in dashboard.page("")
    monkeypatch.setattr(site, "STATUS_TIMEOUT_S", 0.2)
    project.daemon.send_signal(signal.SIGSTOP)
    try:
        overview, tasks = dashboard.page(""), dashboard.page("tasks")
        status = project.ngn("status")
    finally:
        project.daemon.send_signal(signal.SIGCONT)
    sentence = f"The scheduler (pid {project.daemon.pid}) does not answer"
    assert sentence in status.stdout
    assert sentence in text_of(overview)
    for page in (overview, tasks):
        assert "Scheduler up" not in page
        assert "Scheduler does not answer" in page
