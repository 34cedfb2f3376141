"""Real daemons on one PostgreSQL."""

import json
import time
from collections import Counter

import pytest

from tests.support import SOAK, postgres, wait_for
from tests.support.project import Project, report
from tests.support.proxy import Proxy

FIRES, TASKS = (10_000, 24) if SOAK else (60, 2)
NOTE = 'echo {what} {group} $NGN_TASK $NGN_SCHEDULED_FOR $WHO >> "$NOTES"'


@pytest.fixture
def fleet(tmp_path):
    """Starts a daemon with a name, a coordinator and tasks."""
    made = []
    (tmp_path / "notes").touch()

    def start(name, url, tasks):
        made.append(project := Project(tmp_path / name, f"coordinator: {url}\n"))
        project.write("tasks/all.yaml", json.dumps(tasks))
        return project.start(WHO=name, NOTES=str(tmp_path / "notes"))

    start.notes = lambda what="": [
        words
        for line in (tmp_path / "notes").read_text().splitlines()
        if (words := line.split())[0].startswith(what)
    ]
    yield start
    for project in made:
        project.close()
    for project in made:
        assert "Traceback" not in project.log and postgres.PASSWORD not in project.log, project.log


def job(key, work=":", group=None, **fields):
    """A task that notes its own start and end. Those of one `group` must never overlap."""
    start, end = (NOTE.format(what=what, group=group or key) for what in ("start", "end"))
    when = {} if {"every", "after", "schedule"} & set(fields) else {"schedule": "* * * * * *"}
    return {"key": key, "command": f"{start}; {work}; {end}", "shell": "/bin/sh", **when, **fields}


def assert_no_overlap(notes):
    going = {}
    for what, group, *fire in notes:
        if what == "start":
            assert group not in going, f"{fire} overlaps {going[group]}"
            going[group] = fire
        else:
            assert going.pop(group) == fire


