"""`sandbox.syscalls`, and secrets as files, in a project with the real bubblewrap and kernel."""

import hashlib
import importlib.util
import json
import os
import random
import subprocess

import pytest

from ngnd.core.syscalls import resolve_filter
from ngnd.sources.host_lookups import HostLookups
from tests.support import need
from tests.support.tasks import run_task

BINARY_SECRET = b"\xef\xbb\xbf\0\xffhunter2-swordfish\r\n\n"


@pytest.fixture
def run(project):
    need(importlib.util.find_spec("seccomp"), "filters take python3-seccomp")
    project.start()

    def run(**fields):
        project.write("tasks/job.yaml", json.dumps({"schedule": "@manual", **fields}))
        row = project.trigger("job")
        return row | {"log": "\n".join(project.logs(row["id"]))}

    return run


@pytest.mark.parametrize(
    "syscalls", ["~@chown", "~fchownat chown", ["@system-service", "~@privileged @resources"]]
)
def test_a_filtered_call_is_refused_and_named(run, syscalls):
    command = "touch /tmp/file; echo started; chown $(id -u) /tmp/file"
    assert run(command=command, sandbox="strict")["status"] == "success"
    row = run(command=command, sandbox={"syscalls": syscalls})
    assert (row["reason"], row["exit_code"]) == ("exit", 1), row
    assert row["detail"].endswith("; sandbox.syscalls refused fchownat")
    assert "started" in row["log"] and "Operation not permitted" in row["log"]
    assert row["log"].count("sandbox.syscalls refused the system call fchownat") == 1


def test_a_filter_changes_nothing_else_about_the_job(run):
    # Bash drops an OLDPWD that it cannot see, and only a filter makes ngnd's own folder visible.
    variables = "env | grep -v -e NGN_ -e OLDPWD | sort | cksum; echo LC_CTYPE=$LC_CTYPE"
    command = f"{variables}; ls /proc/self/fd; trap -p; cat"  # trap lists the ignored signals
    fields = {"command": command, "env": {"LANG": "C", "LC_ALL": "", "A": "é\n"}, "stdin": "in"}
    plain = run(sandbox="strict", **fields)
    filtered = run(sandbox={"syscalls": "~@network-io @mount"}, **fields)
    assert (filtered["status"], plain["status"]) == ("success", "success")
    lines = [line for line in filtered["log"].split("\n") if "refused" not in line]
    assert lines == plain["log"].split("\n")


def test_a_missing_program_is_named_under_a_filter(run):
    row = run(command=["no-such-program"], sandbox={"syscalls": "@system-service"})
    assert (row["reason"], row["detail"]) == ("spawn", "no-such-program: No such file or directory")


def test_each_step_has_the_filter_and_a_job_that_keeps_trying_can_be_stopped(run):
    insist = "import os\nwhile True:\n try: os.chroot('/')\n except OSError: pass"
    steps = [
        {"name": "one", "command": "sync", "allow_failure": True},
        {"name": "two", "command": ["/usr/bin/python3", "-c", insist], "timeout": "2s"},
    ]
    row = run(steps=steps, sandbox={"syscalls": "~chroot sync"})
    assert row["reason"] == "timeout" and "system call sync" in row["log"]
    assert "system call sync" not in row["detail"]


def test_a_python_task_has_its_filter_and_its_file_secret(project, run):
    secret = project.write("key", "hunter2-swordfish\n")
    code = f"""
        import os
        ngn = {{
            "sandbox": {{"syscalls": "@system-service"}},
            "secrets": {{"KEY": {{"path": "{secret}", "as": "file"}}}},
        }}
        def task(ctx):
            key = open(os.environ["KEY"]).read().strip()
            print(os.environ["KEY"], key)
            try:
                ctx.kv.set("key", key)
            except ValueError:
                os.chroot("/")
        """
    row = run_task(project, code)
    assert "/ngn-secrets/KEY ***" in row["log"], row
    assert row["detail"].endswith("sandbox.syscalls refused chroot"), row


@pytest.mark.parametrize("sandbox", ["none", "system", "strict"])
def test_a_file_secret_is_an_exact_read_only_copy_that_the_host_cannot_see(project, run, sandbox):
    need(sandbox != "none" or os.geteuid() == 0, "without a sandbox it takes root")
    secret = project.write("key", "")
    secret.write_bytes(BINARY_SECRET)
    command = (
        'echo "$KEY"; sha256sum <"$KEY" | cut -d" " -f1; stat -c %a "$KEY";'
        'if (echo >> "$KEY" || touch "$KEY.new") 2>/dev/null; then exit 1; fi; cat "$KEY"'
    )
    row = run(command=command, sandbox=sandbox, secrets={"KEY": {"path": "key", "as": "file"}})
    path, digest, mode, *printed = row["log"].split("\n")
    expected = hashlib.sha256(BINARY_SECRET).hexdigest()
    assert (row["status"], digest, mode) == ("success", expected, "400"), row
    assert "***" in printed[0] and "hunter2" not in row["log"]
    assert not os.path.exists(path)


def test_a_step_decides_how_it_gets_a_secret_that_it_names(project, run):
    project.write("key", "hunter2-swordfish")
    report = 'if test -f "$KEY"; then echo file; else echo value; fi'
    steps = [
        {"name": "inherits", "command": report},
        {"name": "overrides", "command": report, "secrets": {"KEY": "key"}},
    ]
    row = run(steps=steps, sandbox="system", secrets={"KEY": {"path": "key", "as": "file"}})
    assert row["log"].split() == ["file", "value"]


@pytest.mark.parametrize("seed", range(3))
def test_lines_are_merged_as_systemd_merges_them(tmp_path, seed):
    """`systemd-analyze security` says which groups a unit's merged filter lets through."""
    groups, chance = HostLookups().syscall_groups(), random.Random(seed)
    judged = ["@clock", "@cpu-emulation", "@debug", "@module", "@mount", "@reboot", "@swap"]
    for _ in range(4):
        lines = [
            chance.choice(["", "~"]) + " ".join(chance.sample([*judged, "@privileged"], 3))
            for _ in range(chance.randint(1, 4))
        ]
        unit = tmp_path / "job.service"
        settings = [f"SystemCallFilter={line}" for line in lines]
        unit.write_text("\n".join(["[Service]", "ExecStart=/bin/true", *settings]))
        argv = ["systemd-analyze", "security", "--offline=true", "--json=short", unit]
        report = json.loads(subprocess.run(argv, capture_output=True).stdout)
        theirs = {item["name"]: item["set"] for item in report}
        found = resolve_filter(lines, groups)
        if not found.calls:
            continue  # systemd takes an empty list for no filter
        for group in judged:
            listed = groups[group] & set(found.calls)
            is_refused = not listed if found.is_allow_list else listed == groups[group]
            assert theirs[f"SystemCallFilter=~{group}"] == is_refused, (lines, group)
