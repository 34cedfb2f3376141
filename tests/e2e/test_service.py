"""The installed service, as its operator sees it through ngn, sqlite3, systemctl and journalctl."""

import json
import re
import shlex

from tests.support.service import DEFINITIONS, HISTORY

EACH_SECOND = 'schedule: "* * * * * *"\n'


def messages(entries):
    return [entry["MESSAGE"] for entry in entries]


def status_text(box):
    return box.sh("systemctl show --value -p StatusText ngnd")


def test_a_two_line_file_runs_and_shows_everywhere(box):
    box.write("hello.yaml", EACH_SECOND + "command: echo hi from $(id -un)\n")
    run = box.wait_runs("hello")[0]

    assert (run["status"], run["exit_code"], run["executor"]) == ("success", 0, "scope")
    assert run["unit"] == f"ngn-hello-{run['id']}.scope"
    assert run["started_at"] >= run["scheduled_for"]
    assert run["cpu_ms"] is not None
    assert run["memory_peak"]
    assert run["id"] in [row["id"] for row in box.ngn("runs", "hello")]
    assert box.sh(f"ngn logs {run['id']}").endswith("hi from ngn")
    for match in (["-t", "hello"], ["NGN_TASK=hello"], ["-u", "ngn-hello-*"]):
        box.wait(lambda m=match: "hi from ngn" in messages(box.journal(*m)), f"journalctl {match}")
    box.wait(lambda: re.search(r"\b1 task\b.*next", status_text(box)), "the status line")


def test_a_run_shows_in_systemctl_with_its_scope(box):
    box.define("slow", command="sleep 600", description="Takes its time")
    run = box.start("slow")

    shown = box.wait_until(f"systemctl status {run['unit']} | grep -B 20 'sleep 600'")
    assert "active (running)" in shown
    assert f"/ngn.slice/{run['unit']}" in shown
    box.wait(lambda: "1 running" in status_text(box), "the status line")


def test_the_journal_has_a_structured_start_and_end(box):
    box.define("fails", command="echo oops >&2; exit 3")
    run = box.trigger("fails")

    own = f"NGN_RUN_ID={run['id']}"
    (end,) = box.wait(lambda: box.journal(own, "NGN_STATUS=failure"), "the end entry")
    assert (end["NGN_TASK"], end["NGN_REASON"], end["PRIORITY"]) == ("fails", "exit", "3")
    assert len({entry["MESSAGE_ID"] for entry in box.journal(own) if "MESSAGE_ID" in entry}) == 2
    box.wait(lambda: "1 failing" in status_text(box), "the status line")


def test_a_job_that_lives_a_millisecond_shows_under_its_unit(box):
    box.define("brief", command=["echo", "hi"])
    for run in [box.trigger("brief") for _ in range(3)]:
        box.wait(lambda r=run: "hi" in messages(box.journal("-u", r["unit"])), "the output")


def test_heavy_output_is_cut_short_in_the_journal_but_the_end_entry_is_kept(box):
    box.define("flood", command="seq 1000000")
    run = box.trigger("flood")

    box.wait(lambda: box.journal("NGN_TASK=flood", "NGN_STATUS=success"), "the end entry")
    kept = messages(box.journal("-u", run["unit"]))
    assert "1" in kept
    assert len(kept) < 100_000
    assert any("journal" in line for line in kept), kept[-5:]


def test_a_key_that_needs_escaping_gets_a_scope(box):
    box.write("shop/café dump.yaml", EACH_SECOND + "command: cat /proc/self/cgroup\n")
    run = box.wait_runs("shop/café dump")[0]

    assert run["status"] == "success"
    assert any(f"/ngn.slice/{run['unit']}" in line for line in box.logs(run))


def test_a_row_fires_without_a_reload_and_follows_its_updates(box):
    def edit(sql):
        box.sh(shlex.join(["sqlite3", "-cmd", ".timeout 30000", DEFINITIONS, sql]))

    target = json.dumps({"type": "file", "path": "/bin/echo", "args": ["from a row"]})
    edit(
        "INSERT INTO task_definitions (key, expression, target)"
        f" VALUES ('row', '* * * * * *', '{target}')"
    )
    assert box.logs(box.wait_runs("row")[0]) == ["from a row"]

    edit("UPDATE task_definitions SET expression = '*/3 * * * * *'")
    box.wait(lambda: box.ngn("list")[0]["schedule"] == "*/3 * * * * *", "the new schedule")
    since = box.now()
    later = box.wait_runs("row", f"scheduled_for > {since}", count=2)
    assert [run["scheduled_for"] % 3000 for run in later[:2]] == [0, 0]