def test_three_daemons_through_a_death_a_cut_and_a_restart_of_the_database(fleet):
    limit = {"timeout": "20s" if SOAK else "10s", "kill_after": "1s"}
    tasks = [
        *(job(f"quick{n}", **limit) for n in range(TASKS)),
        job("slow", "sleep 1.4", **limit),
        job("queued", "sleep 1.2", overlap="queue", **limit),
        *(job(f"locked{n}", "sleep .3", "x", exclusive="x", lock_wait="2s", **limit) for n in "12"),
    ]

    def until_started(share):
        wanted = max(FIRES * share, len(fleet.notes("start")) + 3)
        wait_for(lambda: len(fleet.notes("start")) >= wanted, f"{wanted} fires", FIRES + 60)

    def does_a_share(name):
        before = len(fleet.notes())
        wait_for(lambda: any(n[-1] == name for n in fleet.notes()[before:]), f"{name} to run", 90)

    with postgres.Postgres(durable=SOAK) as server, Proxy(server.port) as proxy:
        url = server.database()
        a, b, c = (
            fleet(*each, tasks) for each in zip("abc", [url, proxy.reroute(url), url], strict=True)
        )
        first = int(time.time() + 1) * 1000
        until_started(0.2)
        does_a_share("a")
        a.kill()
        until_started(0.3)
        proxy.cut()
        wait_for(lambda: b.ask("status")["troubles"], "b to say that it is cut off")
        until_started(0.5)
        proxy.restore()
        wait_for(lambda: not b.ask("status")["troubles"], "b to come back")
        does_a_share("b")
        until_started(0.7)
        server.stop(crash=True)
        wait_for(lambda: c.ask("status")["troubles"], "c to miss the database")
        time.sleep(5 if SOAK else 0)
        server.start()
        until_started(1)
        last = int(time.time()) * 1000

        def accounted():
            sql = "SELECT key, scheduled_for, last_for, fires, status, reason FROM ngn_fires"
            rows = postgres.query(url, f"{sql} WHERE scheduled_for <= {last}")
            counted = Counter(
                (key, at) for key, start, end, *_ in rows for at in range(start, end + 1, 1000)
            )
            assert max(counted.values()) == 1
            due = {(task["key"], at) for task in tasks for at in range(first, last + 1, 1000)}
            over = all(row[4] not in ("pending", "running") for row in rows)
            return over and due <= counted.keys() and rows

        rows = wait_for(accounted, "every fire to be accounted for", 120)
        notes = fleet.notes()

    starts = Counter((key, int(at)) for what, _, key, at, _ in notes if what == "start")
    assert max(starts.values()) == 1
    assert_no_overlap(notes)
    ran = {fire for fire in starts if fire[1] <= last}
    succeeded = {row[:2] for row in rows if row[4] == "success"}
    lost = {row[:2] for row in rows if row[5] == "lost"}
    assert succeeded <= ran <= succeeded | lost
    assert len(lost) <= len(tasks)  # only what the dead daemon was running
    assert all(count == (end - start) // 1000 + 1 for _, start, end, count, *_ in rows)
    shares = Counter(note[-1] for note in notes if note[0] == "start")
    assert min(shares[name] for name in "abc") > (FIRES // 25 if SOAK else 0)
    assert any(run["skip_reason"] == "could not be claimed" for run in b.runs("quick0"))
    print(dict(shares), len(lost), "lost;", sum(r[3] for r in rows if r[4] == "skipped"), "skipped")


def test_commands_see_and_control_the_whole_fleet(fleet):
    url = postgres.shared().database()
    manual = {"schedule": "@manual"}
    tasks = [
        job("long", "sleep 600", **manual),
        job("left", **manual),
        job("right", **manual),
        job("both", after=["left", "right"]),
        job("local", each_host=True, **manual),
        job("next", after=["local"]),
        job("flaky", "[ $WHO = b ] || exit 7", **manual),
        job("tick"),
    ]
    a, b = fleet("a", url, tasks), fleet("b", url, tasks)

    def started(key):
        return [note[-1] for note in fleet.notes("start") if note[2] == key]

    a.trigger("left")
    b.trigger("right")
    a.trigger("local")
    wait_for(lambda: started("both") and started("next"), "the followers")
    assert (started("both"), started("next")) == (["b"], ["a"])

    a.trigger("flaky")
    [run] = wait_for(lambda: report(b, "runs", "flaky", "--fleet", "--status", "failure"))
    assert (run["task"], run["exit_code"]) == ("flaky", 7) and run["host"]
    assert "flaky" in b.ngn("runs", "--fleet", "--limit", "500").stdout
    status = b.ngn("status", "--fleet")
    assert status.returncode == 1 and "the latest fire of flaky" in status.stdout
    b.trigger("flaky")
    wait_for(lambda: a.ngn("status", "--fleet").returncode == 0, "b's success to count on a")

    a.ask("trigger", task="long")
    wait_for(lambda: started("long"))
    assert b.trigger("long")["skip_reason"] == "previous run still in progress"
    assert "ended long" in b.ngn("kill", "long").stdout
    wait_for(lambda: [run["reason"] for run in a.runs("long")] == ["killed"])

    assert a.ngn("pause", "tick", "--reason", "moving").returncode == 0
    wait_for(lambda: [p["reason"] for p in b.rows("SELECT * FROM pauses")] == ["moving"])
    assert b.ngn("resume", "tick").returncode == 0
    wait_for(lambda: not a.rows("SELECT * FROM pauses"))

    b.stop()
    hosts = report(a, "status", "--fleet")["fleet"]["hosts"]
    assert sorted(host["state"] for host in hosts) == ["stopped", "up"]


def test_a_run_outlives_its_daemon_and_keeps_its_hold(fleet, tmp_path):
    url = f"sqlite:{tmp_path}/fleet.sqlite"
    tasks = [job("long", f"until [ -e {tmp_path}/go ]; do sleep .1; done", schedule="@manual")]
    a, b = fleet("a", url, tasks), fleet("b", url, tasks)
    a.ask("trigger", task="long")
    wait_for(lambda: a.runs("long", "running"))
    a.kill()
    assert b.trigger("long")["status"] == "skipped"
    a.start(WHO="a", NOTES=str(tmp_path / "notes"))
    assert b.trigger("long")["status"] == "skipped"
    (tmp_path / "go").touch()
    wait_for(lambda: report(b, "runs", "--fleet", "--status", "success"))
    assert b.trigger("long")["status"] == "success"


def test_fleet_commands_without_a_fleet_say_so(project):
    done = project.ngn("runs", "--fleet")
    assert done.returncode == 1 and "set coordinator" in done.stderr


def test_a_retry_is_called_off_once_its_hold_has_gone_to_another_host(fleet, tmp_path):
    url, retry = postgres.shared().database(), {"attempts": 2, "delay": "3s"}
    manual = {"schedule": "@manual", "exclusive": "x"}
    alerts = tmp_path / "alerts"
    tasks = [
        job("flaky", "exit 1", retry=retry, notify={"to": "ops"}, **manual),
        job("other", **manual),
        job("again", "exit 1", retry={"attempts": 2, "delay": "10ms"}, **manual),
    ]
    channels = json.dumps({"ops": {"command": f"cat >> {alerts}"}})
    a, b = (fleet(name, f"{url}\nchannels: {channels}", tasks) for name in "ab")
    a.ask("trigger", task="flaky")
    wait_for(lambda: a.runs("flaky", "failure"))
    a.kill()
    postgres.query(url, "UPDATE ngn_fires SET hold_until = 1 RETURNING key")
    gone = "UPDATE ngn_hosts SET seen_at = 1 WHERE member IN (SELECT member FROM ngn_fires)"
    wait_for(lambda: postgres.query(url, f"{gone} RETURNING host") and alerts.exists())
    wait_for(lambda: "flaky failed (lost)" in alerts.read_text())
    done = b.ngn("trigger", "other", "--wait")
    assert done.returncode == 0, done.stderr
    a.start(WHO="a", NOTES=str(tmp_path / "notes"))
    [called_off] = wait_for(lambda: a.runs("flaky", "skipped"))
    assert "given this fire up" in called_off["detail"]
    assert a.ngn("trigger", "again").returncode == 0
    wait_for(lambda: len(a.runs("again", "failure")) == 2)
    assert [note[2] for note in fleet.notes("start")] == ["flaky", "other", "again", "again"]
