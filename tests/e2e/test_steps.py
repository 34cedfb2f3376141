"""Steps, `finally` and `ngn shell` under the installed service."""

import pytest

from tests.support import testbed
from tests.support.images import CHECKOUT
from tests.support.service import Service
from tests.support.terminals import Running

TRACE = "/srv/test/trace"
REPORT = {"finally": f'sleep 0.3; echo "$NGN_TASK $NGN_STATUS $NGN_REASON" >> {TRACE}'}


def waits_for(name):
    """A step that leaves a trace, and goes on until a file of its name appears."""
    wait = f"exec 3<> <(:); until test -e /srv/test/{name}; do read -t 0.1 -u 3 || :; done"
    return {"name": name, "command": f"echo {name} >> {TRACE}; {wait}; echo {name}"}


def trace(host):
    return host.sh(f"touch {TRACE}; chmod 666 {TRACE}; cat {TRACE}").splitlines()


def test_each_step_has_its_own_user_and_secrets_in_one_scope(box):
    box.write("/etc/test-key", "hunter2-swordfish", mode=0o600)
    report = "echo $(id -un) $(id -gn) $HOME $PWD ${KEY-none}; cat /proc/self/cgroup | grep ^0::"
    steps = [
        {"name": "low", "command": report, "user": "daemon", "secrets": {"KEY": "/etc/test-key"}},
        {"name": "root", "command": f"cat /etc/test-key; echo; {report}", "user": "root"},
        {"name": "task", "command": report},
    ]
    box.define("job", steps=steps, user="nobody", group="adm")
    run = box.trigger("job")

    lines = box.logs(run)
    assert [line for line in lines if not line.startswith("0::")] == [
        "daemon daemon /usr/sbin /usr/sbin ***",
        "***",
        "root root /root /root none",
        "nobody adm /nonexistent / none",
    ]
    assert [line.split("/")[-2] for line in lines if line.startswith("0::")] == [run["unit"]] * 3
    assert [entry["MESSAGE"] for entry in box.journal("NGN_STEP=root")] == lines[2:5]


def test_finally_follows_a_stop_of_the_scope(box):
    box.define("job", steps=[waits_for("one"), waits_for("two")], **REPORT)
    run = box.start("job")
    box.wait(lambda: trace(box), "the first step")
    box.sh("systemctl stop ngn.slice")
    assert trace(box) == ["one", "job failure killed"]
    assert box.ended(run)["reason"] == "killed"


def test_finally_follows_the_kernels_oom_kill_and_a_shutdown(vm):
    hog = {"name": "hog", "command": ["python3", "-c", "b'x' * 400_000_000"], "allow_failure": True}
    vm.define("hog", steps=[hog, waits_for("never")], limits={"memory": "50M"}, **REPORT)
    vm.define("held", steps=[waits_for("one"), waits_for("two")], **REPORT)
    run = vm.trigger("hog")
    statuses = [step["status"] for step in vm.ngn("show", run["id"])["steps"]]
    assert (run["reason"], statuses) == ("oom", ["failure", "skipped", "success"])

    run = vm.start("held")
    vm.wait(lambda: "one" in trace(vm), "the first step")
    vm.host.reboot()
    assert vm.ended(run)["reason"] == "killed"
    assert trace(vm) == ["hog failure oom", "one", "held failure killed"]


def test_no_step_runs_twice_and_the_lock_holds_through_crashes_and_an_upgrade(box, deb):
    names = ["one", "two", "three", "four"]
    steps = [waits_for(name) | {"output": name.upper()} for name in names]
    box.define("job", steps=steps, exclusive="db", **{"finally": "echo $ONE $TWO $THREE $FOUR"})
    box.define("rival", command=f"echo rival >> {TRACE}", exclusive="db")
    run = box.start("job")

    def assert_running(name):
        box.wait(lambda: name in trace(box), f"step {name}")
        box.wait_until("ngn reload")
        assert box.trigger("rival")["skip_reason"] == 'lock "db" is held'

    assert_running("one")
    box.sh("systemctl kill -s KILL ngnd")  # during a step
    assert_running("one")
    box.sh("systemctl kill -s STOP ngnd; touch /srv/test/one")  # across the change of steps
    box.wait(lambda: "two" in trace(box), "the next step, with no daemon")
    box.sh("systemctl kill -s KILL ngnd")
    assert_running("two")
    before = box.daemon_pid()
    box.host.apt([deb])  # during a step
    assert_running("two")
    assert box.daemon_pid() != before
    box.sh("systemctl stop ngnd; touch /srv/test/two")  # and with two changes of steps meanwhile
    box.host.apt([deb])
    box.sh("touch /srv/test/three; systemctl start ngnd")
    assert_running("four")
    box.sh("touch /srv/test/four")

    assert box.ended(run)["status"] == "success"
    assert (trace(box), box.logs(run)) == (names, [*names, "one two three four"])
    assert [step["status"] for step in box.ngn("show", run["id"])["steps"]] == ["success"] * 5
    assert (len(box.runs("job")), box.trigger("rival")["status"]) == (1, "success")


