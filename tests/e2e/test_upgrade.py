"""A busy host of release 0.1.0 is upgraded in place, and nothing is lost or done twice."""

import json

import pytest

import ngnd
from tests.e2e.test_package import APT, assert_each_pulse_ran_or_was_skipped
from tests.support import SOAK, release, testbed
from tests.support.service import Service

OLD_CODE = "/usr/lib/python3/dist-packages/ngnd"
VERSION_OF_NGND = "python3 -c 'import ngnd; print(ngnd.__version__)'"

SETTINGS = """
channels:
  log: {command: 'test -e /srv/test/deliver && echo "$NGN_TASK $NGN_EVENT" >> /srv/test/alerts'}
"""

# It imports nothing of ngnd's until the file that its name gives appears.
IMPORTS_LATE = """
import multiprocessing, os, time

timing = "@manual"
ngn = {options}

def version():
    import ngnd
    return ngnd.__version__

def task(ctx):
    print("waiting")
    while not os.path.exists("/srv/test/{signal}"):
        time.sleep(0.1)
    from ngnd import Handle, LockBusyError, Queue, RefusedError, Summary

    ctx.kv.set("count", str(int(ctx.kv.get("count") or 0) + 1))
    ctx.sqlite.execute("CREATE TABLE IF NOT EXISTS seen (n)")
    queue = ctx.queue("jobs")
    queue.add([{{"payload": n}} for n in range(5)])
    with ctx.lock("{signal}", wait="1m"):
        done = queue.work(lambda job: None, concurrency=2)["done"]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return [ctx.kv.get("count"), done, version(), pool.apply(version)]
"""

# Each run takes up where the last one left off.
KEEPS_STATE = """
timing = "@manual"

def task(ctx):
    queue = ctx.queue("jobs")
    added = queue.add([{"key": str(n), "payload": n} for n in range(4)])
    taken = []
    queue.work(lambda job: taken.append(job.payload), max=2)
    before = ctx.kv.get("taken")
    ctx.kv.set("taken", str(taken))
    return [added, taken, before]
"""

MEMBER_OF_A_FLEET = """
mkdir -p {root}/tasks && cd {root}
echo 'coordinator: sqlite:/srv/fleet.sqlite' > ngn.yaml
echo '{{every: 1s, command: "echo $NGN_SCHEDULED_FOR >> /srv/test/fleet"}}' > tasks/shared.yaml
echo '{{schedule: "@daily", command: "true"}}' > tasks/paused.yaml
systemd-run -q --unit {unit} -p Type=notify -p KillMode=mixed ngnd --root {root}
"""


# An upgrade is slow, so only the main test has both releases of Debian.
ON_DEBIAN_12 = pytest.mark.parametrize("old_box", ["bookworm"], indirect=True)


@pytest.fixture(params=["bookworm", "trixie"])
def old_box(boot, request):
    host = boot(testbed.Box, request.param, [release.package()])
    host.sh("mkdir -m 777 /srv/test")
    yield Service(host, timeout_s=120, poll_interval_s=0.3)
    print(host.sh("journalctl -q --no-hostname -n 40 -u ngnd -u 'member-*'"))  # shown on failure
    host.down()


def start_waiting_task(box, key, signal, **options):
    box.write(f"{key}.py", IMPORTS_LATE.format(signal=signal, options=options))
    run = box.start(key)
    box.wait(lambda: box.logs(run), f"{key} to start")
    return run


def result(box, run):
    row = box.ended(run)
    assert row["status"] == "success", (row, box.logs(row))
    return json.loads(row["result"])


def unpack(box, deb):
    """The first half of an upgrade. Under apt, minutes may pass before the second."""
    box.host.put(deb, "/var/tmp")
    box.sh(f"dpkg --unpack /var/tmp/{deb.name}")


def configure(box):
    box.sh("dpkg --configure ngnd")
    assert box.sh(f"ngn --version; {VERSION_OF_NGND}").count(ngnd.__version__) == 2


