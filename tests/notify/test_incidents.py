"""Tasks that are behind, one alert for each cause, reminders and slow runs."""

import random
import sys
import threading
from dataclasses import replace

import pytest

from ngnd.core.faults import DEAD, FAILING, REJECTED, STALE, Fault
from ngnd.core.problem import Problem
from ngnd.core.run import Run, RunRequest, TaskState
from ngnd.system import clock
from tests.notify.test_notifier import HOUR_MS, FakeOutboxClocks, scheduler  # noqa: F401
from tests.support import wait_for


class Timeline:
    """Lets time pass for a notifier, and shows what it has sent by then."""

    def __init__(self, driver, web, monkeypatch):
        self.driver, self.web, self._clocks = driver, web.up(), FakeOutboxClocks(monkeypatch)
        monkeypatch.setattr("ngnd.notify.incidents._GATHER_PAUSE_MS", 10_000)
        self._read = 0

    def after(self, hours=0.01):
        """The new alerts, each with its `channel`."""
        self._settle()
        self._clocks.move(up=int(hours * HOUR_MS))
        self._settle()
        calls, self._read = self.web.calls[self._read :], len(self.web.calls)
        alerts = self.web.alerts[self._read - len(calls) :]
        return [
            alert | {"channel": call.path.split("/")[1]}
            for call, alert in zip(calls, alerts, strict=True)
        ]

    def summaries(self, hours=0.01):
        return [alert["summary"] for alert in self.after(hours)]

    def ack(self, key="job", kind=FAILING):
        self.driver.notifier.acknowledged(self.driver.tasks[key], [Fault(kind, 1, 1)])

    def _settle(self):
        """Wait until the alerts thread has done all that is due."""
        notifier = self.driver.notifier
        for _ in range(3):  # it looks at its timers only when it has no request waiting
            handled = threading.Event()
            notifier._submit(lambda worker, handled=handled: handled.set())
            assert handled.wait(60)
            wait_for(lambda: _is_waiting(notifier), "the alerts thread to wait")
        wait_for(lambda: not notifier._worker._dispatcher._queues, "the deliveries")


def _is_waiting(notifier):
    frame = sys._current_frames()[notifier._thread.ident]
    return frame.f_code.co_name == "_handle_requests" and frame.f_locals.get("index") == 0


@pytest.fixture
def time(scheduler, web, monkeypatch):  # noqa: F811
    return Timeline(scheduler, web, monkeypatch)


@pytest.fixture
def driver(time):
    return time.driver


def test_behind_alerts_once_and_recovers(driver, time):
    driver.define()
    driver.drop()
    driver.restart()  # before its alert has gone
    [alert] = time.after()
    assert (alert["event"], alert["task"], alert["why"]) == ("behind", "job", "the cause")
    driver.drop()
    driver.restart()
    assert time.after() == []
    driver.end("success")
    assert time.summaries() == ["job has recovered"]


def test_dropped_fires_count_toward_failures(driver, time):
    for key in ("a", "b"):
        driver.define(key, failures=3)
        driver.end("failure", key)
        driver.drop(key)
    assert time.after() == []
    driver.restart()
    driver.drop("a")
    driver.end("failure", "b")
    assert {(alert["task"], alert["event"]) for alert in time.after()} == {
        ("a", "behind"),
        ("b", "failure"),
    }


def test_each_dropped_fire_fails_the_ping_once(scheduler, web):  # noqa: F811
    scheduler.define(to=(), ping=web.up().url)
    scheduler.drop()
    wait_for(lambda: web.calls, "the ping")
    scheduler.restart()
    scheduler.drop()
    scheduler.end("success")
    wait_for(lambda: len(web.calls) >= 3, "the pings")
    assert [call.path.partition("?")[0] for call in web.calls] == ["/fail", "/fail", "/"]


