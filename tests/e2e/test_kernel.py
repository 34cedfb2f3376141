"""What takes a kernel of its own: limits, reboots, power cuts and steps of the clock."""

import time

import pytest

HOUR_S = 3600
TEN_YEARS_S = 3650 * 24 * HOUR_S
PERIOD_S = 5  # seconds between the fires of `pulse`; this machine is slow

FORKS_MANY = """
import os, time

children = 0
try:
    while children < 500:
        if not os.fork():
            time.sleep(600)
        children += 1
except BlockingIOError:
    print(children)
"""


@pytest.fixture
def pulse(vm):
    vm.define_pulse(f"{PERIOD_S}s", overlap="allow")
    vm.wait_runs("pulse")
    yield
    vm.sh(f"systemctl stop ngnd.service ngn.slice; date -s @{int(time.time())}")


def fires(vm):
    """The fires that really ran, by the job's own record. None may be there twice."""
    # After a power cut, an append that had not reached the disk reads as NULs.
    ran = [int(fire) for fire in vm.sh("tr -d '\\0' < /srv/test/pulse").split()]
    assert len(ran) == len(set(ran))
    return ran


def next_fire(vm):
    since = vm.now()
    where = f"status = 'success' AND scheduled_for BETWEEN {since} AND {since + 600_000}"
    run = vm.wait_runs("pulse", where)[0]
    assert run["scheduled_for"] in fires(vm)
    assert run["started_at"] >= run["scheduled_for"]
    return run


def step_clock(vm, seconds):
    vm.sh(f"date -s '{seconds:+} seconds'")


def test_limits_hold_hostile_jobs_and_spare_their_neighbour(vm, pulse):
    hog = "python3 -c 'b\"x\" * 400_000_000'; echo survived"
    vm.define("hog", command=hog, limits={"memory": "50M"})
    vm.define("storm", command=["python3", "-c", FORKS_MANY], limits={"tasks": 20}, kill_after="1s")
    vm.define("spin", command="while :; do :; done", limits={"cpu": "20%"}, timeout="10s")
    vm.define("light", command="true", limits={"io_weight": 50, "open_files": 64, "memory": "20M"})

    run = vm.trigger("hog")
    assert (run["status"], run["reason"]) == ("failure", "oom")
    assert 40 << 20 <= run["memory_peak"] <= 52 << 20

    assert vm.logs(vm.trigger("storm"))[0] == "19"
    assert vm.run("pgrep -u ngn python3").stdout == ""

    run = vm.start("spin")
    assert "CPUQuotaPerSecUSec=infinity" not in vm.sh(f"systemctl show {run['unit']}")
    run = vm.ended(run)
    assert run["reason"] == "timeout"
    assert 0 < run["cpu_ms"] / (run["ended_at"] - run["started_at"]) < 0.25

    assert vm.trigger("light")["status"] == "success"

    last = next_fire(vm)
    runs = vm.runs("pulse", f"id <= {last['id']}")
    expected = range(runs[0]["scheduled_for"], last["scheduled_for"] + 1, PERIOD_S * 1000)
    assert [run["scheduled_for"] for run in runs] == list(expected)
    assert {run["status"] for run in runs} <= {"success", "running"}


def test_a_reboot_kills_a_run_and_a_power_cut_loses_one(vm, pulse):
    vm.define("at-boot", schedule="@reboot", command="true")
    rebooted = vm.hold("rebooted")
    vm.sh("systemctl restart ngnd")
    assert vm.runs("at-boot") == []

    vm.host.reboot()
    run = vm.ended(rebooted)
    assert (run["status"], run["reason"]) == ("failure", "killed")
    assert len(vm.wait_runs("at-boot")) == 1
    next_fire(vm)

    vm.define("cut", command="echo begun; sleep 600")
    vm.sh("sync")  # the definitions, and the job's record so far; not what ngnd writes from here on
    cut = vm.start("cut")
    vm.host.cut_power()
    run = vm.ended(cut)
    assert (run["status"], run["reason"]) == ("failure", "lost")
    assert len(vm.wait_runs("at-boot", count=2)) == 2
    last = next_fire(vm)
    assert vm.rows("PRAGMA integrity_check") == [{"integrity_check": "ok"}]
    stuck = f"SELECT * FROM task_runs WHERE status IN ('pending', 'running') AND id < {last['id']}"
    vm.wait(lambda: vm.rows(stuck) == [], "every earlier run to be settled")


@pytest.mark.parametrize("seconds", [HOUR_S, TEN_YEARS_S], ids=["an hour", "ten years"])
def test_a_step_forward_makes_one_row_of_the_missed_fires(vm, pulse, seconds):
    held = vm.hold("held")
    step_clock(vm, seconds)
    next_fire(vm)

    (missed,) = vm.runs("pulse", "status = 'skipped'")
    assert abs(missed["fires"] - seconds // PERIOD_S) <= 3
    assert len(fires(vm)) < 100
    vm.assert_ends_as_released(held)  # its timeout counts real time


def test_a_step_wakes_a_daemon_that_has_nothing_due(vm, pulse):
    vm.sh("rm /etc/ngn.d/pulse.yaml")
    soon = vm.sh("date -u -d '+30 minutes' '+%-M %-H * * *'")
    vm.define("daily", schedule=soon, command="true", catch_up="last")
    vm.sh("ngn reload")
    step_clock(vm, HOUR_S)

    assert [run["status"] for run in vm.wait_runs("daily")] == ["success"]


def test_after_an_hour_back_no_fire_runs_twice(vm, pulse):
    vm.define("waits", command=f"sleep {3 * PERIOD_S}", timeout="10m")
    step_clock(vm, -HOUR_S)
    assert vm.trigger("waits")["status"] == "success"
    assert min(fires(vm)) > vm.now()

    step_clock(vm, HOUR_S - 6 * PERIOD_S)  # up to fires that have run already, and then past them
    before = max(fires(vm))
    vm.wait(lambda: max(fires(vm)) > before, "a new fire")


@pytest.mark.parametrize("first", [TEN_YEARS_S, -TEN_YEARS_S], ids=["ahead", "behind"])
def test_scheduling_resumes_when_a_clock_ten_years_out_is_corrected(vm, pulse, first):
    step_clock(vm, first)
    next_fire(vm)
    step_clock(vm, -first)
    next_fire(vm)
    assert len(vm.runs("pulse", "status = 'skipped'")) <= 2
