"""The alerts.sqlite that release 0.1.0 wrote while its webhook was down.

It holds four alerts for `ops`, a mail that b@x has yet to get, a ping, and notes that `backup` is
failing, `slow` is overrunning, `report` was rejected and must succeed within 26 hours, and the
history is down. Its clocks are those of a new `FakeOutboxClocks`.
"""

import contextlib
import json
import shutil
import sqlite3
from dataclasses import replace
from pathlib import Path

import pytest

from ngnd.core.definitions.fields import parse_defaults
from ngnd.core.problem import Problem
from ngnd.core.run import Run
from ngnd.notify.alert import Alert
from ngnd.notify.channels import parse_channel
from ngnd.notify.notes import AlertNotes
from ngnd.notify.outbox import PING_KIND, AlertOutbox
from ngnd.notify.ping import Ping
from tests.notify.test_notifier import HOUR_MS, FakeOutboxClocks, NotifierDriver
from tests.support import wait_for

FIXTURE = Path(__file__).parents[1] / "fixtures/0.1.0/alerts.sqlite"
UNSENT = ["failure", "overrun", "rejected", "history"]


def query(path, sql, *values):
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        return db.execute(sql, values).fetchall()


@pytest.fixture
def clocks(monkeypatch):
    clocks = FakeOutboxClocks(monkeypatch)
    clocks.move(boot="second")
    return clocks


@pytest.fixture
def scheduler(tmp_path, web, mailbox, clocks, monkeypatch):
    """Started on a copy of the file. `stored` has the bodies of the webhook's alerts."""
    monkeypatch.setattr("ngnd.notify.worker._STOP_TIMEOUT_MS", 9000)
    made = NotifierDriver(tmp_path, web.up())
    mail = parse_channel("mail", {"mail": ["a@x", "b@x"], "smtp": mailbox.up().url})
    made.settings = replace(
        made.settings,
        channels={**made.settings.channels, "mail": mail},
        defaults=parse_defaults({"notify": {"to": "ops"}}, "ngn.yaml"),
    )
    state = Path(made.settings.locations.state)
    state.mkdir(parents=True)
    path = shutil.copy(FIXTURE, state)
    redirect = "UPDATE letters SET body = json_set(body, '$.url', ?) WHERE kind = 'ping'"
    query(path, redirect, f"{web.url}/check")
    bodies = query(path, "SELECT body FROM letters WHERE lane = 'ops' ORDER BY rowid")
    made.stored = [json.loads(body) for (body,) in bodies]
    made.restart()
    wait_for(lambda: len(web.calls) == 5 and mailbox.messages, "everything to be delivered")
    [made.ping] = [call for call in web.calls if call.path.startswith("/check")]
    web.calls.remove(made.ping)
    yield made
    made.notifier.close()


def test_every_unsent_message_is_delivered_whole(scheduler, web, mailbox):
    assert web.events == UNSENT
    for sent, stored in zip(web.alerts, scheduler.stored, strict=True):
        assert sent.items() >= stored.items()
    assert mailbox.recipients == [["b@x"]]
    assert "disk full: grüße" in mailbox.messages[0].get_content()
    assert scheduler.ping.path.startswith("/check?rid=")
    assert scheduler.ping.body == "beat on web-1, run 3: success\n"


def test_what_was_reported_is_not_reported_again_and_recovers(scheduler):
    scheduler.define("backup")
    scheduler.end("success", "backup")  # has the id of the run that failed, so it is a repeat
    scheduler.ids = iter(range(10, 100))
    scheduler.end("failure", "backup")
    scheduler.define("slow", overrun=True)
    scheduler.notifier.overran(scheduler.tasks["slow"], Run(next(scheduler.ids), "slow", 0))
    scheduler.notifier.problems_changed([Problem("report.yaml", 3, None, "bad", "report")])
    scheduler.notifier.health_changed("history", "still full")
    assert scheduler.delivered_events() == UNSENT
    scheduler.end("success", "backup")
    scheduler.notifier.health_changed("history", None)
    assert scheduler.delivered_events() == [*UNSENT, "recovery", "recovery"]


def test_what_was_reported_gets_its_reminder(scheduler, web, clocks):
    def report_again():
        scheduler.notifier.problems_changed([Problem("report.yaml", 3, None, "bad", "report")])
        scheduler.notifier.health_changed("history", "still full")

    scheduler.define("backup")
    report_again()
    scheduler.restart(lambda: clocks.move(up=25 * HOUR_MS))
    report_again()
    wait_for(lambda: len(web.calls) == len(UNSENT) + 3, "the reminders")
    assert sorted(web.events[len(UNSENT) :]) == ["failure", "history", "rejected"]


def test_this_release_writes_the_same_format(tmp_path):
    shutil.copy(FIXTURE, tmp_path)
    with contextlib.closing(AlertOutbox(str(tmp_path))) as outbox:
        messages = outbox.sync()
        assert len(messages) == 6
        for message in messages:
            body = outbox.read_body(message)
            assert (Ping if message.kind == PING_KIND else Alert).from_json(body).to_json() == body
        notes = AlertNotes(outbox)
        for key in ("backup", "report", "slow"):
            notes.set_task_state("copy", notes.task_state(key))
            # The engine now counts toward `stale`, from which the first value used to.
            assert outbox.get_note("task copy")[1:5] == outbox.get_note(f"task {key}")[1:]
