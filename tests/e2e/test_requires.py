"""`requires` and the wait for the network, against real units, mounts and reboots."""

import time

import pytest

from tests.support import SOAK

TRACE = "/srv/test/trace"
UNITS = "/etc/systemd/system"
REMOVE_UNITS = f"""systemctl stop 'test-*'; umount -q /srv/test/*nas
rm -f {UNITS}/test-* {UNITS}/*.wants/test-*; systemctl daemon-reload"""


def add_unit(host, name, start, *, stop="true", before="", wanted_by="multi-user.target"):
    """A unit that becomes active once the file /srv/test/NAME exists, which it uses up."""
    gate = f"until rm /srv/test/{name} 2>/dev/null; do sleep 0.5; done"
    unit = f"""
        [Unit]
        Before={before}
        [Service]
        Type=oneshot
        RemainAfterExit=yes
        ExecStart=sh -c '{gate}; {start}'
        ExecStop=sh -c '{stop}'
        [Install]
        WantedBy={wanted_by}
        """
    host.write(f"{UNITS}/test-{name}.service", unit)
    host.sh(f"systemctl -q enable test-{name}; touch {TRACE}; chmod 666 {TRACE}")


def wait_for_detail(host, key, detail):
    return host.wait_runs(key, f"status = 'pending' AND detail = '{detail}'")[0]


@pytest.fixture
def host(box):
    yield box
    box.sh(REMOVE_UNITS)


def test_a_fire_waits_for_a_unit_and_a_mount_through_a_restart_and_starts_neither(host):
    nas = "/srv/test/my-größte nas"
    add_unit(host, "db", "true")
    host.define("job", command="ls; sleep 600", cwd=nas, requires=["test-db", nas])
    host.sh(f"mkdir '{nas}'; ngn reload; ngn trigger job")
    no_mount = f"{nas} is not a mount point"
    wait_for_detail(host, "job", f"waiting: test-db.service is not active (inactive); {no_mount}")
    host.sh("systemctl restart ngnd; touch /srv/test/db; systemctl start test-db")
    wait_for_detail(host, "job", f"waiting: {no_mount}")
    host.sh(f"mkdir /srv/test/disk; touch /srv/test/disk/here; mount --bind /srv/test/disk '{nas}'")

    [run] = host.wait_runs("job", "status = 'running'")
    assert host.wait(lambda: host.logs(run), "its output") == ["here"]
    mount_unit = host.sh(f"systemd-escape --path --suffix=mount '{nas}'")
    for unit in ("test-db.service", mount_unit):
        assert run["unit"] in host.sh(f"systemctl show --value -p Before '{unit}'")
    host.sh("ngn kill job")


def test_a_fire_that_lacks_a_unit_fails_and_names_it(host):
    host.define("job", command="true", requires=["dbus", "postgress"], wait="1s")
    run = host.trigger("job")
    assert (run["status"], run["reason"]) == ("failure", "spawn")
    assert run["detail"] == "postgress.service does not exist, after 1s"
    assert "postgress.service does not exist" in host.run("ngn status").stdout


def test_a_catch_up_fire_waits_for_the_network(host):
    online = "network-online.target"
    add_unit(host, "network", f"echo online >> {TRACE}", before=online, wanted_by=online)
    command = f"echo job >> {TRACE}"
    host.define("job", every="3s", grace="0s", catch_up="last", command=command)
    host.sh(f"ngn reload; systemctl stop ngnd {online}; sleep 5.5; : > {TRACE}")
    host.sh("systemctl start ngnd")
    wait_for_detail(host, "job", f"waiting for {online}")
    host.sh("touch /srv/test/network")
    assert host.wait_until(f"grep -q job {TRACE} && cat {TRACE}").split()[:2] == ["online", "job"]


@pytest.mark.skipif(not SOAK, reason="reboots the VM twice")
def test_after_a_reboot_a_missed_backup_waits_for_its_database_and_mount_and_runs_once(vm):
    nas, online = "/srv/test/nas", "network-online.target"
    add_unit(vm, "db", f"echo db up >> {TRACE}", stop=f"echo db down >> {TRACE}")
    add_unit(vm, "mount", f"mount -t tmpfs none {nas}; echo mounted >> {TRACE}")
    add_unit(vm, "network", f"echo online >> {TRACE}", before=online, wanted_by=online)
    vm.sh(f"mkdir {nas}")
    # systemd also sends TERM to processes that start while it is signalling the others.
    stop = f'trap "" TERM; sleep 5; mountpoint -q {nas} && echo backup stopped >> {TRACE}; exit 1'
    command = f"trap '{stop}' TERM; echo backup >> {TRACE}; sleep 9000 & wait"
    # The clock is right again after the reboot, as if the host had been off for two hours.
    vm.sh("systemctl stop ngnd; date -s '2 hours ago'; systemctl start ngnd")
    schedule = vm.sh("date -u -d '1 hour' '+%-M %-H * * *'")
    fields = {"catch_up": "last", "requires": ["test-db", nas], "kill_after": "1m"}
    vm.define("backup", schedule=schedule, command=command, **fields)
    vm.define("boot", schedule="@reboot", command=f"echo boot >> {TRACE}")
    try:
        vm.sh("ngn reload")
        vm.host.reboot(until_booted=False)
        vm.wait_until("systemctl is-active ngnd")
        wait_for_detail(vm, "boot", f"waiting for {online}")
        vm.sh("touch /srv/test/network")
        vm.wait_runs("boot")
        no_mount = f"{nas} is not a mount point"
        no_database = "test-db.service is not active (activating)"
        wait_for_detail(vm, "backup", f"waiting: {no_database}; {no_mount}")
        vm.sh("touch /srv/test/db")
        wait_for_detail(vm, "backup", f"waiting: {no_mount}")
        vm.sh("touch /srv/test/mount")
        vm.wait_until(f"grep -q backup {TRACE}")
        vm.sh("ngn pause boot")
        vm.host.reboot(until_booted=False)
        vm.wait_until("systemctl is-active ngnd")

        expected = ["online", "boot", "db up", "mounted", "backup", "backup stopped", "db down"]
        assert vm.sh(f"cat {TRACE}").splitlines() == expected
        [run] = vm.wait_runs("backup")
        assert (run["trigger"], run["reason"], vm.runs("backup")) == ("catch_up", "killed", [run])
    finally:
        vm.sh(f"{REMOVE_UNITS}; systemctl stop ngnd; date -s @{int(time.time())}")
