"""The Debian package: its contents, and its life from install to purge."""

import json
import shutil
import subprocess

import pytest

from tests.support import need, testbed
from tests.support.images import CHECKOUT
from tests.support.service import DEFINITIONS, HISTORY, Service

APT = "DEBIAN_FRONTEND=noninteractive apt-get -qq -y"

KEEPS_DATA = """
timing = "@manual"

def task(ctx):
    ctx.sqlite.execute("CREATE TABLE precious (value)")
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


def test_an_upgrade_leaves_a_run_alive(own_box, deb):
    held, before = own_box.hold("held"), own_box.daemon_pid()
    own_box.host.apt([deb])  # dpkg treats a reinstall as an upgrade

    assert own_box.daemon_pid() not in (0, before)
    own_box.assert_ends_as_released(held)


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
    assert box.run("ls /usr/lib/python3/dist-packages/ngnd").returncode != 0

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
    box.sh("ls /usr/lib/python3/dist-packages/ngnd/core/__pycache__/task.*.pyc")

    box.sh("id postgres || useradd -r postgres; cp /usr/share/doc/ngnd/examples/ngn.d/* /etc/ngn.d")
    report = box.ngn("check", "/etc/ngn.d")  # by name, as the box cannot enforce `cpu`
    assert (len(report["tasks"]), report["errors"]) == (3, [])


def test_lintian_has_nothing_to_say(deb):
    need(shutil.which("lintian"), "lintian is not installed")
    lint = ["lintian", "--allow-root", "--fail-on=error,warning", "--tag-display-limit=0", deb]
    done = subprocess.run(lint, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")
