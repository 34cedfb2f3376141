"""Private accounts, secrets as files and filters of system calls, under the installed service."""

import json

from tests.e2e.test_user import dev  # noqa: F401

FILE_SECRET = {"KEY": {"path": "/etc/test-key", "as": "file"}}
HOLD = "until test -e /srv/test/release; do sleep 0.1; done"


def test_two_private_tasks_cannot_read_or_signal_each_other(box):
    box.write("/etc/test-key", "hunter2-swordfish", mode=0o600)
    command = f"echo mine > note; echo $(id -un) $$ $PWD $KEY; {HOLD}; cat note $KEY"
    box.define("Büro/one", user="private", command=command, secrets=FILE_SECRET)
    held = box.start("Büro/one")
    user, pid, home, key = box.wait(lambda: box.logs(held), "its first line")[0].split()
    assert home == f"/var/lib/ngn-data/{user}" and box.sh(f"ls -A {key.rpartition('/')[0]}") == ""

    tries = [f"cat {home}/note", f"ls {home}", f"kill -0 {pid}", f"cat /proc/{pid}/environ"]
    tries += [f"cat {key}", f"cat /proc/{pid}/root{key}"]
    command = "id -un; " + "; ".join(f"{one} &>/dev/null && echo can {one}" for one in tries)
    box.define("other/one", user="private", command=f"{command} || true")
    other = box.trigger("other/one")
    [other_user] = box.logs(other)
    assert other["status"] == "success" and other_user != user
    assert int(box.sh(f"id -u {user}")) < 1000 and box.sh(f"id -Gn {user}") == user

    box.sh("touch /srv/test/release; systemctl restart ngnd")
    assert box.logs(box.ended(held))[1:] == ["mine", "***"]
    box.define("Büro/one", user="private", command="cat note", sandbox="strict", cwd="~")
    assert box.logs(box.trigger("Büro/one")) == ["mine"]


def test_a_private_account_is_made_by_its_first_use_and_not_by_a_check(box):
    accounts = "grep -c ^ngn-fresh /etc/passwd || true"
    steps = [{"name": "own", "user": "private", "command": "id -un"}]
    box.define("fresh_step", steps=[*steps, {"name": "shared", "command": "id -un"}])
    box.define("fresh_sh", user="private", command="true", secrets=FILE_SECRET)
    box.write("/etc/test-key", "hunter2", mode=0o600)
    assert box.sh(f"ngn check >/dev/null && ngn reload >/dev/null; {accounts}") == "0"
    own, shared = box.logs(box.trigger("fresh_step"))
    assert (own[:15], shared) == ("ngn-fresh_step-", "ngn")
    said = box.sh("ngn shell fresh_sh -- sh -c 'id -un; cat $KEY'").split()
    assert (said[0][:13], said[1]) == ("ngn-fresh_sh-", "hunter2")
    watching = {"watch": "/srv/test/*.in", "user": "private", "command": "true"}
    box.write("fresh_w.yaml", json.dumps(watching))
    box.wait(lambda: box.sh(accounts) == "3", "the watcher's account")
    box.sh("touch /srv/test/a.in")
    assert box.wait_runs("fresh_w")[0]["status"] == "success"


def test_a_file_secret_costs_a_job_neither_its_setuid_programs_nor_later_mounts(box):
    box.write("/etc/test-key", "hunter2-swordfish", mode=0o600)
    box.write("/srv/test/mount/.keep", "")
    box.sh("install -m 4755 /usr/bin/id /usr/local/bin/test-id")
    command = f"echo ready; {HOLD}; test-id -un; stat -c %U $KEY; ls /srv/test/mount"
    box.define("job", command=command, secrets=FILE_SECRET)
    run = box.start("job")
    box.wait(lambda: box.logs(run), "its first line")
    box.sh("mount -t tmpfs none /srv/test/mount; touch /srv/test/mount/late /srv/test/release")
    lines = box.logs(box.ended(run))
    box.sh("umount /srv/test/mount; rm /usr/local/bin/test-id")
    assert lines == ["ready", "root", "ngn", "late"]


def test_a_filtered_call_is_refused_and_named(box):
    sandbox = {"syscalls": ["@system-service", "~@privileged"]}
    command = "id -u; cat /proc/1/environ || echo init is out of reach; chroot / true"
    for user in ("private", "ngn", "root"):
        box.define("job", user=user, command=command, sandbox=sandbox)
        run = box.trigger("job")
        assert run["detail"].endswith("sandbox.syscalls refused chroot"), box.logs(run)
        assert "init is out of reach" in box.logs(run)
    shell = box.run("ngn shell job -- chroot / true")
    assert "sandbox.syscalls refused the system call chroot" in shell.stderr


def test_a_project_without_root_has_file_secrets_in_a_sandbox_and_its_own_units(dev):  # noqa: F811
    dev.write("key", "hunter2-swordfish")
    task = {"schedule": "@manual", "command": "cat $KEY; echo; echo $KEY"}
    task |= {"secrets": {"KEY": {"path": "key", "as": "file"}}, "wait": "0s"}
    task["requires"] = ["systemd-journald", "mine"]
    dev.write("tasks/job.yaml", json.dumps(task))
    assert "add `sandbox: system`" in dev.sh("ngn check 2>&1 || true")
    dev.write("tasks/job.yaml", json.dumps(task | {"sandbox": "system"}))
    assert "mine.service does not exist" in dev.sh("ngn run:once job 2>&1 || true")
    dev.sh("systemd-run --user -q --unit mine sleep 600")
    assert {"***", "/tmp/ngn-secrets/KEY"} <= set(dev.sh("ngn run:once job").split())
