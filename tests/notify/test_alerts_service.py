"""Alerts from the installed service."""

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
