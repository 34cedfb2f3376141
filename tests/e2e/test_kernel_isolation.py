"""Isolation and fair shares, on Debian's own kernels and with every cgroup controller."""

import statistics

import pytest

from tests.support import SOAK

soak_only = pytest.mark.skipif(not SOAK, reason="only in a soak")

SECRET = "s3cret-77c0e4b2"

# Each child writes to memory of its own, and stays smaller than the neighbour.
HOG = """
import os, signal

for _ in range(400):
    reader, writer = os.pipe()
    if not os.fork():
        held = b"x" * 3_000_000
        os.write(writer, b".")
        signal.pause()
    os.read(reader, 1)
    os.close(reader), os.close(writer)
signal.pause()
"""
HOLDS_60_MB = (
    "import signal; held = b'x' * 60_000_000; print('holding', flush=True); signal.pause()"
)
SPIN = "while :; do :; done"


def pinned(processor_mask, script):
    return ["taskset", str(processor_mask), "sh", "-c", script]


def run_together(vm, *keys):
    """Trigger tasks from one shell, since every command is slow here."""
    vm.sh(f"ngn reload; for key in {' '.join(keys)}; do ngn trigger $key; done")


def test_jobs_are_kept_apart_and_a_crash_reveals_no_secret(vm):
    vm.write("/etc/ngn.d/token", SECRET, mode=0o600)
    vm.write("/etc/sudoers.d/ngn", "ngn ALL=(root) NOPASSWD: /usr/bin/whoami\n", mode=0o440)
    secrets = {"TOKEN": "/etc/ngn.d/token"}
    look = """until pgrep -x sleep > /dev/null; do :; done
        ps axeww; cat /proc/[0-9]*/environ 2>/dev/null | tr '\\0' '\\n' || true
        cd $(mktemp -d); mkdir a b; touch a/file; ln a/file b/link; echo linked"""
    vm.define("holder", command=["sleep", "600"], secrets=secrets)
    vm.define("plain", command=f"{look}; sudo -n whoami")
    vm.define("boxed", after="plain", command=look, sandbox="system")
    vm.define("crashes", command="kill -SEGV $$", secrets=secrets)
    vm.define("dumps", after="boxed", command="kill -SEGV $$")
    run_together(vm, "holder", "crashes", "plain")

    for key, last_line in (("plain", "root"), ("boxed", "linked")):
        seen = vm.logs(vm.wait_runs(key)[0])
        assert seen[-1] == last_line
        assert any("sleep 600" in line for line in seen)
    assert vm.wait_runs("crashes")[0]["signal"] == 11
    vm.wait_until("journalctl -a -o export -t systemd-coredump | grep -a NGN_TASK=dumps")
    assert vm.run(f"journalctl -a -o export | grep -ac {SECRET}").stdout == "0\n"


def test_shares_follow_runs_and_their_weights_and_not_their_processes(vm):
    # The first processor has a service and a job with `nice`; the second has two plain jobs.
    vm.sh(f"systemd-run -u busy -p PartOf=ngn.slice taskset 1 sh -c '{SPIN}'")
    many = f"for n in $(seq 20); do {SPIN} & done; wait"
    vm.define("meek", command=pinned(1, SPIN), nice=19, limits={"io_weight": 10})
    vm.define("single", command=pinned(2, SPIN))
    vm.define("many", command=pinned(2, many))
    run_together(vm, "meek", "single", "many")
    vm.wait_until("test $(pgrep -cf '^sh -c (while|for)') = 24")

    cgroups = "system.slice/busy.service ngn-meek-* ngn.slice/ngn-single-* ngn.slice/ngn-many-*"
    usage = f"for each in {cgroups}; do grep usage_usec $each/cpu.stat; done"
    samples = list(map(int, vm.sh(f"cd /sys/fs/cgroup; {usage}; sleep 4; {usage}").split()[1::2]))
    busy, meek, single, many = (samples[index + 4] - samples[index] for index in range(4))
    assert meek < 0.1 * busy
    assert single > 0.5 * many
    weights = vm.sh("cd /sys/fs/cgroup; cat ngn-meek-*/io.weight system.slice/io.weight")
    assert weights.splitlines() == ["default 10", "default 100"]

    vm.sh("systemctl stop ngn.slice")
    assert vm.wait_runs("meek")[0]["reason"] == "killed"


def test_the_slices_memory_limit_holds_every_job_and_is_named(vm):
    hog = "dd if=/dev/zero of=/dev/null bs=200M count=1"
    vm.define("hog", command=hog, limits={"memory": "1G"}, nice=5)
    vm.sh("systemctl set-property --runtime ngn.slice MemoryMax=100M")
    try:
        run = vm.trigger("hog")
    finally:
        vm.sh("rm -r /run/systemd/system.control/ngn.slice.d; systemctl daemon-reload")
    assert (run["reason"], run["detail"]) == ("oom", "ngn.slice went over its memory limit of 100M")


@soak_only
def test_a_job_of_many_busy_processes_does_not_delay_its_neighbour(vm):
    vm.define("neighbour", every="5s", command="date +%s%3N")
    # They all wait for a line, so that the first do not slow the forking of the rest.
    spinners = f"""mkfifo /srv/test/go; exec 3<> /srv/test/go
        for n in $(seq 200); do (read line <&3; {SPIN}) & done
        seq 200 >&3; date +%s%3N; wait"""
    vm.define("greedy", command=spinners, shell="/bin/sh")
    greedy = vm.start("greedy")
    since = int(vm.wait(lambda: vm.logs(greedy), "the spinners")[0])

    where = f"status = 'success' AND scheduled_for > {since}"
    vm.sh("sleep 15")  # polling would itself delay the neighbour
    runs = vm.wait_runs("neighbour", where, count=3)[:3]
    delays_ms = [int(vm.logs(run)[0]) - run["scheduled_for"] for run in runs]
    print(delays_ms)
    assert statistics.median(delays_ms) < 1000
    assert vm.runs("neighbour", "status = 'skipped'") == []


@soak_only
def test_the_greediest_job_goes_first_when_the_host_runs_out_of_memory(vm):
    vm.define("neighbour", command=["python3", "-c", HOLDS_60_MB])
    vm.define("hog", command=["python3", "-c", HOG])
    neighbour = vm.start("neighbour")
    vm.wait(lambda: vm.logs(neighbour), "the neighbour's memory")
    daemon = vm.daemon_pid()

    run = vm.trigger("hog")
    assert (run["reason"], run["detail"]) == ("oom", "the host ran out of memory")
    assert vm.runs("neighbour")[0]["status"] == "running"
    assert vm.daemon_pid() == daemon
    protection = (
        "cat /proc/$(pgrep -o ngn-supervisor)/oom_score_adj /sys/fs/cgroup/ngnd.*/memory.min"
    )
    assert vm.sh(protection).split() == ["-500", str(96 << 20)]