def test_followers_are_named_in_their_upstreams_alert(driver, time):
    driver.define("a")
    driver.define("b", after=("a",), to=())
    driver.define("c", after=("b",), to=("ops", "other"))
    driver.define("d", after=("c",), to=("other",))
    driver.end("failure", "a")
    for key in "bcd":
        driver.drop(key, upstream="a")
    for hours in (0.01, 25):
        alerts = time.after(hours)
        by_channel = {alert["channel"]: alert for alert in alerts}
        assert len(alerts) == 2
        assert by_channel["ops"]["task"] == "a"
        assert "held up: b, c, d" in by_channel["ops"]["why"]
        assert by_channel["other"]["task"] == "c"
    for key in "abcd":
        driver.end("success", key)
    recoveries = {(alert["channel"], alert["task"]) for alert in time.after()}
    assert recoveries == {("ops", "a"), ("other", "c")}


def test_a_follower_that_then_fails_has_a_cause_of_its_own(driver, time):
    driver.define("a")
    driver.define("b", after=("a",))
    driver.drop("a")
    driver.drop("b", upstream="a")
    assert time.summaries() == ["a is behind (1 fire dropped)"]
    driver.end("success", "a")
    driver.end("failure", "b")
    assert time.summaries() == ["a has recovered", "b failed (exit code 3)"]


def test_an_outage_is_one_alert_one_reminder_and_one_recovery(driver, time):
    keys = [f"t{number:03}" for number in range(200)]
    for key in keys:
        driver.define(key, stale=HOUR_MS)
        driver.go_stale(key)
        driver.drop(key, outage=True)
    [alert] = time.after()
    assert alert["summary"] == "200 tasks are behind after an outage"
    assert alert["why"].startswith("t000: the cause\n")
    assert alert["why"].endswith("and 185 more")
    for key in keys[2:]:
        driver.end("success", key)
    driver.restart()
    assert time.summaries(25) == ["reminder: 2 tasks are behind after an outage"]
    for key in keys[:2]:
        driver.end("success", key)
    assert time.summaries() == ["the tasks that lost fires to an outage have recovered"]


def test_what_a_coordinators_outage_has_cost_is_told_when_it_is_over(driver, time):
    driver.notifier.health_changed("coordinator", "refused")
    assert [alert["event"] for alert in time.after()] == ["coordinator"] * 2
    for key in "abc":
        driver.define(key)
        driver.drop(key, outage=True)
        assert time.after(1) == []
    driver.drop("a", outage=True)
    driver.notifier.health_changed("coordinator", None)
    assert sorted(time.summaries()) == [
        "3 tasks are behind after an outage",
        *["the coordinator answers again"] * 2,
    ]


def test_reminders_go_on_until_the_fault_is_acknowledged(driver, time):
    driver.define()
    driver.define("once", repeat=None)
    for key in ("job", "once", "job"):
        driver.end("failure", key)
    assert len(time.after(23)) == 2
    driver.restart()
    [reminder] = time.after(2)
    assert reminder["summary"] == "reminder: job failed (exit code 3), 2 fires in a row"
    assert reminder["why"].endswith(" ack job")
    assert len(time.after(25)) == 1
    time.ack()
    driver.restart()
    assert time.after(100) == []
    driver.end("failure")
    assert time.summaries() == ["job failed (exit code 3), 3 fires in a row"]
    time.ack()
    driver.end("success")
    assert time.summaries(100) == ["job has recovered"]


def test_a_disabled_or_removed_task_gets_no_reminder(driver, time):
    for key in ("disabled", "removed"):
        driver.define(key)
        driver.end("failure", key)
    assert len(time.after()) == 2
    driver.notifier.defined(replace(driver.tasks["disabled"], enabled=False))
    driver.notifier.undefined("removed")
    assert time.after(100) == []


def test_stale_alerts_once_for_each_time_that_its_limit_passes(driver, time):
    driver.define(stale=26 * HOUR_MS)
    for _ in range(2):
        driver.go_stale()
        driver.restart()
    assert time.summaries() == ["job has not succeeded for 1d3h"]
    time.ack(kind=STALE)
    assert time.after(25) == []
    driver.go_stale()
    assert len(time.after()) == 1
    driver.notifier.fault_cleared(driver.tasks["job"], Fault(STALE, 1, 1))  # the limit was raised
    assert time.after(100) == []
    driver.end("success")
    assert time.summaries() == ["job has recovered"]