def assert_no_traceback(box):
    assert "Traceback" not in box.sh("journalctl --sync; journalctl -q -u ngnd -u 'member-*'")


def test_an_upgrade_loses_and_doubles_nothing(old_box, deb):
    box = old_box
    box.write("/etc/ngn.yaml", SETTINGS, mode=0o640)
    box.define_pulse()
    box.write("state.py", KEEPS_STATE)
    assert result(box, box.trigger("state")) == [4, [0, 1], None]
    box.define("alerting", command="exit 3", notify={"to": "log"})
    box.trigger("alerting")
    box.define("paused", every="1s", command="true")
    box.sh("ngn reload && ngn pause paused --reason maintenance")
    held = box.hold("held")
    midway = start_waiting_task(box, "midway", "unpacked")
    late = start_waiting_task(box, "late", "configured")
    boxed = start_waiting_task(box, "boxed", "configured", sandbox="strict")
    # Its supervisor is old, and starts the Python program only after the upgrade.
    wait = "echo waiting; until test -e /srv/test/configured; do sleep 0.2; done"
    gated = start_waiting_task(box, "gated", "configured", condition=wait)
    # Its attempts fail until the upgrade is over, so a retry is waiting at the restart.
    attempt = "echo $NGN_ATTEMPT >> /srv/test/attempts; test -e /srv/test/configured"
    box.define("retried", command=attempt, retry={"attempts": 10, "delay": "20s"})
    box.trigger("retried")
    ended_rows = "SELECT id, task, status, ended_at FROM task_runs WHERE ended_at IS NOT NULL"
    history, paused_runs = box.rows(ended_rows), box.runs("paused", "status != 'skipped'")

    unpack(box, deb)
    box.sh("touch /srv/test/unpacked")
    assert result(box, midway) == ["1", 5, "0.1.0", "0.1.0"]
    box.sh("pkill -KILL -P $(systemctl show --value -p MainPID ngnd)")  # the daemon's zygote
    assert result(box, box.trigger("midway")) == ["2", 5, "0.1.0", "0.1.0"]
    configure(box)

    assert box.rows("SELECT version FROM daemon") == [{"version": ngnd.__version__}]
    box.sh("touch /srv/test/configured")
    for run in (late, boxed, gated):
        assert result(box, run) == ["1", 5, "0.1.0", "0.1.0"]
        assert len(box.runs(run["task"])) == 1
    for key in ("late", "boxed"):
        assert result(box, box.trigger(key)) == ["2", 5, ngnd.__version__, ngnd.__version__]
    box.assert_ends_as_released(held)
    assert result(box, box.trigger("state")) == [0, [2, 3], "[0, 1]"]

    (success,) = box.wait_runs("retried", "status = 'success'")
    attempts = list(range(1, success["attempt"] + 1))
    assert [row["attempt"] for row in box.runs("retried")] == attempts
    assert list(map(int, box.sh("cat /srv/test/attempts").split())) == attempts

    box.sh("touch /srv/test/deliver; ngn reload")
    box.wait_until("test -s /srv/test/alerts")
    assert_each_pulse_ran_or_was_skipped(box)
    assert box.sh("cat /srv/test/alerts") == "alerting failure"
    assert "maintenance" in box.sh("ngn status || true")
    assert [row["id"] for row in box.runs("paused", "status != 'skipped'")] == [
        row["id"] for row in paused_runs
    ]
    rows_now = box.rows(ended_rows)
    assert [row for row in history if row["status"] != "skipped" and row not in rows_now] == []
    notes = {check["detail"] for check in box.ngn("doctor")["checks"] if check["name"] == "upgrade"}
    assert any(note.startswith("alerting: a lost fire now alerts") for note in notes), notes
    assert any("pulse" in note and "a job of ngn can no longer" in note for note in notes), notes
    assert box.sh("dpkg-divert --list '*ngnd*'; dpkg --audit") == ""
    assert_no_traceback(box)

    box.host.reboot()
    box.sh(f"test ! -e {OLD_CODE}")
    assert result(box, box.trigger("late"))[0] == "3"


