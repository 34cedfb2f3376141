"""Delegates: what `access` lets an ordinary account do and learn, and within which limits."""

import json
import shlex
from pathlib import Path

import pytest

from ngnd.cli.parsers import COMMANDS
from tests.support import SOAK

ACCOUNTS = """
getent group developers || groupadd developers
for name in viewer deploy stranger app; do id $name || useradd -m $name; done
id reader || useradd -G adm reader
usermod -aG developers viewer
chgrp adm /etc/ngn.d && chmod 750 /etc/ngn.d
"""
ACCESS = {"view": ["%developers"], "run": ["deploy"]}
HIDDEN = "payroll"  # the start of every ungranted task's key
TRY_COMMANDS = Path(__file__).with_name("try_commands.py").read_text()

ROLES = {
    "root": "root",
    "adm": "reader",
    "viewer": "viewer",
    "runner": "deploy",
    "stranger": "stranger",
    "job": "ngn",
}
# Who may use a command line: on the granted task, and on the ungranted one.
VIEW = ({"root", "adm", "viewer", "runner"}, {"root", "adm"})
RUN = ({"root", "runner"}, {"root"})
READ = ({"root", "adm"}, {"root", "adm"})
ROOT = ({"root"}, {"root"})
ANYBODY = (set(ROLES), set(ROLES))
PROJECTS_ONLY = (set(), set())
OWN_RIGHTS = None  # it reads only what the caller can read without ngnd, so it may fail or not

TABLE = [
    ("status --json", VIEW),
    ("status", VIEW),
    ("list", VIEW),
    ("list --json", VIEW),
    ("runs --json --since 1d", VIEW),
    ("runs {task} --status success --limit 0", VIEW),
    ("show {task}", VIEW),
    ("show {run} --json", VIEW),
    ("logs {task} -n 5", VIEW),
    ("logs {run} -f", VIEW),
    ("trigger {task} --chain -p SIZE=l", RUN),
    ("rerun {run} --wait", RUN),
    ("pause {task} --for 1h", RUN),
    ("resume {task}", RUN),
    ("pause {task}*", RUN),
    ("resume {task}*", RUN),
    ("ack {task}", RUN),
    ("kill {task}-held", RUN),
    ("trigger {task} --wait -p NOTE=free", ROOT),
    ("trigger {task} --wait --for 2020-01-01", ROOT),
    ("trigger {task} --wait --alone", ROOT),
    ("rerun {run} --wait --from second", ROOT),
    ("pause --all", ROOT),
    ("resume --all", ROOT),
    ("backfill {task} --from 2020-01-01 --to 2020-01-01 --dry-run", ROOT),
    ("shell {task} -- true", ROOT),
    ("run:once {task}", ROOT),
    ("reload", ROOT),
    ("backup /srv/test/backup", ROOT),
    ("events {task}", READ),
    ("explain {task}", READ),
    ("next {task}", READ),
    ("metrics", READ),
    ("sql 'SELECT * FROM tasks'", READ),
    ("ui --port 0", READ),
    ("queue stats {task}", OWN_RIGHTS),
    ("check", OWN_RIGHTS),
    ("doctor", OWN_RIGHTS),
    ("notify-test nowhere", OWN_RIGHTS),
    ("import-crontab /dev/null", OWN_RIGHTS),
    ("import-timer nothing.timer", OWN_RIGHTS),
    ("init /dev/null/project", OWN_RIGHTS),
    ("run:single /dev/null/task.py", OWN_RIGHTS),
    ("add hello", PROJECTS_ONLY),
    ("run", PROJECTS_ONLY),
    ("schema", ANYBODY),
    ("completion bash", ANYBODY),
]


def test_every_command_is_in_the_table():
    assert {line.split()[0] for line, _ in TABLE} == COMMANDS.keys()


@pytest.fixture
def team(box):
    box.sh(ACCOUNTS)
    return box


def ngn_as(box, user, arguments):
    return box.run(f"cd / && runuser -u {user} -- ngn {arguments}")