def test_a_rejection_is_repeated_until_it_is_acknowledged(driver, time):
    driver.define(repeat=2 * HOUR_MS)
    problems = [Problem("job.yaml", 2, None, "is not YAML")]
    driver.notifier.problems_changed(problems)
    assert time.summaries(1) == ["the definition of job.yaml was rejected"]
    assert time.summaries(1.5) == ["reminder: the definition of job.yaml was rejected"]
    time.ack(kind=REJECTED)
    driver.restart()
    driver.notifier.problems_changed(problems)
    assert time.after(100) == []
    driver.notifier.fault_raised(driver.tasks["job"], Fault(REJECTED, 1, 1))
    assert time.summaries() == ["the definition of job.yaml was rejected"]


def test_a_slow_run_alerts_once_while_it_is_going_even_over_a_restart(driver, time):
    driver.define(slow=2 * HOUR_MS)
    driver.notifier.started(driver.tasks["job"], Run(1, "job", 0, started_at=clock.now()))
    assert time.after(1) == []
    driver.end("success")
    assert time.after(5) == []
    run = Run(50, "job", 0, started_at=clock.now() - HOUR_MS)
    for expected in (["job is slow"], []):
        driver.restart()
        driver.notifier.adopted(run)
        assert time.summaries(1.1) == expected


@pytest.mark.parametrize("kind", ["alone", "is_side_run"])
def test_a_quiet_run_sends_no_alert_and_no_ping(driver, time, web, kind):
    request = RunRequest("manual", **{kind: True})
    driver.define(ping=web.url, output=True, slow=1)
    run = Run(1, "job", 0, request, started_at=clock.now())
    driver.notifier.started(driver.tasks["job"], run)
    for status in ("failure", "success"):
        driver.end(status, output="text", request=request)
    assert time.after(100) == []


@pytest.mark.parametrize("seed", range(3))
def test_a_channel_is_never_left_with_a_false_picture(driver, time, seed):
    """Each fault is told of, each recovery follows an alert, and the healthy get no reminder."""
    rng, told_of_fault, has_fault = random.Random(seed), False, False
    driver.define()
    for _ in range(25):
        step = rng.choice(["failure", "success", "drop", "outage", "ack", "restart", "wait"])
        if step in ("failure", "success"):
            driver.end(step)
        elif step in ("drop", "outage"):
            driver.drop(outage=step == "outage")
        elif step == "ack":
            time.ack()
            driver.task_states.get("job", TaskState()).faults = ()
        elif step == "restart":
            driver.restart()
        if step not in ("ack", "restart", "wait"):
            has_fault = step != "success"
        for alert in time.after(25 if step == "wait" else 0.01):
            assert told_of_fault if alert["event"] == "recovery" else has_fault
            told_of_fault = alert["event"] != "recovery"
        assert told_of_fault == has_fault


def test_dead_jobs_outlast_a_success_and_remind_until_acknowledged(driver, time):
    driver.define(repeat=24 * HOUR_MS)
    fault = Fault(DEAD, 1, 1, "1 dead job in queue q")
    driver.notifier.fault_raised(driver.tasks["job"], fault)
    driver.end("success")
    assert time.summaries() == ["job has dead jobs"]
    driver.task_states["job"].faults = (fault._replace(detail="2 dead jobs in queue q"),)
    driver.restart()
    assert time.after(23) == []
    [alert] = time.after(2)
    assert (alert["summary"], alert["why"][:6]) == ("reminder: job has dead jobs", "2 dead")
    time.ack(kind=DEAD)
    assert time.after(50) == []
    driver.notifier.fault_raised(driver.tasks["job"], fault._replace(since=2))
    assert time.summaries() == ["job has dead jobs"]