@ON_DEBIAN_12
def test_a_fleet_is_upgraded_one_scheduler_at_a_time(old_box, deb):
    box = old_box
    for name in "ab":
        box.sh(MEMBER_OF_A_FLEET.format(root=f"/srv/{name}", unit=f"member-{name}"))
    box.sh("ngn --root /srv/b pause paused --reason maintenance")
    box.wait_until("test -s /srv/test/fleet")

    def wait_for_a_fire():
        now = box.now()
        box.wait_until(f"test $(sort /srv/test/fleet | tail -1) -gt {now}")

    box.host.apt([deb])
    wait_for_a_fire()  # both still run the old code
    box.sh("systemctl restart member-a")
    box.wait_until("ngn --root /srv/b status | tr -s ' \\n' ' ' | grep 'upgrade this host'")
    wait_for_a_fire()
    box.sh("systemctl restart member-b && systemctl stop member-a")
    wait_for_a_fire()
    box.sh("systemctl stop member-b")

    assert "maintenance" in box.sh("ngn --root /srv/a status || true")
    query = "SELECT scheduled_for FROM ngn_fires WHERE key = 'shared' AND status = 'success'"
    succeeded = box.sh(f'sqlite3 /srv/fleet.sqlite "{query}"').split()
    ran = box.sh("cat /srv/test/fleet").split()
    assert len(ran) == len(set(ran))
    assert set(sorted(ran)[:-1]) <= set(succeeded) <= set(ran)  # the last may not have ended
    assert_no_traceback(box)

    box.sh(f"{APT} remove ngnd && test ! -e {OLD_CODE} && test ! -e /usr/lib/ngnd")


@ON_DEBIAN_12
def test_an_upgrade_with_broken_settings_keeps_runs_and_says_what_to_do(old_box, deb):
    box = old_box
    held = box.hold("held")
    # Without its defaults, tasks could run as another user, so the new scheduler must not start.
    box.write("/etc/ngn.yaml", f"{SETTINGS}defaults: {{timeout: soon}}\n", mode=0o640)
    box.sh("touch /srv/test/deliver")
    box.host.apt([deb])

    box.wait_until("test -s /srv/test/alerts")
    status = box.run("ngn status")
    assert status.returncode != 0 and "/etc/ngn.yaml:4" in status.stdout + status.stderr

    box.write("/etc/ngn.yaml", f"{SETTINGS}max_running: many\n", mode=0o640)
    box.wait_until("systemctl is-active ngnd")
    assert "the other settings are in use" in box.sh("! ngn status")
    box.assert_ends_as_released(held)
    assert_no_traceback(box)


@pytest.mark.skipif(not SOAK, reason="it downloads and installs all of Debian 13")
def test_an_upgrade_from_debian_12_to_13_keeps_runs_and_state(boot, deb):
    host = boot(testbed.Box, "bookworm", [release.package()])
    box = Service(host, timeout_s=120, poll_interval_s=0.3)
    box.sh("mkdir -m 777 /srv/test")
    box.write("state.py", KEEPS_STATE)
    box.trigger("state")
    held = box.hold("held")
    box.define_pulse()

    host.put(deb, "/var/tmp")
    upgrade = f"""sed -i s/bookworm/trixie/ /etc/apt/sources.list && {APT} update &&
        {APT} --no-install-recommends full-upgrade /var/tmp/{deb.name}"""
    host.sh(upgrade, online=True, timeout=1800)

    assert box.sh("cat /etc/debian_version").startswith("13")
    assert box.rows("SELECT version FROM daemon") == [{"version": ngnd.__version__}]
    box.assert_ends_as_released(held)
    assert result(box, box.trigger("state")) == [0, [2, 3], "[0, 1]"]
    assert_each_pulse_ran_or_was_skipped(box, but_for="spawn")
    host.down()
