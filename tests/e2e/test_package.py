"""The Debian package: its contents, and its life from install to purge."""

import json
import re
import shutil
import subprocess
from collections import Counter

import pytest

import ngnd
from tests.support import need, testbed
from tests.support.images import CHECKOUT
from tests.support.service import DEFINITIONS, HISTORY, Service

APT = "DEBIAN_FRONTEND=noninteractive apt-get -qq -y"
NEWER = "999.0.0"

KEEPS_DATA = """
timing = "@manual"

def task(ctx):
    ctx.sqlite.execute("CREATE TABLE precious (value)")
"""

IMPORTS_LATE = """
import os, sys, time

timing = "@manual"

def task(ctx):
    while not os.path.exists("/srv/test/release"):
        time.sleep(0.1)
    return sys.modules[type(ctx.queue("jobs")).__module__].__file__
"""


@pytest.fixture
def own_box(boot, deb, suite):
    host = boot(testbed.Box, suite, [deb])
    host.sh("mkdir -m 777 /srv/test")
    yield Service(host)
    host.down()


def test_the_package_brings_all_it_needs_to_a_bare_host(boot, deb, suite):
    host = boot(testbed.Box, suite, fresh=True)
    assert host.run("command -v python3").returncode != 0
    host.apt([deb])
    box = Service(host)

    assert box.sh("systemctl is-active ngnd; systemctl is-enabled ngnd") == "active\nenabled"
    box.define("hello", schedule="* * * * * *", command="echo hello", timezone="Europe/Berlin")
    box.define("boxed", command="true", sandbox="strict")
    box.wait(lambda: "success" in [run["status"] for run in box.ngn("runs")], "a run")
    box.sh("ngn reload && ngn trigger boxed --wait && ngn status && ngn metrics && ngn doctor")
    host.down()


@pytest.fixture
def newer_deb(deb, tmp_path):
    """The same package as a later release."""
    tree, built = tmp_path / "tree", tmp_path / "ngnd_newer_all.deb"
    subprocess.run(["dpkg-deb", "--raw-extract", deb, tree], check=True)
    (code,) = (tree / "usr/lib/ngnd").iterdir()
    code = code.rename(code.with_name(NEWER))
    (tree / "usr/lib/python3/dist-packages/ngnd.pth").write_text(f"/usr/lib/ngnd/{NEWER}\n")
    for file in (tree / "DEBIAN/control", code / "ngnd/__init__.py"):
        file.write_text(
            re.sub(r'(?m)^(Version: |__version__ = ")[^"\n]+', rf"\g<1>{NEWER}", file.read_text())
        )
    subprocess.run(["dpkg-deb", "-Znone", "--build", tree, built], check=True)
    return built


def test_an_upgrade_leaves_a_run_alive_and_costs_no_fire(own_box, newer_deb):
    box = own_box
    box.define_pulse()
    box.write("data.py", KEEPS_DATA)
    held, before = box.hold("held"), box.daemon_pid()
    box.write("late.py", IMPORTS_LATE)
    late = box.start("late")
    box.wait_runs("pulse")
    box.host.apt([newer_deb])

    assert box.sh("dpkg-query -Wf '${Version}' ngnd") == NEWER
    assert box.daemon_pid() not in (0, before)
    assert box.rows("SELECT version FROM daemon") == [{"version": NEWER}]
    box.assert_ends_as_released(held)
    assert json.loads(box.ended(late)["result"]).startswith(f"/usr/lib/ngnd/{ngnd.__version__}/")
    assert box.trigger("data")["status"] == "success"
    assert_each_pulse_ran_or_was_skipped(box)

    box.sh("rm -r /run/ngn-releases && dpkg-reconfigure ngnd")  # a boot empties /run
    assert box.sh("ls /usr/lib/ngnd") == NEWER


def test_new_time_zone_rules_restart_the_service(own_box):
    held, before = own_box.hold("held"), own_box.daemon_pid()
    own_box.sh("dpkg-trigger --by-package tzdata /usr/share/zoneinfo && dpkg --triggers-only -a")
    assert own_box.daemon_pid() not in (0, before)
    own_box.assert_ends_as_released(held)


def test_the_settings_start_out_private_and_go_if_unused(own_box):
    assert own_box.sh("stat -c '%a %U:%G %s' /etc/ngn.yaml") == "640 root:adm 0"
    own_box.sh(f"ngn status && {APT} purge ngnd && test ! -e /etc/ngn.yaml")