def try_commands(box, role, lines):
    """The exit status and output of each command line."""
    box.write("/srv/test/try.py", TRY_COMMANDS)
    box.write("/srv/test/lines", json.dumps([shlex.split(line) for line in lines]))
    script = "cd / && python3 /srv/test/try.py < /srv/test/lines"
    if role != "job":
        return json.loads(box.sh(f"runuser -u {ROLES[role]} -- sh -c {shlex.quote(script)}"))
    box.define(f"{HIDDEN}-job", command=f"{script} > /srv/test/results")
    assert box.trigger(f"{HIDDEN}-job")["status"] == "success"
    return json.loads(box.sh("cat /srv/test/results"))


def test_each_role_can_do_and_learn_only_what_it_is_granted(team, suite):
    if suite != "bookworm" and not SOAK:
        pytest.skip("it takes minutes, so only a soak runs it on each release")
    box, runs = team, {}
    steps = [{"name": name, "command": "echo done"} for name in ("first", "second")]
    params = {"SIZE": {"default": "s", "choices": ["s", "l"]}, "NOTE": {"default": "x"}}
    for key, access in (("report", {"access": ACCESS}), (HIDDEN, {})):
        box.define(key, schedule="0 0 1 1 *", steps=steps, params=params, **access)
        box.define(f"{key}-held", command="sleep 600", **access)
        runs[key] = box.trigger(key)["id"]
    box.define(f"{HIDDEN}-next", after="report", command="true")
    # A key that is like the hidden one, and does not exist.
    targets = [("report", runs["report"]), (HIDDEN, runs[HIDDEN]), ("payrall", 999_999)]
    cases = [
        (line, who, index)
        for line, who in TABLE
        for index in (range(3) if "{" in line else range(1))
    ]
    lines = [line.format(task=targets[i][0], run=targets[i][1]) for line, _, i in cases]

    wrong = []
    for role in ("viewer", "stranger", "job", "adm", "runner", "root"):
        box.sh(f"ngn reload; ngn trigger report-held; ngn trigger {HIDDEN}-held; ngn ack '*'")
        outputs = {}
        for (line, who, index), (status, output) in zip(
            cases, try_commands(box, role, lines), strict=True
        ):
            task, run = targets[index]
            succeeded = status == 0 or (line.startswith("ui") and "token=" in output)
            may = who is not OWN_RIGHTS and index < 2 and role in who[index]
            if "Traceback" in output or (who is not OWN_RIGHTS and succeeded != may):
                wrong.append((role, line, task, status, output[-300:]))
            if index:  # the caller has typed these
                output = output.replace(task, "TASK").replace(f"run {run}", "RUN")
            outputs[line, index] = output
        if role not in ("root", "adm"):
            wrong += [(role, case, text) for case, text in outputs.items() if HIDDEN in text]
            wrong += [
                (role, line, text, outputs[line, 2])
                for (line, index), text in outputs.items()
                if index == 1 and text != outputs[line, 2]
            ]
        if role in ("viewer", "runner"):
            assert json.loads(outputs["status --json", 0])["tasks"] == 2
            assert "2 tasks: none failing, 1 running\n" in outputs["status", 0]
            assert outputs["logs {run} -f", 0].count("done\n") == 2
    assert wrong == []

    complete = "_ARGCOMPLETE=1 COMP_LINE='ngn logs ' COMP_POINT=9 ngn 8>&1"
    for user, keys in (("viewer", ["report", "report-held"]), ("stranger", [])):
        offered = box.sh(f"cd / && runuser -u {user} -- sh -c {shlex.quote(complete)}")
        assert offered.split() == keys


def test_no_chain_lock_or_mistake_gives_away_another_task(team):
    box = team
    box.define(f"{HIDDEN}-up", command="test -e /srv/test/fixed")
    box.define(f"{HIDDEN}-holder", command="sleep 600", exclusive="db")
    box.define("follows", after=f"{HIDDEN}-up", command="true", access=ACCESS)
    box.define("skips", command="true", exclusive="db", access=ACCESS)
    box.define("waits", command="true", exclusive="db", lock_wait="1h", access=ACCESS)
    box.define("edited", command="true", access=ACCESS)
    box.start(f"{HIDDEN}-holder")
    box.sh(f"ngn trigger {HIDDEN}-up --chain; touch /srv/test/fixed")
    box.sh(f"ngn trigger {HIDDEN}-up --chain; rm /srv/test/fixed")
    box.run(f"ngn trigger {HIDDEN}-up --chain")
    box.define("edited", after=f"{HIDDEN}-upp", command="true", access=ACCESS)
    box.write("broken.yaml", f"key: {HIDDEN}-broken")
    box.run("ngn reload")
    lines = ["trigger skips --wait", "trigger waits", "trigger waits", "trigger edited"]
    lines += [
        f"{command}{form}" for command in ("status", "list", "runs") for form in ("", " --json")
    ]
    lines += [f"show {run['id']} --json" for run in box.runs("follows")]
    lines += ["show follows", "show waits", "logs skips"]

    seen = "".join(output for _, output in try_commands(box, "runner", lines))
    assert HIDDEN not in seen
    assert "broken" not in seen
    assert '"upstream_runs": "' not in seen
    for text in ("another task failed", 'lock "db" is held', "after other work", "is rejected"):
        assert text in seen
    assert box.sh("ngn runs").count(HIDDEN) > 5
    assert box.run("runuser -u deploy -- cat /run/ngn/troubles").returncode == 1


