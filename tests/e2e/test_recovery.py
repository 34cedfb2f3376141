"""Whatever dies or restarts around a run, its outcome is kept and the next fire comes."""

import pytest

from tests.support.service import HISTORY


def assert_scheduling_goes_on(box):
    since = box.now()
    later = box.wait_runs("pulse", f"status = 'success' AND scheduled_for > {since}", count=2)
    assert later[0]["executor"] == "scope"
    fires = box.sh("cat /srv/test/pulse").split()
    assert len(fires) == len(set(fires))
    return later[-1]


@pytest.fixture
def held(box):
    box.define_pulse()
    return box.hold("held")


@pytest.mark.parametrize(
    "disruption",
    [
        "systemctl restart ngnd",
        "systemctl kill -s KILL --kill-whom=main ngnd",
        "systemctl kill -s KILL ngnd",
        "systemctl daemon-reexec",
        "systemctl restart dbus",
        "systemctl restart dbus.socket",
        "systemctl restart systemd-journald",
        "kill -9 $(pgrep -P $(systemctl show --value -p MainPID ngnd) --cgroup {service})",
    ],
    ids=["restart", "kill", "kill-all", "reexec", "dbus", "dbus-socket", "journald", "zygote"],
)
def test_a_run_and_the_schedule_outlive(box, held, disruption):
    box.sh(disruption.format(service="/ngnd.service"))
    later = assert_scheduling_goes_on(box)
    box.assert_ends_as_released(held)

    for run in (later, held):
        end = (f"NGN_RUN_ID={run['id']}", "NGN_STATUS=success", "NGN_STATUS=failure")
        assert len(box.wait(lambda end=end: box.journal(*end), "the end entry")) == 1
    assert "after" in [entry["MESSAGE"] for entry in box.journal("-t", "held")]
    assert box.runs("pulse", "status = 'failure' AND reason != 'lost'") == []


def test_a_run_that_ends_with_no_daemon_is_recorded_by_the_next(box, held):
    box.sh("systemctl stop ngnd; touch /srv/test/release")
    box.wait(lambda: held["unit"] not in box.scopes(), "the run to end")
    box.sh("systemctl start ngnd")
    box.assert_ends_as_released(held)


def test_a_timeout_fires_with_no_daemon(box):
    box.define("hangs", command="sleep 600", timeout="5s")
    run = box.start("hangs")
    box.sh("systemctl stop ngnd")
    box.wait(lambda: box.scopes() == [], "the timeout")

    box.sh("systemctl start ngnd")
    assert box.ended(run)["reason"] == "timeout"


def test_a_run_whose_supervisor_is_killed_is_lost_and_leaves_nothing(box, held):
    box.sh(f"kill -9 $(ps -o ppid= -p {box.logs(held)[0]})")
    run = box.ended(held)

    assert (run["status"], run["reason"]) == ("failure", "lost")
    box.wait(lambda: held["unit"] not in box.scopes(), "the scope to go")
    assert_scheduling_goes_on(box)


@pytest.fixture
def small_disk(box):
    box.sh("systemctl stop ngnd; mount -t tmpfs -o size=32M,mode=755 none /var/lib/ngn")
    try:
        box.sh("systemctl start ngnd")
        yield
    finally:
        box.sh("systemctl stop ngnd.service ngn.slice; umount -l /var/lib/ngn")


def test_a_full_disk_is_a_health_error_until_there_is_room_again(box, small_disk, held):
    box.run("cat /dev/zero > /var/lib/ngn/filler")
    health_error = box.wait_until("ngn status 2>&1 | grep -iE 'disk is full|no space'")
    assert box.run("ngn status").returncode == 1, health_error
    box.sh("touch /srv/test/release")
    box.wait_until(f"! kill -0 {box.logs(held)[0]}")
    box.sh("rm /var/lib/ngn/filler")

    box.assert_ends_as_released(held)
    last = assert_scheduling_goes_on(box)
    box.wait_until("! ngn status 2>&1 | grep -iE 'disk is full|no space'")
    assert box.sh(f"sqlite3 -readonly {HISTORY} 'PRAGMA integrity_check'") == "ok"
    runs = box.runs("pulse", f"id <= {last['id']}")
    fires = (last["scheduled_for"] - runs[0]["scheduled_for"]) // 1000 + 1
    assert sum(run["fires"] for run in runs) == fires
    ran = {run["scheduled_for"] for run in runs if run["status"] == "success"}
    own = {int(fire) for fire in box.sh("cat /srv/test/pulse").split()}
    assert ran == {fire for fire in own if fire <= last["scheduled_for"]}
