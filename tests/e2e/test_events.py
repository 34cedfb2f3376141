"""The record of who did what, on the installed service."""

# ruff: noqa: F811 (pytest finds the imported fixtures by their names)

from tests.e2e.test_dashboard import TRIGGER, open_on
from tests.support.browser import browser, servers, tab  # noqa: F401


def test_the_table_and_the_journal_tell_a_tasks_story(box, tab, servers):
    box.sh("id alice || useradd alice; echo 'alice ALL=NOPASSWD: ALL' > /etc/sudoers.d/alice")
    box.define("job", command="true", env={"TOKEN": "first"})
    box.trigger("job")
    box.define("job", command="true", env={"TOKEN": "second"}, timeout="1m")
    box.sh("ngn reload")
    box.define("job", comand="true")
    box.run("ngn reload")
    box.sh("cd / && runuser -u alice -- sudo ngn pause job --for 1h --reason 'disk swap'")
    assert "error" not in tab.evaluate(TRIGGER, open_on(tab, servers, box) + "trigger")
    box.sh("rm /etc/ngn.d/job.yaml /etc/sudoers.d/alice; ngn reload")

    events = box.ngn("events", "job")[::-1]
    story = [
        ("added", None, None, None),
        ("trigger", "root", None, "command"),
        ("changed", None, None, None),
        ("rejected", None, None, None),
        ("pause", "root", "alice", "command"),
        ("trigger", "root", None, "dashboard"),
        ("removed", None, None, None),
    ]
    assert [(e["action"], e["account"], e["login"], e["via"]) for e in events] == story
    assert events[2]["detail"].startswith("timeout, env, in /etc/ngn.d/job.yaml")
    assert "alice as root" in box.sh("ngn events")

    box.wait(lambda: box.journal("NGN_EVENT=removed"), "the last entry")
    entries = box.journal("NGN_EVENT_TASK=job")
    fields = ("NGN_EVENT", "NGN_ACCOUNT", "NGN_LOGIN", "NGN_VIA")
    assert [tuple(entry.get(name) for name in fields) for entry in entries] == story
    assert entries[4]["MESSAGE"] == "pause of job by alice as root: for 1h: disk swap"
    assert "second" not in str([entries, events])