def test_a_grant_ends_with_the_edit_and_a_wait_outlasts_a_restart(team):
    box = team
    command = "echo before; until test -e /srv/test/go; do sleep 0.1; done; echo after"
    box.define("job", command=command, access=ACCESS)
    box.sh("ngn reload")
    waiter = "cd /; runuser -u deploy -- ngn trigger job --wait; echo status $?"
    box.sh(f"systemd-run -q sh -c {shlex.quote(f'({waiter}) > /srv/test/out 2>&1')}")
    box.wait_until("grep before /srv/test/out")
    box.sh("systemctl restart ngnd; touch /srv/test/go")
    assert box.wait_until("grep status /srv/test/out") == "status 0"
    assert "before\nafter\n" in box.sh("cat /srv/test/out")
    assert box.rows("SELECT account FROM events WHERE action = 'trigger'") == [
        {"account": "deploy"}
    ]

    box.define("job", command="true", access={"view": "deploy"})
    box.sh("ngn reload")
    assert "may only view" in ngn_as(box, "deploy", "trigger job").stderr
    assert "join the group adm" in ngn_as(box, "viewer", "logs job").stderr
    box.sh("systemctl stop ngnd")
    assert "not running" in ngn_as(box, "deploy", "list").stderr


def test_a_folder_in_its_users_home_is_loaded_and_read_as_that_user(team):
    box = team

    def save(name, text):
        script = f"umask 002; cat > /home/app/tasks/{name}"
        box.sh(f"runuser -u app -- sh -c {shlex.quote(script)}", stdin=text)

    box.define("taken", command=f"echo {HIDDEN}")
    old_run = box.trigger("taken")["id"]
    box.sh("rm -rf /etc/ngn.d/taken.yaml /home/app/tasks; runuser -u app -- mkdir /home/app/tasks")
    box.write("/srv/test/closed.yaml", "{key: closed, every: 1h, command: id}", mode=0o600)
    box.write("/etc/ngn.yaml", "sources: [{type: folder, path: /home/app/tasks, users: [app]}]")
    box.sh("ngn reload")
    assert "no task is granted" in ngn_as(box, "app", "list").stderr

    manual = "schedule: '@manual'\ncommand: id -un\n"
    save("_helper.py", "WORD = 'helped'")
    save("script.py", "import _helper\ntiming = '@manual'\ndef task(ctx): print(_helper.WORD)")
    save("taken.yaml", manual)
    save("shares.yaml", manual + "access: {view: [stranger]}")
    save("open.yaml", manual)
    box.sh("cd /home/app/tasks; chmod o+w open.yaml; runuser -u app -- ln -s /srv/test/closed.yaml")
    box.wait(lambda: len(box.rows("SELECT * FROM problems")) == 3, "the rejections")
    problems = json.loads(ngn_as(box, "app", "status --json").stdout)["problems"]
    assert {Path(each["file"]).stem: each["message"].split(";")[0] for each in problems} == {
        "closed": "cannot be read: Permission denied",
        "open": "/home/app/tasks/open.yaml can be changed by others than root and app",
        "shares": "may only name this source's `users`: app",
    }
    assert ngn_as(box, "app", "trigger script --wait").stdout == "helped\n"
    # What the key's last owner did is not theirs to see.
    assert ngn_as(box, "app", "runs taken --json").stdout.strip() == "[]"
    for command in ("logs", "rerun"):
        assert "there is no run" in ngn_as(box, "app", f"{command} {old_run}").stderr
    assert ngn_as(box, "app", "trigger taken --wait").stdout == "app\n"


