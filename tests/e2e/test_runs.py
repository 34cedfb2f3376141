"""What a job gets from the service: its scope, its user, and its end."""

import pytest

IGNORES_TERM = "trap '' TERM; (setsid sleep 601 &); sleep 602"

SERVER = """
import http.server, time

class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        time.sleep(600 if self.path == "/hangs" else 0)
        self.send_response(503 if self.path == "/fails" else 204)
        self.end_headers()

http.server.ThreadingHTTPServer(("127.0.0.1", 8123), Handler).serve_forever()
"""


def sleepers(box):
    return box.run("pgrep -a -x sleep").stdout.splitlines()


def test_a_timeout_leaves_nothing_of_a_job_that_ignores_term(box):
    box.define("stubborn", command=IGNORES_TERM, timeout="3s", kill_after="1s")
    run = box.start("stubborn")
    box.wait(lambda: len(sleepers(box)) == 2, "the job and its grandchild")
    run = box.ended(run)

    assert (run["status"], run["reason"], run["signal"]) == ("failure", "timeout", 9)
    assert sleepers(box) == []
    box.wait(lambda: box.scopes() == [], "the scope to go")


def test_a_timeout_leaves_nothing_under_the_process_executor(box):
    box.write("/srv/test/project/ngn.yaml", "executor: process\n")
    box.write(
        "/srv/test/project/tasks/stubborn.yaml",
        f'schedule: "@manual"\ntimeout: 2s\nkill_after: 1s\ncommand: {IGNORES_TERM}\n',
    )
    assert box.run("ngn run:once stubborn --root /srv/test/project").returncode == 1

    (run,) = box.ngn("runs", "--root", "/srv/test/project")
    assert (run["reason"], run["executor"]) == ("timeout", "process")
    assert sleepers(box) == []


def test_a_child_forked_at_once_is_in_the_scope(box):
    box.define("forks", every="1s", command=["sh", "-c", "grep ^0:: /proc/self/cgroup & wait"])
    for run in box.wait_runs("forks", count=3):
        (line,) = box.logs(run)
        assert line.startswith(f"0::/ngn.slice/{run['unit']}")


def test_leftovers_get_time_to_finish_and_are_then_killed(box):
    mail = "(setsid sh -c 'sleep 0.5; touch /srv/test/sent' &)"
    box.define("mails", command=f"{mail}; (setsid sleep 600 &)", kill_after="3s")
    run = box.trigger("mails")

    assert run["status"] == "success"
    assert sleepers(box) == []
    assert any("sleep" in line for line in box.logs(run))
    box.sh("test -e /srv/test/sent")


@pytest.mark.parametrize("how", ["systemctl stop {unit}", "ngn kill slow"])
def test_stopping_a_run_records_it_as_killed(box, how):
    box.define("slow", command="echo begun; sleep 600", retry=3)
    run = box.start("slow")
    box.wait(lambda: sleepers(box), "the job")
    box.sh(how.format(**run))
    run = box.ended(run)

    assert (run["status"], run["reason"], run["retried"]) == ("failure", "killed", 0)
    assert box.logs(run)[0] == "begun"
    assert sleepers(box) == []
    box.wait(lambda: box.scopes() == [], "the scope to go")


def test_a_job_gets_its_users_home_and_groups_and_nothing_of_the_daemons(box):
    box.sh("groupadd -f uploads && usermod -aG uploads www-data")
    box.sh("install -d -o www-data /var/www")
    box.define("who", user="www-data", command="id -Gn; pwd; ulimit -Sn; ls /proc/self/fd | xargs")
    box.define("env", user="www-data", command=["env"])

    assert box.logs(box.trigger("who")) == ["www-data uploads", "/var/www", "1024", "0 1 2 3"]
    env = dict(line.split("=", 1) for line in box.logs(box.trigger("env")))
    assert (env["HOME"], env["USER"], env["LOGNAME"]) == ("/var/www", "www-data", "www-data")
    ours = {"NGN_TASK", "NGN_RUN_ID", "NGN_SCHEDULED_FOR", "NGN_DATE", "NGN_TIME", "NGN_ATTEMPT"}
    assert env.keys() == {"HOME", "USER", "LOGNAME", "PATH", "LANG", *ours}


def test_a_job_starts_with_no_capability_and_no_signal_ignored(box):
    fields = "^(SigBlk|SigIgn|CapPrm|CapEff|CapAmb):"
    box.define("bare", command=["grep", "-E", fields, "/proc/self/status"])
    sets = [int(line.split()[1], 16) for line in box.logs(box.trigger("bare"))]
    sets[1] &= ~(0b11 << 31)  # signals 32 and 33 are the C library's own
    assert sets == [0] * 5


