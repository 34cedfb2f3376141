"""The recipes of ngn-howto(7), followed as they are printed.

test_check.py runs the playbook, on a host that has Ansible.
"""

import os
import re
import signal
import subprocess

from tests.support import wait_for
from tests.support.images import CHECKOUT
from tests.support.project import BIN

PAGE = (CHECKOUT / "man/ngn-howto.7.md").read_text()


def blocks(heading):
    """The language and the text of each example in a section."""
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    found = re.findall(r"^```(\w+)\n(.*?)^```", section, re.MULTILINE | re.DOTALL)
    assert found, heading
    return found


def follow(box, heading):
    """Save the section's files and run its commands. Returns what they print."""
    output = ""
    for language, text in blocks(heading):
        if language == "yaml":
            box.write(re.match(r"# (\S+)", text)[1], text)
        else:
            output += box.sh(f"set -e; cd /srv/test\n{text}")
    return output


def test_a_first_job(box):
    assert "Hello from ngn" in follow(box, "A first job")
    assert re.search(r"User +ngn ", box.sh("ngn show hello"))


def test_a_backup_with_alerts_and_finding_out_why_it_did_not_run(box):
    follow(box, "A backup with alerts")
    assert "rejected" not in [event["action"] for event in box.ngn("events", "backup")]
    assert "etc/ngn.yaml" in box.sh("tar -tzf /var/backups/etc-*.tar.gz").split()
    assert box.sh("stat -c %a /var/backups/etc-*.tar.gz; rm /var/backups/etc-*.tar.gz") == "600"
    box.wait_until("journalctl -q -t ngn-alert | grep .")
    assert "success" in follow(box, "Why did it not run?")


def test_moving_off_cron_and_timers(box):
    units = "/run/systemd/system"
    box.sh("id app || useradd -m app; echo '5 4 29 2 * echo from cron' | crontab -u app -")
    box.write(f"{units}/report.service", "[Service]\nType=oneshot\nExecStart=echo from a timer\n")
    box.write(
        f"{units}/report.timer", "[Timer]\nOnCalendar=yearly\n[Install]\nWantedBy=timers.target\n"
    )
    box.sh("systemctl daemon-reload && systemctl enable --now report.timer")
    try:
        follow(box, "Moving off cron and timers")
    finally:
        box.sh(f"systemctl disable --now report.timer; rm {units}/report.*")
    box.sh("ngn reload")
    printed = [box.logs(box.trigger(task["key"])) for task in box.ngn("list")]
    assert sorted(printed) == [["from a timer"], ["from cron"]]


def test_a_project_in_the_foreground(tmp_path):
    [(_, script)] = blocks("In a container with no systemd")
    env = {**os.environ, "PATH": f"{BIN}:{os.environ['PATH']}"}
    log = tmp_path / "log"

    def is_scheduling():
        assert shell.poll() is None, log.read_text()
        return "1 task" in log.read_text()

    with log.open("w") as file:
        shell = subprocess.Popen(
            ["sh", "-ec", script], cwd=tmp_path, env=env, stdout=file, stderr=file
        )
    try:
        wait_for(is_scheduling, "the scheduler to start", seconds=90)
    finally:
        shell.send_signal(signal.SIGINT)
    assert shell.wait(60) in (0, 130), log.read_text()
