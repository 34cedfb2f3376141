"""The notifier, given events as the engine gives them."""

import contextlib
import itertools
import os
import random
import resource
import sqlite3
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest

from ngnd.core.definitions.fields import parse_defaults
from ngnd.core.events import EventListener
from ngnd.core.faults import BEHIND, STALE, Fault
from ngnd.core.locations import project
from ngnd.core.problem import SOURCE_KEY, Problem
from ngnd.core.run import Outcome, Run, TaskState
from ngnd.core.settings import Settings
from ngnd.core.task import FileTarget, Notify, Origin, Task
from ngnd.core.triggers.after import AfterTrigger
from ngnd.core.triggers.manual import ManualTrigger
from ngnd.notify import dispatcher, outbox, rules, worker
from ngnd.notify.channels import parse_channel
from ngnd.notify.channels.webhook import WebhookChannel
from ngnd.notify.notifier import Notifier
from ngnd.system import clock
from tests.support import wait_for

HOUR_MS = 3_600_000


class NotifierDriver:
    """Drives a notifier whose channels `ops` and `other` post to `web`."""

    def __init__(self, root, web):
        self.web, self.tasks, self.task_states, self.ids = web, {}, {}, itertools.count(1)
        channels = {
            name: parse_channel(name, {"webhook": f"{web.url}/{name}/hunter2"})
            for name in ("ops", "other")
        }
        self.settings = Settings(locations=project(str(root)), db_path="", channels=channels)
        self.notifier = Notifier(self.settings, "web-1", self.tasks.get)

    def define(self, key="job", to=("ops",), ping=None, after=(), **notify):
        self.tasks[key] = Task(
            key=key,
            timing=AfterTrigger(after) if after else ManualTrigger(),
            target=FileTarget(("true",)),
            origin=Origin("tasks", f"{key}.yaml"),
            notify=Notify(to, **notify) if to else None,
            ping=ping,
        )
        self.notifier.defined(self.tasks[key])

    def end(self, status, key="job", output="", **fields):
        task_state = self.task_states.setdefault(key, TaskState())
        run = Run(next(self.ids), key, 0, status=status, **{"started_at": 1, **fields})
        if status == "failure":
            run.reason, run.exit_code = "exit", 3
            task_state.failures += not run.retried
        elif status == "success":
            task_state.failures, task_state.faults = 0, ()
        self.last = self.tasks[key], run, Outcome(status=status, tail=output), task_state
        self.notifier.ended(*self.last)

    def drop(self, key="job", **fields):
        """A dropped fire leaves the task behind."""
        task_state = self.task_states.setdefault(key, TaskState())
        fires = 1 + sum(fault.fires for fault in task_state.faults)
        fault = Fault(BEHIND, 1, 1, "the cause", next(self.ids), fires, **fields)
        task_state.faults = (fault,)
        self.notifier.fault_raised(self.tasks[key], fault)

    def go_stale(self, key="job"):
        since = clock.now() - 27 * HOUR_MS
        self.notifier.fault_raised(self.tasks[key], Fault(STALE, since, since + 26 * HOUR_MS))

    def restart(self, meanwhile=lambda: None):
        self.notifier.close()
        meanwhile()
        self.notifier = Notifier(self.settings, "web-1", self.tasks.get)
        for task in self.tasks.values():
            self.notifier.defined(task)
        for key, task_state in self.task_states.items():
            for fault in task_state.faults:
                self.notifier.fault_raised(self.tasks[key], fault)

    def delivered_events(self):
        """All events for `ops`: a last alert marks the end of its queue."""
        key = f"end-{next(self.ids)}"
        self.define(key)
        self.end("failure", key)
        wait_for(lambda: key in (alert["task"] for alert in self.web.alerts), "the last alert")
        alerts = [alert for alert in self.web.alerts if not str(alert["task"]).startswith("end-")]
        return [alert["event"] for alert in alerts]


@pytest.fixture
def scheduler(tmp_path, web, caplog, monkeypatch):
    monkeypatch.setattr("ngnd.notify.worker._STOP_TIMEOUT_MS", 9000)  # or load causes repeats
    monkeypatch.setattr("ngnd.notify.incidents._GATHER_PAUSE_MS", 200)
    made = NotifierDriver(tmp_path, web)
    yield made
    made.notifier.close()
    logged = [record.getMessage() for record in caplog.get_records("call")]
    assert not [line for line in logged if "hunter2" in line or "could not be made" in line]


def test_it_is_a_listener():
    assert issubclass(Notifier, EventListener)