def test_a_typo_is_explained_and_the_last_good_version_goes_on(box):
    good = EACH_SECOND + "command: echo good\n"
    box.write("job.yaml", good)
    box.wait_runs("job")
    box.write("job.yaml", EACH_SECOND + "command: echo bad\ntimeuot: 5m\n")

    check = box.run("ngn check")
    assert check.returncode == 1
    assert re.search(r"/etc/ngn.d/job.yaml:3: .*timeuot.*timeout", check.stdout + check.stderr)
    box.wait(lambda: "1 rejected" in status_text(box), "the status line")
    assert "job.yaml:3" in box.sh("journalctl --sync; systemctl status -l -n 50 ngnd")
    assert box.run("ngn status").returncode == 1
    assert box.run("systemctl reload ngnd").returncode != 0

    box.sh("systemctl is-active ngnd && systemctl restart ngnd")
    since = box.now()
    run = box.wait_runs("job", f"status = 'success' AND scheduled_for > {since}")[0]
    assert box.logs(run) == ["good"]

    box.write("job.yaml", good)
    box.sh("systemctl reload ngnd && ngn status")
    assert "job.yaml: the problem is gone" in box.sh("journalctl --sync; journalctl -n 9 -u ngnd")


def test_reload_reads_the_settings_and_keeps_the_old_ones_if_they_are_bad(box):
    box.define("job", command="echo $WHERE")
    box.write("/etc/ngn.yaml", "defaults: {env: {WHERE: settings}}\n")
    pid = box.daemon_pid()
    box.sh("systemctl reload ngnd")
    assert box.logs(box.trigger("job")) == ["settings"]

    box.write("/etc/ngn.yaml", "max_running: many\n")
    assert box.run("systemctl reload ngnd").returncode != 0
    assert box.logs(box.trigger("job")) == ["settings"]
    assert box.daemon_pid() == pid

    box.sh("systemctl restart ngnd")
    assert box.logs(box.trigger("job")) == ["settings"]
    assert any("max_running" in line for line in messages(box.journal("-u", "ngnd")))
    assert not box.ngn("status")["ok"]


def test_the_daemon_feeds_its_watchdog(box):
    box.write("/etc/systemd/system/ngnd.service.d/quick.conf", "[Service]\nWatchdogSec=10s\n")
    box.sh("systemctl daemon-reload && systemctl restart ngnd")
    fed = "systemctl show --value -p WatchdogTimestampMonotonic ngnd"
    first, pid = box.sh(fed), box.daemon_pid()

    box.wait(lambda: box.sh(fed) != first, "a keep-alive message")
    assert box.daemon_pid() == pid


def test_adm_reads_the_history_and_others_do_not(box):
    box.sh("id auditor || useradd -G adm auditor; id guest || useradd guest")
    box.define("job", command="echo private")
    run = box.trigger("job")

    stop = "systemctl stop ngnd"
    crash = "systemctl start ngnd && systemctl kill -s KILL ngnd; systemctl stop ngnd"
    for step in ("true", stop, crash):
        box.sh(step)
        assert box.sh(f"runuser -u auditor -- ngn logs {run['id']}").endswith("private")
        count = f"sqlite3 {HISTORY} 'SELECT count(*) FROM task_runs'"
        assert box.sh(f"runuser -u auditor -- {count}") == "1"
        for user in ("guest", "ngn"):
            readable = f"runuser -u {user} -- find /var/lib/ngn -type f -readable 2>/dev/null"
            assert box.run(readable).stdout == ""
            refused = box.run(f"runuser -u {user} -- ngn runs")
            assert refused.returncode == 1
            assert "adm" in refused.stderr


def test_only_root_controls_the_service(box):
    box.sh("id auditor || useradd -G adm auditor")
    box.define("job", command="true")
    box.sh("ngn reload")

    for user in ("auditor", "ngn"):
        for command in ("trigger job", "pause --all", "reload", "kill job"):
            refused = box.run(f"runuser -u {user} -- ngn {command}")
            assert refused.returncode == 1
            assert "root" in refused.stderr
    assert box.runs("job") == box.rows("SELECT * FROM pauses") == []
    box.sh("runuser -u auditor -- ngn status")


def test_the_service_opens_no_tcp_port(box):
    assert box.sh("tail -q -n +2 /proc/net/tcp /proc/net/tcp6 | awk '$4 == \"0A\"'") == ""


def test_check_agrees_with_the_service_on_what_the_host_cannot_enforce(box):
    box.define("job", command="true", limits={"cpu": "50%"})
    box.run("ngn reload")
    rejected = [problem["field"] for problem in box.ngn("status")["problems"]]
    assert [error["field"] for error in box.ngn("check")["errors"]] == rejected
    assert box.ngn("check", "/etc/ngn.d/job.yaml")["errors"] == []