@pytest.mark.parametrize("sandbox", ["none", "strict"])
def test_shell_reproduces_what_works_in_my_shell(box, sandbox):
    box.write("/srv/test/bin/report", "#!/bin/sh\necho it works", mode=0o755)
    box.define("job", command="report", sandbox=sandbox, limits={"open_files": 77})
    my_shell = "export PATH=/srv/test/bin:$PATH;"
    assert box.sh(f"{my_shell} report") == "it works"
    assert box.trigger("job")["exit_code"] == 127

    argv = box.host.argv(f"{my_shell} exec ngn shell job")
    with Running(argv, columns=100) as terminal:
        terminal.expect("(ngn job) ngn:")
        terminal.type("report; echo status=$? files=$(ulimit -n) >/dev/stdout\n")
        terminal.expect("status=127 files=77")
        (scope,) = box.wait(lambda: len(box.scopes()) == 1 and box.scopes(), "only its own scope")
        assert scope.startswith("ngn-job-shell-")
        terminal.type("sh -c 'echo as$((1))leep; exec sleep 600'\n")
        terminal.expect("as1leep")
        terminal.type("\x03")
        terminal.expect("^C")
        terminal.type("exit 4\n")
        assert terminal.finish() == 4
    assert "report: command not found" in terminal.text and "no job control" not in terminal.text
    box.wait(lambda: box.scopes() == [], "the scope to go")
    assert len(box.runs("job")) == 1


EXAMPLE = "ngn.d/shop-backup.yaml"
SET_UP_SHOP = """set -e; cd /
pg_ctlcluster 15 main status >/dev/null || pg_ctlcluster 15 main start
sudo -u postgres createdb shop
sudo -u postgres psql -q shop -c "CREATE TABLE orders AS SELECT generate_series(1, 1000) AS id"
install -d -o postgres /srv/nas; mount --bind /srv/nas /srv/nas; install -d -o ngn /srv/nas/repo
echo correct-horse-battery > /etc/restic-password; chmod 600 /etc/restic-password
sudo -u ngn RESTIC_PASSWORD=correct-horse-battery restic -q --no-cache -r /srv/nas/repo init
"""
FAILS_FIRST_UPLOAD = """#!/bin/sh
if test "$1 $NGN_ATTEMPT" = "backup 1"; then echo "the network is down" >&2; exit 1; fi
exec /usr/bin/restic "$@"
"""
RESTORE = """set -e; cd /; rm /srv/nas/*.dump
restic -q --no-cache -r /srv/nas/repo -p /etc/restic-password restore latest --target /tmp/restored
chmod -R a+rX /tmp/restored; sudo -u postgres createdb restored
sudo -u postgres pg_restore -d restored /tmp/restored/srv/nas/shop-2020-01-31.dump
sudo -u postgres psql -At restored -c "SELECT sum(id) FROM orders"
"""


def test_the_manual_has_the_packages_example():
    example = (CHECKOUT / "packaging/examples" / EXAMPLE).read_text()
    without_comments = example[example.index("schedule:") :]
    assert f"{without_comments}```" in (CHECKOUT / "man/ngn-steps.7.md").read_text()


def test_the_example_backs_up_postgresql_with_restic_and_the_backup_restores(boot, deb):
    box = Service(boot(testbed.Box, extra=[deb, "postgresql-15", "restic"]))
    box.sh(SET_UP_SHOP)
    box.write("/usr/local/bin/restic", FAILS_FIRST_UPLOAD, mode=0o755)
    box.sh(f"cp /usr/share/doc/ngnd/examples/{EXAMPLE} /etc/ngn.d; ngn reload")
    box.sh("ngn trigger shop-backup --for 2020-01-31 --wait")

    attempts = [box.ngn("show", run["id"])["steps"] for run in box.runs("shop-backup")]
    assert [[step["status"] for step in steps] for steps in attempts] == [
        ["success", "failure", "success"],
        ["skipped", "success", "success"],
    ]
    assert box.sh(RESTORE) == "500500"
    box.host.down()
