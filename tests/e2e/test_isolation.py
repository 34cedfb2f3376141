"""Jobs are kept apart from each other, and none of a job's processes gets away."""

import pytest

from tests.support import SOAK, testbed
from tests.support.service import Service

SECRET = "s3cret-5be1d0aa"

KEYS = """
import ctypes, sys

keyutils = ctypes.CDLL("libkeyutils.so.1")
SESSION = -3
if sys.argv[1] == "add":
    assert keyutils.add_key(b"user", b"sample", b"value", 5, SESSION) > 0
print("found" if keyutils.keyctl_search(SESSION, b"user", b"sample", 0) > 0 else "absent")
"""

# Each opens a PAM session, and the first four have their processes moved to a scope of logind's.
SESSION_OPENERS = {
    "su": "su app -c '{}'",
    "su-login": "su - app -c '{}'",
    "su-pty": "su --pty app -c '{}'",
    "runuser-login": "runuser -l app -c '{}'",
    "runuser": "runuser -u app -- sh -c '{}'",
    "sudo-login": "sudo -iu app sh -c '{}'",
}
STUBBORN = 'trap "" TERM HUP; setsid sleep 600 >/dev/null 2>&1 & sleep 601'
LEAVES_A_CHILD = 'trap "" HUP; setsid sleep 600 >/dev/null 2>&1 & sleep 0.2'


def sleepers(host):
    return host.run("pgrep -x sleep").stdout.split()


@pytest.fixture
def app(box):
    box.sh("id app || useradd -m app")
    yield
    box.run("loginctl terminate-user app")


def define_for_each_opener(box, prefix, script, **fields):
    keys = []
    for name, opener in SESSION_OPENERS.items():
        keys.append(f"{prefix}/{name}")
        box.define(keys[-1], command=opener.format(script), user="root", kill_after="1s", **fields)
    return keys


def trigger_all(box, keys):
    box.sh(f"ngn reload; for key in {' '.join(keys)}; do ngn trigger $key; done")


def endings(box, keys):
    return {box.wait_runs(key)[0]["reason"] for key in keys}


# Separation


def test_a_task_cannot_read_the_secrets_of_another_of_the_shared_account(box):
    box.write("/etc/ngn.d/token", SECRET, mode=0o600)
    secrets = {"TOKEN": "/etc/ngn.d/token"}
    box.define("holder", command=["sleep", "600"], secrets=secrets)
    box.define("boxed-holder", command=["sleep", "600"], secrets=secrets, sandbox="system")
    look = "ps axeww; cat /proc/[0-9]*/environ 2>/dev/null | tr '\\0' '\\n' || true"
    box.define("plain", command=look)
    box.define("boxed", command=look, sandbox="system")
    box.define("as-root", command=look, user="root")
    trigger_all(box, ["holder", "boxed-holder"])
    box.wait(lambda: len(sleepers(box)) == 2, "both holders")

    for key in ("plain", "boxed"):
        seen = "\n".join(box.logs(box.trigger(key)))
        assert "sleep 600" in seen
        assert f"NGN_TASK={key}" in seen
        assert SECRET not in seen
    assert SECRET not in box.sh("journalctl --sync; journalctl -a -o export")
    assert SECRET in "\n".join(box.logs(box.trigger("as-root")))


def test_without_landlock_the_shared_account_is_refused_secrets(box):
    box.write(
        "/etc/systemd/system/ngnd.service.d/no-landlock.conf",
        "[Service]\nSystemCallFilter=~landlock_create_ruleset\nSystemCallErrorNumber=ENOSYS\n",
    )
    box.write("/etc/ngn.d/token", SECRET, mode=0o600)
    secrets = {"TOKEN": "/etc/ngn.d/token"}
    step = {"name": "one", "command": "true", "user": "ngn"}
    box.define("shared", command="true", secrets=secrets)
    box.define("shared-step", steps=[step], user="root", secrets=secrets)
    box.define("own", command="true", secrets=secrets, user="www-data")
    box.define("plain", command="true")
    box.sh("systemctl daemon-reload; systemctl restart ngnd")

    problems = box.wait(lambda: box.rows("SELECT * FROM problems"), "the refusals")
    assert {row["key"] for row in problems} == {"shared", "shared-step"}
    assert all("a `user` of its own" in row["message"] for row in problems)
    assert {box.trigger(key)["status"] for key in ("own", "plain")} == {"success"}