def test_it_costs_nothing_until_it_is_used(tmp_path):
    code = f"""if 1:
        import sys, threading
        from ngnd.notify.notifier import *
        from ngnd.core.locations import project
        from ngnd.core.triggers.manual import ManualTrigger
        settings = Settings(locations=project({str(tmp_path)!r}), db_path="")
        notifier = Notifier(settings, "h", {{}}.get)
        notifier.defined(Task(key="a", timing=ManualTrigger(), target=None))
        notifier.problems_changed([Problem("f", 1, None, "bad")])
        notifier.undefined("a")
        print(threading.active_count(), {{"ssl", "ngnd.notify.worker"}} & set(sys.modules))
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1 set()\n"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("seed", range(4))
def test_one_alert_and_one_recovery_for_each_streak(scheduler, web, seed):
    rng, expected, streak = random.Random(seed), [], 0
    threshold = seed + 1
    web.up()
    scheduler.define(failures=threshold)
    for _ in range(80):
        status = rng.choice(["failure"] * 4 + ["success", "skipped"])
        retried = status == "failure" and rng.random() < 0.2
        scheduler.end(status, retried=retried)
        if status == "success":
            expected += ["recovery"] * (streak >= threshold)
            streak = 0
        elif status == "failure" and not retried:
            streak += 1
            expected += ["failure"] * (streak == threshold)
        if rng.random() < 0.1:
            scheduler.restart()
            scheduler.notifier.ended(*scheduler.last)
    assert scheduler.delivered_events() == expected != []


def test_output_is_sent_whole_and_once(scheduler, web):
    web.up()
    lines = "\n".join(map(str, range(100)))
    scheduler.define(output=True)
    scheduler.end("success")
    scheduler.end("success", output=lines)
    scheduler.restart()
    scheduler.notifier.ended(*scheduler.last)
    scheduler.end("failure", output=lines)
    scheduler.define("quiet", recovery=False)
    scheduler.end("failure", "quiet", output=lines)
    scheduler.end("success", "quiet", output=lines)
    assert scheduler.delivered_events() == ["output", "failure", "failure"]
    assert [len(alert["output"].split()) for alert in web.alerts[:3]] == [100, 100, 20]


def test_a_retry_that_never_came_reports_the_attempt_before(scheduler, web):
    web.up()
    scheduler.define()
    scheduler.end("failure", output="the cause", retried=True)
    scheduler.end("failure", attempt=2, retry_of=1, started_at=None)
    assert scheduler.delivered_events() == ["failure"]
    assert (web.alerts[0]["run_id"], web.alerts[0]["output"]) == (1, "the cause")


def test_a_series_of_overruns_alerts_once(scheduler, web):
    web.up()
    scheduler.define(overrun=True)
    for late in (True, True, True, False, True):
        run = Run(next(scheduler.ids), "job", 0, status="success")
        if late:
            scheduler.notifier.overran(scheduler.tasks["job"], run)
        scheduler.notifier.ended(
            scheduler.tasks["job"], run, Outcome(status="success"), TaskState()
        )
    assert scheduler.delivered_events() == ["overrun", "overrun"]


class FakeOutboxClocks:
    """Replaces the uptime, wall clock and boot id that the outbox reads."""

    def __init__(self, monkeypatch):
        self.up, self.wall, self.boot = 0, 10**12, "first"
        real = outbox._uptime_ms
        monkeypatch.setattr(outbox, "_uptime_ms", lambda: real() + self.up)
        monkeypatch.setattr(outbox, "_wall_ms", lambda: self.wall)
        monkeypatch.setattr(outbox, "boot_id", lambda: self.boot)

    def move(self, up=0, wall=0, boot=None):
        self.up, self.wall, self.boot = self.up + up, self.wall + wall, boot or self.boot


def test_a_fleet_alerts_once(scheduler, web):
    web.up()
    scheduler.define()
    scheduler.notifier.remote_run_ended("job", TaskState(failures=1))
    scheduler.end("failure")
    scheduler.end("success")
    assert scheduler.delivered_events() == []
    scheduler.end("failure")
    scheduler.notifier.remote_run_ended("job", TaskState(last_success_at=clock.now() + 1000))
    assert scheduler.delivered_events() == ["failure", "recovery"]


def test_problems_alert_once_and_go_to_their_tasks_channels(scheduler, web):
    web.up()
    scheduler.define()
    typo = Problem("job.yaml", 2, "timeout", "has no unit", "job")
    source = Problem("job.yaml", None, None, "cannot be read", SOURCE_KEY)
    scheduler.notifier.problems_changed([typo])
    scheduler.notifier.problems_changed([typo._replace(line=3), source])
    scheduler.restart()
    scheduler.notifier.problems_changed([typo])  # a remote source has not been tried yet
    scheduler.notifier.problems_changed([typo, source])
    assert scheduler.delivered_events() == ["rejected", "rejected"]
    assert web.alerts[0]["why"] == "job.yaml:2: timeout: has no unit"
    scheduler.notifier.problems_changed([source])
    scheduler.notifier.problems_changed([typo, source])
    assert scheduler.delivered_events() == ["rejected"] * 3
    assert {call.path for call in web.calls} == {"/ops/hunter2"}


@pytest.mark.parametrize("key", ["a\0\x1b[2J\ud800", "a" * 200_000], ids=["controls", "long"])
def test_a_command_gets_the_alert_on_a_definition_whatever_its_key(scheduler, tmp_path, key):
    received = tmp_path / "received"
    channel = parse_channel("ops", {"command": f"cat > {received}"})
    scheduler.notifier.configure(replace(scheduler.settings, channels={"ops": channel}))
    scheduler.notifier.problems_changed([Problem("lines", 2, None, "is wrong", key)])
    wait_for(lambda: received.exists() and "ngn --root" in received.read_text(), "the alert")
    assert received.read_text().replace("\n", "").isprintable()
    assert received.read_text().endswith(" status\n")


def test_an_alert_that_breaks_its_channel_holds_up_no_other_task(scheduler, web, monkeypatch):
    send = WebhookChannel.send

    def fail_on_poison(channel, alert, context):
        if alert.task == "poison":
            raise ValueError
        send(channel, alert, context)

    monkeypatch.setattr(WebhookChannel, "send", fail_on_poison)
    web.up()
    scheduler.define("poison")
    scheduler.end("failure", "poison")
    assert scheduler.delivered_events() == []


def test_what_belongs_to_no_task_goes_to_the_default_channels(scheduler, web):
    web.up()
    many = [Problem(f"{number}.yaml", 1, None, "bad") for number in range(5000)]
    scheduler.notifier.problems_changed(many)
    wait_for(lambda: len(web.calls) == 2, "an alert on each channel")
    assert "5000 definitions were rejected" in web.alerts[0]["subject"]
    defaults = parse_defaults({"notify": {"to": "ops"}}, "ngn.yaml")
    scheduler.notifier.configure(replace(scheduler.settings, defaults=defaults))
    for health_error in ("disk full", "still full", None, None):
        scheduler.notifier.health_changed("history", health_error)
    assert scheduler.delivered_events() == ["rejected", "rejected", "history", "recovery"]


def test_a_hung_channel_holds_up_no_other(scheduler, web):
    release = threading.Event()
    web.up().answer = lambda call: 200 if "ops" in call.path or release.wait(60) else 500
    scheduler.define(to=("other", "ops"))
    scheduler.end("failure")
    scheduler.end("success")
    assert scheduler.delivered_events() == ["failure", "recovery"]
    release.set()
    wait_for(lambda: web.events[3:] == ["failure", "recovery"], "the slow channel")


def test_an_alert_that_is_always_declined_holds_up_no_other_task(scheduler, web):
    web.up().answer = lambda call: 403 if "poison" in call.body else 200
    scheduler.define("poison")
    scheduler.end("failure", "poison")
    assert scheduler.delivered_events() == []


def test_past_the_limit_old_output_goes_first(scheduler, web, monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_QUEUED_ALERTS", 4)
    scheduler.define(output=True)
    for status, output in [("success", "a"), ("failure", "b"), *(("failure", x) for x in "cdefg")]:
        scheduler.end(status, output=output)
    wait_for(
        lambda: "4 waiting, 3 dropped" in str(scheduler.notifier.health_errors()),
        "the health error",
    )
    web.up()
    scheduler.notifier.configure(scheduler.settings)
    wait_for(lambda: [alert["output"] for alert in web.alerts] == list("abfg"), "what was kept")
    wait_for(lambda: not scheduler.notifier.health_errors(), "the health error to clear")


def test_removing_a_channel_discards_its_alerts_once_no_task_names_it(scheduler, web):
    scheduler.define()
    scheduler.notifier.problems_changed([])
    scheduler.end("failure")
    settings = replace(scheduler.settings, channels={})
    scheduler.notifier.configure(settings)
    wait_for(
        lambda: "not among the channels" in str(scheduler.notifier.health_errors()),
        "the health error",
    )
    scheduler.define(to=())
    scheduler.notifier.configure(settings)
    wait_for(lambda: not scheduler.notifier.health_errors(), "the health error to clear")


def test_it_works_from_memory_while_it_cannot_write(scheduler, web):
    web.up()
    scheduler.define()
    assert scheduler.delivered_events() == []
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        scheduler.end("failure")
        scheduler.end("failure")
        delivered_events = scheduler.delivered_events()
        health_errors = scheduler.notifier.health_errors()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert delivered_events == ["failure"]
    assert "in memory only" in health_errors[0]
    scheduler.restart()
    scheduler.end("success")
    assert scheduler.delivered_events() == ["failure", "recovery"]


def overwrite(path):
    path.write_bytes(b"rubbish" * 999)


def damage_notes(value):
    def damage(path):
        with contextlib.closing(sqlite3.connect(path)) as db, db:
            db.execute("UPDATE notes SET value = CAST(? AS TEXT)", [value])

    return damage


@pytest.mark.parametrize("damage", [overwrite, damage_notes(b"[1,"), damage_notes(b"\xff")])
def test_the_outbox_is_private_and_a_damaged_one_is_set_aside(scheduler, web, caplog, damage):
    web.up()
    state = Path(scheduler.settings.locations.state)
    scheduler.define()
    scheduler.restart(lambda: damage(state / "alerts.sqlite"))
    assert "unsent alerts are lost" in caplog.text
    scheduler.end("failure")
    assert scheduler.delivered_events() == ["failure"]
    assert (state / "alerts.sqlite.damaged").exists()
    assert {file.stat().st_mode & 0o777 for file in state.iterdir()} == {0o600}


def test_it_does_not_wake_while_idle(scheduler, web):
    web.up()
    scheduler.define(stale=HOUR_MS)
    scheduler.delivered_events()
    status = Path(f"/proc/{os.getpid()}/task/{scheduler.notifier._thread.native_id}/status")

    def slept_through():
        before = status.read_text().partition("voluntary")[2]
        time.sleep(1.2)
        return before == status.read_text().partition("voluntary")[2]

    wait_for(slept_through, "a quiet period")


def test_pings(scheduler, web):
    web.up()
    scheduler.define(to=(), ping=f"{web.url}/check/?create=1")
    scheduler.notifier.started(scheduler.tasks["job"], Run(1, "job", 0))
    scheduler.end("failure", retried=True)
    scheduler.notifier.started(scheduler.tasks["job"], Run(2, "job", 0, attempt=2, retry_of=1))
    scheduler.end("failure", output="private", attempt=2, retry_of=1)
    scheduler.end("skipped", started_at=None)
    scheduler.end("success")
    wait_for(lambda: len(web.calls) == 3, "the pings")
    paths, ids = zip(*(call.path.split("?create=1&rid=") for call in web.calls), strict=True)
    assert paths == ("/check/start", "/check/fail", "/check/")
    assert ids[0] == ids[1] != ids[2]
    assert web.calls[1].body == "job on web-1, run 2: exit code 3\n"


def test_a_burst_of_pings_all_arrive_and_a_wrong_url_is_a_health_error(scheduler, web):
    web.up().answer = lambda call: 404 if call.path.startswith("/0/") else 200
    for number in range(100):
        scheduler.define(f"t{number}", to=(), ping=f"{web.url}/{number}/hunter2")
        scheduler.end("success", f"t{number}")
    wait_for(lambda: len(web.calls) == 99, "the pings")
    health_errors = wait_for(scheduler.notifier.health_errors, "the health error")
    assert health_errors == ["pings for t0 are not getting through: the server answered 404"]
    scheduler.notifier.undefined("t0")
    wait_for(lambda: not scheduler.notifier.health_errors(), "the health error to clear")


def test_an_old_success_reported_again_after_a_restart_is_ignored(scheduler, web):
    web.up()
    elsewhere = TaskState(last_success_at=clock.now() + 60_000)
    scheduler.define(stale=3 * HOUR_MS)
    scheduler.notifier.remote_run_ended("job", elsewhere)
    scheduler.go_stale()
    wait_for(lambda: web.events == ["stale"], "the alert")
    for _ in range(2):
        scheduler.restart()
        scheduler.notifier.remote_run_ended("job", elsewhere)
        scheduler.go_stale()
        assert scheduler.delivered_events() == ["stale"]
    scheduler.notifier.remote_run_ended("job", TaskState(last_success_at=clock.now() + 61_000))
    assert scheduler.delivered_events() == ["stale", "recovery"]


def test_a_coordinator_that_is_down_alerts_once(scheduler, web):
    web.up()
    scheduler.settings = replace(
        scheduler.settings, channels={"ops": scheduler.settings.channels["ops"]}
    )
    scheduler.restart()
    for text in (None, "refused", "refused", None):
        scheduler.notifier.health_changed("coordinator", text)
        scheduler.notifier.health_changed("history", None)
    assert scheduler.delivered_events() == ["coordinator", "recovery"]


def test_refused_content_is_cut_down_and_a_refused_summary_is_kept(scheduler, web):
    web.up().answer = lambda call: (
        400 if "poison" in call.body or "bad failed" in call.body else 200
    )
    web.error_body = "no such channel id"
    for key in ("job", "bad"):
        scheduler.define(key)
        scheduler.end("failure", key, output="poison", detail="poison")
        scheduler.end("success", key)
    assert scheduler.delivered_events() == ["failure", "recovery"]
    health_error = (
        "alerts to ops are not getting through: "
        "the server answered 400: no such channel id (2 waiting)"
    )
    wait_for(lambda: scheduler.notifier.health_errors() == [health_error], "the health error")
    web.answer = lambda call: 200
    scheduler.restart()
    assert scheduler.delivered_events() == ["failure", "recovery"] * 2
    assert web.alerts[3]["output"] == "poison"


def test_mail_that_is_refused_for_a_quota_is_kept(scheduler, mailbox):
    mailbox.refusal = "550 5.4.5 Daily sending quota exceeded"
    channel = parse_channel("ops", {"mail": "a@x", "smtp": mailbox.up().url})
    scheduler.settings = replace(scheduler.settings, channels={"ops": channel})
    scheduler.restart()
    scheduler.define()
    scheduler.end("failure", output="the cause")
    health_error = "(550): 5.4.5 Daily sending quota exceeded (1 waiting)"
    wait_for(lambda: health_error in str(scheduler.notifier.health_errors()), "the health error")
    scheduler.restart(lambda: setattr(mailbox, "refusal", None))
    wait_for(lambda: mailbox.events == ["failure"], "the mail")
    assert "the cause" in mailbox.messages[0].get_content()


@pytest.mark.parametrize("what", ["alert", "ping"])
def test_a_server_that_asks_for_a_wait_gets_it(scheduler, web, monkeypatch, what):
    clocks = FakeOutboxClocks(monkeypatch)
    web.up().answer = lambda call: 429 if web.tries == 1 else 200
    web.error_headers = {"Retry-After": "60"}
    scheduler.define(**{"to": (), "ping": web.url} if what == "ping" else {})
    scheduler.end("failure")
    wait_for(scheduler.notifier.health_errors, "the refusal")
    clocks.move(up=30_000)
    scheduler.end("success")  # a new message must not cut the wait short
    time.sleep(0.3)
    assert web.tries == 1
    clocks.move(up=30_000)
    scheduler.notifier.problems_changed([])  # wakes the thread
    wait_for(lambda: len(web.calls) == 2, "both messages")


def test_a_greylisted_recipient_is_tried_again_alone(scheduler, mailbox):
    mailbox.greylist.add("b@x")
    channel = parse_channel("ops", {"mail": ["a@x", "b@x"], "smtp": mailbox.up().url})
    scheduler.settings = replace(scheduler.settings, channels={"ops": channel})
    scheduler.restart()
    scheduler.define()
    scheduler.end("failure")
    scheduler.end("success")
    health_error = "b@x (451 try again later) (2 waiting)"
    wait_for(lambda: health_error in str(scheduler.notifier.health_errors()), "the health error")
    scheduler.notifier.configure(scheduler.settings)  # a reload must not discard them
    scheduler.notifier.problems_changed([])
    scheduler.restart(mailbox.greylist.clear)
    wait_for(lambda: len(mailbox.messages) == 4, "the mail")
    assert mailbox.recipients == [["a@x"], ["a@x"], ["b@x"], ["b@x"]]
    assert mailbox.events == ["failure", "recovery"] * 2


@pytest.mark.parametrize("part", [(worker.AlertWorker, "__init__"), (rules.TaskRules, "check")])
def test_an_error_in_the_thread_is_reported_and_loses_nothing(tmp_path, web, monkeypatch, part):
    monkeypatch.setattr("ngnd.notify.notifier._RESTART_DELAY_S", 0.05)
    scheduler = NotifierDriver(tmp_path, web.up())
    with monkeypatch.context() as patch:
        patch.setattr(*part, lambda *args: 1 / 0)
        scheduler.define()
        scheduler.end("failure")
        wait_for(
            lambda: "ZeroDivisionError" in str(scheduler.notifier.health_errors()),
            "the health error",
        )
    assert scheduler.delivered_events() == ["failure"]
    scheduler.notifier.configure(scheduler.settings)
    wait_for(lambda: not scheduler.notifier.health_errors(), "the health error to clear")
    scheduler.notifier.close()