def test_sudo_works_only_where_setuid_is_allowed(box):
    box.write("/etc/sudoers.d/ngn", "ngn ALL=(root) NOPASSWD: /usr/bin/whoami\n", mode=0o440)
    box.define("plain", command="sudo -n whoami")
    box.define("barred", command="sudo -n whoami", allow_setuid=False)
    box.define("boxed", command="sudo -n whoami", sandbox="system")

    assert box.trigger("barred")["status"] == "failure"
    assert box.trigger("boxed")["status"] == "failure"
    assert box.logs(box.trigger("plain")) == ["root"]


def test_an_api_target_succeeds_fails_and_times_out(box):
    box.write("/srv/test/server.py", SERVER)
    box.sh("systemd-run --slice=ngn.slice python3 /srv/test/server.py")
    box.wait_until("curl -sf -X POST http://127.0.0.1:8123/")

    outcomes = {}
    for key, timeout in (("works", "30s"), ("fails", "30s"), ("hangs", "2s")):
        target = {"type": "api", "url": f"http://127.0.0.1:8123/{key}"}
        box.define(key, target=target, timeout=timeout)
        run = box.trigger(key)
        outcomes[key] = (run["status"], run["reason"], run["executor"])
    assert outcomes == {
        "works": ("success", None, "scope"),
        "fails": ("failure", "status", "scope"),
        "hangs": ("failure", "timeout", "scope"),
    }


def test_only_its_user_can_read_a_python_tasks_data(box):
    box.write(
        "count.py",
        """
        timing = "@manual"
        ngn = {"user": "www-data"}

        def task(ctx):
            ctx.sqlite.execute("CREATE TABLE IF NOT EXISTS seen (run)")
            ctx.kv.set("runs", ctx.kv.get("runs") + "+" if ctx.kv.get("runs") else "+")
            print(ctx.sqlite.path)
            return ctx.kv.get("runs")
        """,
    )
    box.trigger("count")
    run = box.trigger("count")

    assert run["result"] == '"++"'
    (path,) = box.logs(run)
    assert path.startswith("/var/lib/ngn-data/www-data/")
    assert box.sh(f"stat -c %U {path}") == "www-data"
    assert box.run(f"runuser -u ngn -- test -r {path}").returncode == 1


def test_a_secret_reaches_the_job_and_nowhere_else(box):
    secret = "s3cret-0f9a1c77"
    box.write("/etc/ngn.d/token", secret + "\n", mode=0o600)
    split = 'printf %s "${TOKEN:0:7}"; sleep 0.3; echo "${TOKEN:7}"'
    command = f'echo "${{#TOKEN}}"; echo "$TOKEN"; {split}; echo "$TOKEN" >&2; exit 1'
    box.define("leaky", command=command, secrets={"TOKEN": "/etc/ngn.d/token"})
    run = box.trigger("leaky")
    box.wait(lambda: box.journal("NGN_TASK=leaky", "NGN_STATUS=failure"), "the end entry")

    assert box.logs(run)[0] == str(len(secret))
    assert len(box.logs(run)) == 4
    shown = box.sh(f"ngn show {run['id']}; ngn explain leaky; journalctl -a -o export")
    assert secret[:7] not in shown
    assert secret[7:] not in shown
    assert box.run(f"grep -rl {secret} /var/lib/ngn /run/ngn").stdout == ""


def test_three_hundred_jobs_on_one_tick_all_start(box):
    tick = int(box.sh("date +%s")) + 15
    when = box.sh(f"date -u -d @{tick} '+%-S %-M %-H * * *'")
    task = 'key: job{}\nschedule: "{}"\ncommand: echo $NGN_TASK >> /srv/test/started\n'
    box.write("burst.yaml", "---\n".join(task.format(n, when) for n in range(300)))
    box.sh("ngn reload")

    over = "SELECT * FROM task_runs WHERE status NOT IN ('pending', 'running')"
    box.wait(lambda: len(box.rows(over)) >= 300, "300 outcomes")
    assert {(run["status"], run["executor"]) for run in box.rows(over)} == {("success", "scope")}
    assert sorted(box.sh("cat /srv/test/started").split()) == sorted(f"job{n}" for n in range(300))
    box.wait(lambda: len(box.journal("NGN_STATUS=success")) == 300, "300 end entries")
    box.wait(lambda: box.scopes() == [], "the scopes to go")
