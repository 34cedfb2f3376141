"""What release 0.2.0 wrote, every later one must open whole. Never regenerate these fixtures.

`project` was in /tmp/shop. It was stopped during the second step of `backup` and the first fire of
a backfill of `daily`, which both went on to leave spools. `flaky` waited to retry its second step,
`broken` was acknowledged with its alert unsent, `pulse` was paused, `report` had seen `extract`
succeed, and `orders` had given up one of three queued jobs. The ledger's spare pages were removed.

`jobs.db` is the table of a `Schedule`, after one of its two one-off jobs had run.
"""

import contextlib
import json
import shutil
from pathlib import Path

import pytest

from ngnd import Registry, RowParser, Schedule, SqliteSource
from ngnd.core.run import ResumePoint
from ngnd.store.claimed_files import ClaimedFiles
from ngnd.store.ledger import Ledger
from tests.support import wait_for
from tests.support.project import report

RELEASE = Path(__file__).parents[1] / "fixtures/0.2.0"


@pytest.fixture
def shop(project):
    shutil.copytree(RELEASE / "project", project.root, symlinks=True, dirs_exist_ok=True)
    definitions = (project.root / "tasks/all.yaml").read_text()
    project.write("tasks/all.yaml", definitions.replace("/tmp/shop", str(project.root)))
    (project.root / "inbox").mkdir()
    (project.root / "release").touch()
    return project


def test_spooled_steps_are_stored_and_a_backfill_goes_on(shop):
    shop.start()

    (backup,) = wait_for(lambda: shop.runs("backup", "failure"))
    assert (backup["exit_code"], json.loads(backup["params"])) == (7, {"DB": "crm"})
    assert shop.logs(backup["id"]) == ["crm.dump", "sending crm.dump", "tidied"]
    steps = [(step["name"], step["status"]) for step in report(shop, "show", "backup")["steps"]]
    assert steps == [("dump", "success"), ("upload", "failure"), ("finally", "success")]

    def backfilled():
        return [run for run in shop.runs("daily", "success") if run["trigger"] == "backfill"]

    wait_for(lambda: len(backfilled()) == 3, "the rest of the backfill")
    assert [shop.logs(run["id"]) for run in backfilled()] == [[f"2026-01-0{n}"] for n in (1, 2, 3)]


def test_alerts_rounds_keys_queues_and_events_are_taken_over(shop):
    alerts = shop.write("alerts", "")
    channel = {"command": f'echo "$NGN_TASK $NGN_EVENT" >> {alerts}'}
    shop.configure(f"retention: 36500d\nchannels: {json.dumps({'log': channel})}")
    shop.start()

    shop.trigger("load")
    wait_for(lambda: shop.runs("report", "success"), "the follower")
    assert json.loads(shop.trigger("orders")["result"]) == ["grüße", [1, 2]]
    dead = shop.ngn("queue", "show", "orders", "--db", shop.root / "tasks/orders.db")
    assert "no stock" in dead.stdout, dead.stderr
    wait_for(lambda: "broken failure" in alerts.read_text(), "the alert")
    assert shop.rows("SELECT task, reason FROM pauses") == [
        {"task": "pulse", "reason": "migration"}
    ]
    assert "broken" not in [fault["task"] for fault in report(shop, "status")["faults"]]
    assert "failing: known" in shop.ngn("events", "broken").stdout


def test_a_waiting_retry_and_claimed_files_are_read_whole(shop):
    with contextlib.closing(Ledger(str(shop.root / ".ngn/ledger.sqlite"))) as ledger:
        (retry,) = (run for run in ledger.recovered.runs if run.task == "flaky")
    assert (retry.attempt, retry.retry_of, retry.due_at) == (2, 5, 1798944255249)
    assert retry.params == {"DB": "crm"}
    assert retry.resume == ResumePoint("upload", (("FILE", "crm.dump"),), "e424327fa31f8335")

    with contextlib.closing(ClaimedFiles(str(shop.root / ".ngn/watch.sqlite"))) as claimed:
        (file,) = claimed.load("inbox")
    assert (file.path, file.size) == ("/tmp/shop/inbox/café.csv", 4)


def test_a_programs_waiting_job_runs_and_its_finished_one_does_not(tmp_path):
    reminded = []
    schedule = (
        Schedule()
        .source(SqliteSource(shutil.copy(RELEASE / "jobs.db", tmp_path)))
        .task(RowParser)
        .registry(Registry("remind", lambda ctx: reminded.append(ctx.args["user"])))
        .background()
    )
    schedule.start()
    try:
        wait_for(lambda: reminded, "the waiting job")
        assert schedule.remove("remind/nightly")
    finally:
        schedule.stop()
    assert reminded == ["waiting"]