# Holds connections open, and sends requests that are too large or too much work.
OVERLOAD = """
import collections, json, os, resource, socket, time
resource.setrlimit(resource.RLIMIT_NOFILE, (8000, 8000))

def connect():
    link = socket.socket(socket.AF_UNIX)
    link.connect("/run/ngn/delegates.sock")
    return link

def ask(request):
    with connect() as link:
        try:
            link.sendall(json.dumps(request).encode() + b"\\n")
        except OSError:
            pass
        return json.loads(link.recv(1 << 16)).get("error", "accepted")

answers = collections.Counter([ask({"op": "pause", "task": "x" * 4_000_000})])
held = [connect() for _ in range(3000)]
print("holding", flush=True)
while not os.path.exists("/srv/test/enough"):
    answers[ask({"op": "ack", "tasks": ["*?*?*?*x"] * 20})] += 1
    answers[ask({"op": "read_history"})] += 1
answers.update(json.loads(link.recv(1 << 16))["error"] for link in held)
print(json.dumps(answers))
"""


def test_thousands_of_hung_connections_leave_ticks_on_time_and_root_served(team):
    box = team
    box.define_pulse(access={"run": ["deploy", "viewer"]}, grace="1s")
    box.write("/srv/test/overload.py", OVERLOAD)
    box.sh("ngn reload")
    users = ("stranger", "deploy")
    for user in users:
        options = f"--uid {user} -p LimitNOFILE=8000 -p StandardOutput=file:/srv/test/{user}"
        box.sh(f"systemd-run -q {options} python3 /srv/test/overload.py")
    try:
        box.wait_until("grep holding /srv/test/stranger && grep holding /srv/test/deploy")
        since = box.now()
        assert int(box.sh(f"ls /proc/{box.daemon_pid()}/fd | wc -l")) < 150
        assert box.ngn("status")["ok"]
        assert ngn_as(box, "viewer", "runs pulse").returncode == 0
        fires = box.wait_runs("pulse", f"scheduled_for > {since} AND ended_at", count=4)
    finally:
        box.sh("touch /srv/test/enough")
    assert {fire["status"] for fire in fires} == {"success"}  # a late one would be `missed`
    print("late by (ms):", [fire["started_at"] - fire["due_at"] for fire in fires])
    stranger, delegate = (json.loads(box.wait_until(f"grep '^{{' /srv/test/{u}")) for u in users)
    assert [answer.startswith("only root") for answer in stranger] == [True]
    assert delegate["a request may have 32,768 bytes at most"] == 1
    assert 1 <= delegate["no request came within 5s"] <= 64
    assert delegate["you have 32 connections; close some"] > 2000


@pytest.mark.skipif(not SOAK, reason="loading 50,000 tasks takes long")
def test_a_delegate_lists_50000_tasks_while_ticks_go_on(team):
    box = team
    rows = """WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 50000)
        INSERT INTO task_definitions (key, expression, options) SELECT 'task-' || i, '0 0 1 1 *',
        json_object('command', 'true',
                    'access', json_object('view', iif(i < 4, 'deploy', '%developers')))
        FROM n"""
    box.sh("sqlite3 -cmd '.timeout 30000' /var/lib/ngn/definitions.sqlite", stdin=rows)
    box.run("ngn reload")  # on a busy host it gives up waiting, and the reading goes on
    box.wait(lambda: box.rows("SELECT * FROM events WHERE task = 'task-50000'"), "the tasks")
    box.define_pulse(grace="1s")
    box.wait_runs("pulse", count=3)
    since = box.now()
    for user, count in (("root", 50_001), ("viewer", 49_997), ("deploy", 3)) * 2:
        done = box.run(f"cd /; bash -c 'time runuser -u {user} -- ngn list | wc -l'")
        print(user, done.stderr.split())
        assert int(done.stdout) == count + 1
    assert box.run("cd /; runuser -u viewer -- ngn status --json").returncode == 0
    fires = box.wait_runs("pulse", f"scheduled_for > {since} AND ended_at", count=3)
    print("late by (ms):", [fire["started_at"] - fire["due_at"] for fire in fires])
    assert {fire["status"] for fire in fires} == {"success"}
