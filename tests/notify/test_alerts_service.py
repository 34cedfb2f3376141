"""Alerts from the installed service."""

import json
import time

import pytest

from tests.support import testbed
from tests.support.service import Service

SETTINGS = """
channels:
  script:
    command: '{ id -nG; cat; } > /srv/test/.draft && mv /srv/test/.draft /srv/test/$NGN_EVENT'
"""


def test_a_command_channel_runs_as_ngn(box):
    box.write("/etc/ngn.yaml", SETTINGS, 0o600)
    box.define("job", command="echo the cause; exit 3", notify={"to": "script"})
    run = box.trigger("job")
    text = box.wait_until("cat /srv/test/failure")
    assert text.startswith("ngn\n[ngn] ")
    assert text.endswith(f"the cause\n\nSee more: ngn show {run['id']}")
    assert box.sh("ngn notify-test script > /dev/null && head -1 /srv/test/test").strip() == "ngn"
    assert box.sh("stat -c %a /var/lib/ngn/state/alerts.sqlite").strip() == "600"


def test_mail_for_a_missing_sendmail_can_be_given_up(box):
    box.define("job", command="false", notify={"to": "mailto:root"})
    box.trigger("job")
    box.wait(lambda: box.ngn("status")["troubles"], "the mail to fail")
    box.define("job", command="true")
    box.trigger("job")
    box.wait(lambda: box.ngn("status")["ok"], "the mail to be dropped")


TLS_SERVER = """
import http.server, ssl

class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()

server = http.server.HTTPServer(("127.0.0.1", 8443), Handler)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("/srv/test/server.crt", "/srv/test/server.key")
server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()
"""
PRIVATE_CA = """set -e; cd /srv/test
key="-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
openssl req -x509 $key -subj /CN=private-ca -keyout ca.key -out ca.crt
openssl req $key -subj /CN=localhost -addext subjectAltName=DNS:localhost -keyout server.key |
    openssl x509 -req -CA ca.crt -CAkey ca.key -copy_extensions copy -out server.crt
systemd-run -q --unit tls-server python3 /srv/test/server.py
"""


def test_a_private_ca_works_once_the_host_trusts_it(box):
    box.write("/etc/ngn.yaml", "channels: {hook: {webhook: 'https://localhost:8443/'}}", 0o600)
    box.write("/srv/test/server.py", TLS_SERVER)
    installed = "/usr/local/share/ca-certificates/private.crt"
    box.sh(PRIVATE_CA)
    try:
        box.wait_until("ngn notify-test hook 2>&1 | grep 'certificate verify failed'")
        box.sh(f"cp /srv/test/ca.crt {installed} && update-ca-certificates")
        box.sh("ngn notify-test hook")
    finally:
        box.sh(f"systemctl stop tls-server; rm -f {installed}; update-ca-certificates")


def test_a_typo_in_the_settings_stops_no_job_at_the_next_restart(box):
    box.write("/etc/ngn.yaml", SETTINGS + "db_path: /var/lib/ngn/other.sqlite\n", 0o600)
    box.define("job", command="true")
    box.sh("systemctl restart ngnd")
    box.write("/etc/ngn.yaml", SETTINGS + "db_path: [", 0o600)
    box.sh("systemctl restart ngnd && ngn trigger job --wait")
    assert "the settings were rejected" in box.wait_until("cat /srv/test/rejected")
    assert box.sh("stat -c '%a %U' /var/lib/ngn/state/last-good.yaml") == "600 root"
    reader = box.run("setpriv --reuid nobody --regid adm --clear-groups ngn status")
    assert (reader.returncode, "last good settings" in reader.stdout) == (1, True), reader.stderr


def test_without_a_sendmail_doctor_says_that_nobody_will_be_told(box):
    box.define("job", command="false")
    box.trigger("job")
    [finding] = [each for each in box.ngn("doctor")["checks"] if each["name"] == "alerts"]
    assert finding["detail"].startswith("nobody will be told if job fails")
    assert box.ngn("status")["troubles"] == []
    box.sh("test ! -e /var/lib/ngn/state/alerts.sqlite")


@pytest.fixture(scope="module")
def exim_host(boot, deb):
    host = boot(testbed.Box, extra=[deb, "exim4-daemon-light"])
    yield host
    host.down()


@pytest.fixture
def mailing_box(exim_host):
    """A new service with no settings, on a host with a mailer and no mail."""
    box = Service(exim_host)
    box.reset()
    box.sh("rm -f /var/mail/mail")
    return box


def subjects(box):
    # Exim delivers nothing as root, so Debian gives root's mail to the user `mail`.
    return box.run("sed -n 's/^Subject: [^:]*: //p' /var/mail/mail").stdout.splitlines()


@pytest.mark.xdist_group("exim")
@pytest.mark.parametrize(
    ("daily_count", "expected"), [(0, []), (3, ["3 tasks are behind after an outage"])]
)
def test_a_reboot_alerts_once_and_only_for_tasks_that_do_not_soon_fire_again(
    mailing_box, daily_count, expected
):
    box = mailing_box
    due = time.gmtime(due_s := box.now() // 1000 + 8)
    schedules = [f"{due.tm_sec} * * * * *"] * 200
    schedules += [f"{due.tm_sec} {due.tm_min} {due.tm_hour} * * *"] * daily_count
    tasks = [
        {"key": f"t{number}", "schedule": schedule, "grace": "1s", "command": "true"}
        for number, schedule in enumerate(schedules)
    ]
    box.write("many.yaml", json.dumps(tasks))
    box.sh("ngn reload && systemctl stop ngnd")
    box.wait(lambda: box.now() // 1000 > due_s + 1, "the fires to be missed")
    box.host.reboot()
    missed = "SELECT * FROM task_runs WHERE skip_reason = 'missed'"
    box.wait(lambda: len(box.rows(missed)) == len(tasks), "the missed fires")
    # This alert waits as theirs would, and so comes after them.
    box.define("last", command="true", notify={"to": "mailto:root", "stale": "1s"})
    box.wait(lambda: "last has not" in str(subjects(box)), "the last mail")
    box.wait(lambda: len(subjects(box)) > len(expected), "the outage's mail")
    assert [line for line in subjects(box) if not line.startswith("last ")] == expected


@pytest.mark.xdist_group("exim")
def test_with_exim_and_no_settings_root_gets_a_failure_and_its_recovery(mailing_box):
    box = mailing_box

    def thread_count():
        return int(box.sh(f"ls /proc/{box.daemon_pid()}/task | wc -l"))

    box.define("fine", command="true")
    box.define("quiet", command="false", notify="none")
    box.define("job", command="echo the cause; test -e /srv/test/fixed")
    box.trigger("fine")
    box.trigger("quiet")
    box.sh("test ! -e /var/lib/ngn/state/alerts.sqlite")
    idle_threads = thread_count()
    box.trigger("job")
    box.trigger("job")
    box.wait(lambda: subjects(box), "the first mail")
    box.sh("systemctl restart ngnd; touch /srv/test/fixed")
    box.trigger("job")
    box.wait(lambda: len(subjects(box)) > 1, "the second mail")
    box.sh("systemctl restart ngnd")
    box.trigger("job")
    assert subjects(box) == ["job failed (exit code 1)", "job has recovered"]
    assert "\nthe cause\n" in box.sh("grep -A99 '^To: root' /var/mail/mail")
    box.wait(lambda: thread_count() <= idle_threads, "the daemon to be as small as before")