def test_each_run_has_a_keyring_of_its_own(box):
    box.write("/srv/test/keys.py", KEYS)
    box.define("adds", command="python3 /srv/test/keys.py add; sleep 600", user="www-data")
    adding = box.start("adds")
    assert box.wait(lambda: box.logs(adding), "the key") == ["found"]

    for fields in ({"sandbox": "strict"}, {"user": "www-data"}, {"user": "root"}):
        box.define("looks", command="python3 /srv/test/keys.py search", **fields)
        assert box.logs(box.trigger("looks")) == ["absent"]


def test_a_job_has_none_of_the_daemons_protection_from_the_oom_killer(box):
    box.define("score", command="cat /proc/self/oom_score_adj")
    assert box.logs(box.trigger("score")) == ["200"]


# Processes that leave the scope


def test_a_timeout_ends_processes_in_a_login_session(box, app):
    keys = define_for_each_opener(box, "slow", f"cat /proc/self/cgroup; {STUBBORN}", timeout="4s")
    trigger_all(box, keys)

    assert endings(box, keys) == {"timeout"}
    assert sleepers(box) == []
    assert any("/session-" in line for line in box.logs(box.runs("slow/su")[0]))


@pytest.mark.parametrize("how", ["ngn kill {task}", "systemctl stop '{unit}'"])
def test_a_kill_ends_processes_in_a_login_session(box, app, how):
    keys = define_for_each_opener(box, "slow", STUBBORN)
    trigger_all(box, keys)
    box.wait(lambda: len(sleepers(box)) == 2 * len(keys), "the jobs")
    box.sh(" & ".join([*(how.format(**box.runs(key)[0]) for key in keys), "wait"]))

    assert endings(box, keys) == {"killed"}
    assert sleepers(box) == []


def test_processes_in_a_login_session_are_ended_while_the_daemon_is_down(box, app):
    wait = "until test -e /srv/test/release; do /bin/sleep 0.1; done"
    ending = define_for_each_opener(box, "ends", f"{wait}; {LEAVES_A_CHILD}")
    slow = define_for_each_opener(box, "slow", STUBBORN, timeout="10s")
    trigger_all(box, ending + slow)
    for key in ending + slow:
        box.wait_runs(key, "status != 'pending'")
    box.sh("systemctl stop ngnd; touch /srv/test/release")
    box.wait(lambda: box.scopes() == [], "the runs to end")
    assert sleepers(box) == []

    box.sh("systemctl start ngnd")
    assert (endings(box, ending), endings(box, slow)) == ({None}, {"timeout"})
    assert any("left running: sleep" in line for line in box.logs(box.runs("ends/su")[0]))


def test_a_process_in_a_login_session_holds_its_runs_place_and_locks(box, app):
    command = SESSION_OPENERS["su"].format(LEAVES_A_CHILD)
    box.define("first", command=command, user="root", leftovers="wait", exclusive="db")
    box.define("rival", command="true", exclusive="db")
    run = box.start("first")
    box.wait_until("pgrep -f '^sleep 600' && ! pgrep -x su")

    assert box.trigger("rival")["skip_reason"] == 'lock "db" is held'
    box.run("ngn trigger first")
    assert box.wait_runs("first", "status = 'skipped'")[0]["detail"] == f"run {run['id']}"
    box.sh("ngn kill first")
    assert sleepers(box) == []


def test_a_process_in_a_login_session_counts_towards_the_memory_limit(box, app):
    hog = 'python3 -c "import time; held = bytes([1]) * 100_000_000; time.sleep(600)"'
    box.define("hog", command=f"su - app -c '{hog}'", user="root", limits={"memory": "50M"})
    run = box.trigger("hog")

    assert (run["reason"], run["detail"]) == ("oom", "went over its memory limit of 50M")
    assert run["memory_peak"] > 50 << 20


def test_the_job_of_a_dead_supervisor_is_ended_in_a_login_session_too(box, app):
    box.define("job", command=f"echo $PPID; su - app -c '{STUBBORN}'", user="root")
    run = box.start("job")
    box.wait(lambda: len(sleepers(box)) == 2 and box.logs(run), "the job")
    box.sh(f"kill -9 {box.logs(run)[0]}")

    assert box.ended(run)["reason"] == "lost"
    box.wait(lambda: sleepers(box) == [], "its processes to go")


# A supervisor that does not respond