def test_a_fire_that_meets_a_shutdown_is_accounted_for(own_box):
    box = own_box
    box.define_pulse()
    # It holds the shutdown up, with the daemon still there, while several fires come.
    box.define("stubborn", command="trap '' TERM; echo deaf; sleep 600", kill_after="4s")
    stubborn = box.start("stubborn")
    box.wait(lambda: box.logs(stubborn), "the job's first line")
    box.wait_runs("pulse")
    box.host.reboot()

    assert box.ended(stubborn)["reason"] == "killed"
    rows = assert_each_pulse_ran_or_was_skipped(box, but_for="killed")
    assert sum(row["fires"] for row in rows if row["status"] == "skipped") >= 2


def assert_each_pulse_ran_or_was_skipped(box, but_for=None):
    """Holds the history against the job's own record, up to a run that is yet to come."""
    end = box.wait_runs("pulse", f"status = 'success' AND scheduled_for > {box.now()}")[0]
    until = f"scheduled_for <= {end['scheduled_for']}"
    box.wait(lambda: not box.runs("pulse", f"{until} AND ended_at IS NULL"), "earlier rows to end")
    rows = box.runs("pulse", until)
    ran = Counter(map(int, box.sh("cat /srv/test/pulse").split()))
    for row in rows:
        if row["status"] == "failure":
            assert row["reason"] == but_for and ran[row["scheduled_for"]] <= 1, row
        else:
            assert ran[row["scheduled_for"]] == (row["status"] == "success"), row
            assert row["status"] == "success" or row["skip_reason"], row
    first = min(row["scheduled_for"] for row in rows)
    assert sum(row["fires"] for row in rows) == (end["scheduled_for"] - first) // 1000 + 1, rows
    return rows


def test_removal_stops_runs_and_purge_spares_what_is_the_operators(own_box, deb):
    box = own_box
    box.write("/etc/ngn.yaml", "max_running: 9\n")
    box.write("data.py", KEEPS_DATA)
    box.trigger("data")
    box.define_pulse()
    held = box.hold("held")
    files = f"find /etc/ngn.yaml /etc/ngn.d {DEFINITIONS} /var/lib/ngn-data -type f | sort"
    theirs = box.sh(files)
    assert "/var/lib/ngn-data/ngn/" in theirs

    box.sh(f"{APT} remove ngnd")
    assert box.scopes() == []
    assert box.run("pgrep -a -u ngn; pgrep -a ngn").stdout == ""
    assert box.runs("held")[0]["reason"] == "killed"
    assert box.run("ls -d /usr/lib/ngnd /usr/lib/python3/dist-packages/ngnd*").stdout == ""

    box.host.apt([deb])
    assert box.ngn("runs", "held")[0]["id"] == held["id"]

    box.sh(f"{APT} purge ngnd")
    assert box.sh(files) == theirs
    assert box.run(f"ls -d {HISTORY}* /var/lib/ngn/state /run/ngn").stdout == ""
    assert box.sh("find /etc/systemd -name 'ngn*'") == ""


def test_systemd_finds_no_fault_in_the_units(box):
    system = box.run("systemd-analyze verify ngnd.service ngn.slice")
    user = box.run("XDG_RUNTIME_DIR=/srv/test systemd-analyze --user verify ngnd@srv.service")
    for done in (system, user):
        assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_manual_schema_examples_and_byte_code_are_installed(box):
    for source in (CHECKOUT / "man").glob("*.md"):
        name, section = source.stem.rsplit(".", 1)
        assert f'"{name} - ' in box.sh(f"lexgrog $(man -w {section} {name})")
    schema = json.loads(box.sh("cat /usr/share/ngnd/task.schema.json"))
    assert "kill_after" in json.dumps(schema)
    box.sh("bash -c '. /usr/share/bash-completion/completions/ngn && complete -p ngn'")
    box.sh("ls /usr/lib/ngnd/*/ngnd/core/__pycache__/task.*.pyc")

    box.sh("id postgres || useradd -r postgres; cp /usr/share/doc/ngnd/examples/ngn.d/* /etc/ngn.d")
    report = box.ngn("check", "/etc/ngn.d")  # by name, as the box cannot enforce `cpu`
    assert (len(report["tasks"]), report["errors"]) == (4, [])


def test_lintian_has_nothing_to_say(deb):
    need(shutil.which("lintian"), "lintian is not installed")
    lint = ["lintian", "--allow-root", "--fail-on=error,warning", "--tag-display-limit=0", deb]
    done = subprocess.run(lint, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")
