"""A project run by an ordinary user, in scopes from that user's own systemd."""

import json
import shlex

import pytest

ROOT = "/home/dev/my-project"
UNIT = f'"ngnd@$(systemd-escape --path {ROOT}).service"'


class Dev:
    """Runs commands on a test host as the unprivileged user `dev`."""

    def __init__(self, box):
        self.box = box
        self.uid = box.sh("id -u dev")

    def sh(self, script, stdin=""):
        """In a process of the user's manager, as a desktop's terminal would be."""
        run = "systemd-run --user -M dev@ -q --pipe --wait --collect --working-directory=/home/dev"
        self.box.write("/srv/test/script", f"cd {ROOT}\n{script}")
        return self.box.sh(f"{run} sh -e /srv/test/script", stdin)

    def write(self, path, text):
        self.sh(f"cat > .draft; mv .draft {shlex.quote(path)}", text)

    def runs(self, key, status):
        runs = json.loads(self.sh(f"ngn runs {key} --json"))
        return [run for run in runs if run["status"] == status]


@pytest.fixture
def dev(box):
    box.sh("id dev || useradd -m dev; rm -rf /home/dev/.config /home/dev/*")
    box.sh("systemctl restart systemd-logind")  # it does not outlive a test that restarts D-Bus
    user = Dev(box)
    box.sh(f"runuser -u dev -- mkdir {ROOT} && loginctl enable-linger dev")
    box.sh(f"systemctl start user@{user.uid}")
    user.sh("ngn init")
    yield user
    box.sh(f"systemctl stop user@{user.uid}")


def test_run_once_gets_a_scope_from_the_users_manager(box, dev):
    dev.write("tasks/where.yaml", 'schedule: "@manual"\ncommand: id -un; cat /proc/self/cgroup\n')
    dev.write(
        "tasks/stubborn.yaml",
        'schedule: "@manual"\ntimeout: 2s\nkill_after: 1s\n'
        "command: trap '' TERM; (setsid sleep 600 &); sleep 600\n",
    )
    dev.sh("ngn add page.py && ngn run:once page && ngn run:once where")
    dev.sh("! ngn run:once stubborn")

    (run,) = dev.runs("where", "success")
    output = dev.sh(f"ngn logs {run['id']}")
    assert run["executor"] == "scope"
    assert "dev\n" in output
    assert f"/user@{dev.uid}.service/ngn.slice/{run['unit']}" in output
    assert dev.runs("stubborn", "failure")[0]["reason"] == "timeout"
    assert box.run("pgrep -x sleep").stdout == ""


def test_the_user_unit_keeps_a_project_running(box, dev):
    dev.write("tasks/tick.yaml", "every: 1s\ncommand: echo tick; env\n")
    dev.write("tasks/slow.yaml", 'schedule: "@manual"\ncommand: sleep 600\n')
    dev.sh(f"systemctl --user enable --now {UNIT}")
    run = box.wait(lambda: dev.runs("tick", "success"), "a run")[0]
    assert run["executor"] == "scope"
    assert "NOTIFY_SOCKET" not in dev.sh(f"ngn logs {run['id']}")
    box.wait(lambda: "tick" in [line["MESSAGE"] for line in box.journal("-t", "tick")], "output")

    dev.sh(f"systemctl --user reload {UNIT} && ngn trigger slow")
    box.wait_until("pgrep -x sleep")
    dev.sh(f"systemctl --user restart {UNIT}")
    assert dev.runs("slow", "running")

    box.sh(f"systemctl restart user@{dev.uid}")  # as at a reboot
    since = box.now()
    box.wait(lambda: dev.runs("tick", "success")[0]["scheduled_for"] > since, "a later run")
    assert dev.runs("slow", "failure")[0]["reason"] == "killed"


def test_a_login_session_gets_scopes_too(box, dev):
    dev.write("tasks/where.yaml", 'schedule: "@manual"\ncommand: "true"\n')
    login = "systemd-run -q --pipe --wait --collect -p User=dev -p PAMName=login"
    box.sh(f"{login} ngn run:once where --root {ROOT}")

    assert dev.runs("where", "success")[0]["executor"] == "scope"


def test_two_projects_and_the_service_may_share_a_key(box):
    task = 'schedule: "@manual"\ncommand: sleep 600\n'
    box.write("same.yaml", task)
    box.start("same")
    for root in ("/srv/one", "/srv/two"):
        box.sh(f"rm -rf {root}")
        box.write(f"{root}/tasks/same.yaml", task)
        box.sh(f"systemd-run --slice=ngn.slice ngnd --root {root}")
        box.wait_until(f"ngn trigger same --root {root}")

    box.wait_until('test "$(pgrep -c -x sleep)" = 3')
    assert len(box.scopes()) == 3


def test_python_runs_are_forked_in_scopes_of_the_users_manager(box, dev):
    code = "timing = '*/2 * * * * *'\nngn = {}\ndef task(): print(hash('seed'))\n"
    dev.write("tasks/shared.py", code.format({}))
    dev.write("tasks/preloads.py", code.format({"preload": "colorsys"}))
    dev.sh(f"systemctl --user start {UNIT}")

    def last_two_share_a_seed(key):
        runs = dev.runs(key, "success")[:2]
        seeds = {dev.sh(f"ngn logs {run['id']}").split()[-1] for run in runs}
        return len(runs) == 2 and len(seeds) == 1 and runs[0]["executor"] == "scope"

    box.wait(lambda: last_two_share_a_seed("shared"), "forks of the shared template")
    box.wait(lambda: last_two_share_a_seed("preloads"), "forks of the task's template")
    assert "-template.scope" in dev.sh("systemctl --user list-units --full 'ngn-preloads-*'")