def test_a_stopped_supervisor_does_not_hold_up_a_timeout(box):
    box.define("job", command="echo $PPID; sleep 600", timeout="3s")
    run = box.start("job")
    box.sh(f"kill -STOP {box.wait(lambda: box.logs(run), 'its first line')[0]}")

    run = box.ended(run)
    assert (run["reason"], run["detail"]) == ("timeout", "timed out after 3s")
    assert sleepers(box) == []


def test_a_frozen_run_is_ended_by_its_timeout_or_a_kill_even_after_a_restart(box):
    box.define("timed", command="sleep 600", timeout="8s")
    box.define("killed", command="sleep 600")
    runs = [box.start("killed"), box.start("timed")]
    box.sh("systemctl restart ngnd")
    for run in runs:
        box.sh(f"echo 1 > /sys/fs/cgroup/ngn.slice/{run['unit']}/cgroup.freeze")
    box.sh("ngn kill killed")

    killed, timed = map(box.ended, runs)
    assert (killed["reason"], timed["reason"]) == ("killed", "timeout")
    assert "its supervisor did not respond" in killed["detail"]
    assert sleepers(box) == []


# The host's programs


@pytest.fixture(scope="session")
def tools_host(boot, deb, suite):
    if suite != "bookworm" and not SOAK:
        pytest.skip("only in a soak")
    mail = ["exim4-daemon-light", "bsd-mailx", "php-cli"]
    others = ["iputils-ping", "libcap2-bin", "openssh-client", "rsync", "git"]
    host = boot(testbed.Box, suite, [deb, *mail, *others])
    yield host
    host.down()


@pytest.fixture
def tools(tools_host):
    service = Service(tools_host)
    service.reset()
    return service


def test_programs_that_need_privileges_work_or_get_a_hint(tools):
    # As on Debian 12. Debian 13 relies on a sysctl instead, which a container does not get.
    tools.sh("setcap cap_net_raw+ep /usr/bin/ping && echo '# sample' | crontab -u ngn -")
    tools.write("/etc/sudoers.d/ngn", "ngn ALL=(root) NOPASSWD: /usr/bin/true\n", mode=0o440)
    for command in ("ping -c 1 127.0.0.1", "crontab -l", "sudo -n true"):
        tools.define("job", command=command)
        run = tools.trigger("job")
        assert run["status"] == "success", tools.logs(run)

        tools.define("job", command=command, allow_setuid=False)
        said = tools.run("ngn reload; ngn trigger job --wait")
        assert said.returncode == 1
        assert "`allow_setuid: true`" in said.stdout + said.stderr, said


def test_ssh_rsync_and_git_work_in_a_sandbox(tools):
    tools.write("/usr/lib/sample-ssh.conf", "Host sample\n  Port 2201\n")
    tools.sh("ln -sf /usr/lib/sample-ssh.conf /etc/ssh/ssh_config.d/sample.conf")
    command = """ssh -TG sample | grep ^port
        cd $(mktemp -d); git init -q one
        git -C one -c user.name=a -c user.email=a@localhost commit -q --allow-empty -m first
        rsync -a one/ two; git clone -q two three; git -C three log --format=%s"""
    for sandbox in ("system", "strict"):
        tools.define("job", command=command, sandbox=sandbox)
        assert tools.logs(tools.trigger("job")) == ["port 2201", "first"]


def test_mail_from_jobs_arrives_under_exim_and_postfix(tools):
    tools.sh("id app || useradd -m app")
    send = {
        "root": ("root", "echo hi | mail -s {} app"),
        "ngn": ("ngn", "echo hi | mail -s {} app"),
        "php": ("ngn", 'php -r \'exit(mail("app", "{}", "hi") ? 0 : 1);\''),
        "php-web": ("www-data", 'php -r \'exit(mail("app", "{}", "hi") ? 0 : 1);\''),
    }
    for server in ("exim", "postfix"):
        if server == "postfix":
            choice = "postfix postfix/main_mailer_type select Local only"
            tools.sh(f"echo '{choice}' | debconf-set-selections")
            tools.host.apt(["postfix"])
            tools.sh("systemctl restart postfix")
        for sender, (user, command) in send.items():
            subject = f"{server}-{sender}"
            tools.define(subject, command=command.format(subject), user=user)
            run = tools.trigger(subject)
            assert (run["status"], tools.logs(run)) == ("success", [])
            tools.wait_until(f"grep -x 'Subject: {subject}' /var/mail/app")
