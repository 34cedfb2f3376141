"""No job runs until systemd has put it in its scope, and a refusal is reported."""

import pytest


@pytest.fixture
def marker(box):
    box.define("marker", command="touch /srv/test/ran")
    yield
    box.sh("systemctl unmask --runtime ngn.slice; systemctl stop slow.service; true")


def test_a_refused_scope_fails_the_run_with_systemds_reason(box, marker):
    box.sh("systemctl stop ngn.slice; systemctl mask --runtime ngn.slice")
    run = box.trigger("marker")

    assert (run["status"], run["reason"]) == ("failure", "spawn")
    assert "ngn.slice is masked" in run["detail"]
    assert box.sh("ls /srv/test") == ""

    box.sh("systemctl unmask --runtime ngn.slice")
    assert box.trigger("marker")["status"] == "success"


def test_a_scope_that_waits_for_another_unit_is_made_once(box, marker):
    hold = "until [ -e /srv/test/release ]; do sleep 0.05; done"
    box.sh(f"""systemctl stop ngn.slice
        systemd-run --no-block -u slow -p Type=oneshot -p Before=ngn.slice sh -c '{hold}'
        ngn trigger marker""")
    box.wait_until("systemctl list-jobs | grep ngn-marker")
    box.sh("sleep 1")  # long enough for the daemon to ask what has become of it
    assert box.sh("systemctl list-jobs | grep -c ngn-marker") == "1"
    assert box.sh("ls /srv/test") == ""

    box.sh("touch /srv/test/release")
    [run] = box.wait_runs("marker")
    assert (run["status"], run["unit"]) == ("success", f"ngn-marker-{run['id']}.scope")


def test_while_the_slice_stops_other_tasks_say_what_they_wait_for(box):
    wait = "until test -e /srv/test/release; do sleep 0.1 || :; done"
    box.define("stubborn", command=f"trap '' TERM; echo begun; {wait}", kill_after="2m")
    box.define_pulse()
    stubborn = box.start("stubborn")
    box.wait(lambda: box.logs(stubborn), "its first line")
    box.sh("systemctl stop --no-block ngn.slice")

    skipped = box.wait_runs("pulse", "skip_reason = 'previous run has not started'")[0]
    (waiting,) = box.runs("pulse", "status = 'pending'")
    assert waiting["detail"] == "waiting: ngn.slice is being stopped"
    assert skipped["detail"] == f"run {waiting['id']}, {waiting['detail']}"

    box.sh("touch /srv/test/release")
    ended = box.ended(waiting)
    assert (ended["status"], ended["detail"]) == ("success", None)


LEAK_CHECK = """
import asyncio, gc, subprocess, sys
from glob import glob
from pathlib import Path
from ngnd.system.scope import SystemdManager

def blocks_after(manager, calls):
    for _ in range(calls):
        manager.stop("ngn-absent-1.scope")
    manager.units_with_jobs()
    gc.collect()
    return sys.getallocatedblocks()

def sockets():  # not all descriptors: GLib's thread lets go of a call's own in its own time
    return sum(Path(link).is_socket() for link in glob("/proc/self/fd/*"))

async def main():
    manager = SystemdManager()
    blocks_after(manager, 1)
    before, blocks = sockets(), blocks_after(manager, 100)
    assert blocks_after(manager, 2000) - blocks < 1000
    subprocess.run(["systemctl", "restart", "dbus"], check=True)
    blocks_after(manager, 1)
    assert sockets() == before

asyncio.run(main())
"""


def test_neither_bus_calls_nor_a_restart_of_the_bus_leak_memory_or_sockets(box):
    box.sh("python3 -", stdin=LEAK_CHECK)
