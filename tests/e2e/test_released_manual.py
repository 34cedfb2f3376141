"""The examples in the manual of release 0.1.0 that need a whole host.

The test_manual.py of each area runs the others, through the `manual` fixture.
"""

import pytest

from tests.support import release

LIVE_PROJECT = """
mkdir /srv/test/project && cd /srv/test/project
{first_steps}
systemd-run -q --unit live --working-directory "$PWD" ngn run
"""


@pytest.fixture
def examples(released_source):
    return lambda page, language: release.examples(released_source / page, language)


def run_script(box, script):
    return box.sh(f"set -e; cd /srv/test\n{script}")


def test_the_first_task_of_the_readme(box, examples):
    box.write("tidy.yaml", *examples("README.md", "yaml"))
    _, commands = examples("README.md", "sh")
    assert commands.splitlines()[-1].startswith("sudo ngn ui")  # which never returns
    box.sh("ngn reload")
    output = run_script(box, commands.rpartition("sudo ngn ui")[0])
    assert "tidy" in output and box.runs("tidy", "trigger = 'manual'")[0]["status"] == "success"


def test_reading_the_journal_and_the_next_fires(box, examples):
    box.define("backup", command="echo saved")
    box.trigger("backup")
    (commands,) = examples("man/ngn-history.5.md", "")
    for command in commands.splitlines():
        box.wait_until(f"{command} | grep saved")
    assert run_script(box, *examples("man/ngn-schedules.7.md", "sh")).count("02:30") >= 3


def test_moving_a_users_crontab(box, examples):
    box.sh("id app || useradd -m app; echo '5 4 29 2 * /bin/echo moved' | crontab -u app -")
    (commands,) = examples("man/ngn-crontab.7.md", "sh")
    # crontab sees an edit by the file's time, in whole seconds.
    run_script(box, f"export EDITOR='sleep 1; sed -i /moved/d'\n{commands}")
    box.sh("ngn reload")
    (task,) = box.ngn("list")
    assert box.logs(box.trigger(task["key"])) == ["moved"]


def test_the_live_editor_and_its_endpoint(box, examples):
    box.host.apt(["jq"])
    *_, first_steps = examples("man/ngn.1.md", "sh")
    _, _, start, send = examples("man/ngn-ui.1.md", "")
    dashboard = start.splitlines()[1]
    try:
        box.sh(LIVE_PROJECT.format(first_steps=first_steps))
        box.wait_until("test -e /srv/test/project/.ngn/live.json")
        assert '"run"' in run_script(box, f"cd project\n{send}")
        box.sh(f"systemd-run -q --unit ui --working-directory /srv/test/project {dashboard}")
        box.wait_until("journalctl -u ui | grep http://127.0.0.1:3000")
    finally:
        box.run("systemctl stop live ui")
