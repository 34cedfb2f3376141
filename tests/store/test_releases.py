"""What each release wrote, every later one must open whole. Never regenerate these fixtures."""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import pytest

from ngnd.core.chains import Round, UpstreamOutcome
from ngnd.core.run import Pause, Run, RunRequest, TaskState
from ngnd.store.ledger import Ledger
from tests.support import wait_for

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASES = sorted(FIXTURES.glob("*/ledger.sqlite"))
# The state of a project in /tmp/shop, stopped while `flaky` waited for a retry, `pulse` was paused
# and `report` had seen `extract` succeed, but not yet `load`.
WAITING = FIXTURES / "0.1.0/waiting"
WAITING_FILES = [f"{key}.yaml" for key in ("extract", "flaky", "load", "off", "pulse", "report")]
COUNT_TASK = """
    timing = "@manual"
    def task(ctx):
        return ctx.kv.get("seen")
"""


@pytest.mark.parametrize("release", [path.parent for path in RELEASES], ids=lambda path: path.name)
def test_a_history_a_ledger_and_a_spool_are_taken_over(project, release):
    """The release was stopped in the middle of `held`, which then ended and left a spool."""
    shutil.copytree(release / "spool", project.root / ".ngn/spool")
    shutil.copy(release / "ledger.sqlite", project.root / ".ngn")
    shutil.copy(release / "ngn.sqlite", project.root)
    project.write("tasks/count.py", COUNT_TASK)
    project.write("tasks/held.yaml", "schedule: '@manual'\ncommand: 'true'")
    project.start()

    (held,) = wait_for(lambda: project.runs("held", "failure"))
    assert (held["reason"], held["exit_code"]) == ("exit", 7)
    assert project.logs(held["id"]) == ["before", "after"]
    (counted,) = project.runs("count")
    assert (counted["result"], project.logs(counted["id"])) == ('{"seen": 1}', ["counted"])
    assert project.rows("SELECT label FROM timings") == [{"label": "counting"}]
    assert project.rows("SELECT task, reason FROM pauses") == [{"task": "count", "reason": "audit"}]
    (version,) = project.rows("SELECT code FROM task_versions WHERE id = ?", counted["version_id"])
    assert "ctx.timing.start" in version["code"]
    assert project.trigger("count")["result"] == '"1"'


def test_a_waiting_retry_a_timed_pause_and_task_states_are_read_whole(tmp_path):
    with contextlib.closing(Ledger(shutil.copy(WAITING / "ledger.sqlite", tmp_path))) as ledger:
        recovered = ledger.recovered
    retry = Run(
        id=2,
        task="flaky",
        scheduled_for=1798907304389,
        request=RunRequest("manual"),
        attempt=2,
        retry_of=1,
        detail="waiting to retry run 1",
        due_at=1798910904398,
        version="111621bffafe4e74",
        held_locks=("db",),
    )
    assert recovered.runs == [retry]
    assert recovered.pauses == {"pulse": Pause(1798907304348, 2114267304348, "migration")}
    assert (recovered.last_id, recovered.boot) == (4, "f11a20eb-cb32-4305-b205-00cf0eb98fe1")
    manual = {"cursor": 1798907304306, "timing": "@manual UTC"}
    assert recovered.task_states == {
        "café": TaskState(**manual),
        "extract": TaskState(**manual, last_success_at=1798907304408),
        "flaky": TaskState(**manual),
        "load": TaskState(**manual),
        "off": TaskState(),
        "pulse": TaskState(
            cursor=1798907307000, timing="every 1s UTC", paused_row=(4, 1798907305000, 3)
        ),
        "report": TaskState(
            cursor=1798907304306,
            timing="after extract, load UTC",
            round=Round({"extract": UpstreamOutcome("extract")}),
        ),
    }


def test_last_good_versions_run_and_waiting_work_continues(project):
    state = shutil.copytree(WAITING, project.root / ".ngn")
    with contextlib.closing(sqlite3.connect(state / "last-good.sqlite")) as db, db:
        db.execute(  # they hold full paths, so move them to this project
            """UPDATE definitions SET written = replace(written, ?1, ?2),
                source = CAST(replace(source, ?1, ?2) AS BLOB),
                unit = CAST(replace(unit, ?1, ?2) AS BLOB)""",
            ("/tmp/shop", str(project.root)),
        )
    for name in (*WAITING_FILES, "café.py"):
        project.write(f"tasks/{name}", "[ broken")
    project.start()

    tasks = project.rows("SELECT key, enabled, schedule FROM tasks WHERE defined ORDER BY key")
    assert [tuple(task.values()) for task in tasks] == [
        ("café", 1, "@manual"),
        ("extract", 1, "@manual"),
        ("flaky", 1, "@manual"),
        ("load", 1, "@manual"),
        ("off", 0, "@daily"),
        ("pulse", 1, "every 1s"),
        ("report", 1, "after extract, load"),
    ]
    assert json.loads(project.trigger("café")["result"]) == "crème"
    project.ngn("kill", "flaky")  # unless its time has come, this ends the wait and writes its row
    (retry,) = wait_for(lambda: project.runs("flaky"))
    assert (retry["id"], retry["attempt"], retry["retry_of"]) == (2, 2, 1)
    assert project.runs("report") == []
    project.trigger("load")
    (report,) = wait_for(lambda: project.runs("report", "success"))
    assert project.logs(report["id"]) == ["report"]
