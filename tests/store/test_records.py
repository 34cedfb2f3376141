"""The ledger's stored names, which do not depend on attribute names."""

import contextlib
import dataclasses
import json
import shutil
import sqlite3
from pathlib import Path

import pytest

from ngnd.core.backfill import Backfill
from ngnd.core.chains import Blocker, ChainLink, Round, SideChain, SideRound, UpstreamOutcome
from ngnd.core.faults import Fault
from ngnd.core.queues import QueueCount
from ngnd.core.run import Pause, ResumePoint, Run, RunRequest, TaskState
from ngnd.core.watch import FinishedFile, WatchedFile
from ngnd.store import records
from ngnd.store.ledger import Ledger

RELEASE = Path(__file__).parents[1] / "fixtures/0.1.0"
BLOCKER = Blocker("a", 1, "paused", asked_for=True)
OUTCOME = UpstreamOutcome("a", 1, 2, 3, 4, BLOCKER, "b", True, {"DB": "c"}, "d")


def edit(path, script):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def with_distinct_values(record_class, **given):
    """An instance in which no attribute has its default, or the value of another."""
    values = {
        field.name: (number,) if field.default == () else number
        for number, field in enumerate(dataclasses.fields(record_class), 100)
    }
    return record_class(**values | given)


@pytest.mark.parametrize(
    ("record", "encode", "decode"),
    [
        (
            with_distinct_values(
                Run,
                status="running",
                request=with_distinct_values(
                    RunRequest,
                    resume=ResumePoint("a", (("B", "c"),)),
                    alone=True,
                    for_time=7,
                    link=ChainLink((1, 2), "a", True, SideChain("b", 3), 4),
                    blocked_by=BLOCKER,
                    file=WatchedFile("/a", 1, 2, 3),
                ),
                params={"DB": "é"},
                resume=ResumePoint("d", (("E", "f"),), "digest"),
            ),
            records.encode_ledger_run,
            records.decode_run,
        ),
        (
            with_distinct_values(
                TaskState,
                queues=(QueueCount("/a.db", "q", 2, 3),),
                faults=(Fault(*range(len(Fault._fields))),),
                round=Round({"a": OUTCOME}, {"b": OUTCOME._replace(task="b")}, ("c",), [OUTCOME]),
                side_rounds={SideChain("a", 1): SideRound({"a": OUTCOME}, "b")},
                backfill=with_distinct_values(Backfill),
                finished_files=(FinishedFile(WatchedFile("/a", 1, 2, 3), 4),),
            ),
            records.encode_task_state,
            records.decode_task_state,
        ),
        (with_distinct_values(Pause), records.encode_pause, records.decode_pause),
    ],
)
def test_every_attribute_has_a_stored_name(record, encode, decode):
    assert decode(json.loads(json.dumps(encode(record)))) == record


def test_unknown_names_in_the_ledger_do_not_stop_start_up(project):
    (project.root / ".ngn").mkdir()
    ledger = shutil.copy(RELEASE / "ledger.sqlite", project.root / ".ngn")
    for table in ("runs", "standings", "pauses"):
        edit(ledger, f"UPDATE {table} SET value = json_set(value, '$.from_the_future', 1)")
    edit(ledger, "INSERT INTO facts VALUES ('from_the_future', '1')")
    for key in ("count", "held"):
        project.write(f"tasks/{key}.yaml", "schedule: '@manual'\ncommand: 'true'")
    project.start()
    assert project.trigger("count")["id"] == 3
    assert [run["id"] for run in project.runs("held")] == [2]
    assert project.rows("SELECT task, reason FROM pauses") == [{"task": "count", "reason": "audit"}]


@pytest.mark.parametrize("value", ["not json", "{}", "[]", "7"])
def test_a_ledger_with_a_damaged_record_is_set_aside(tmp_path, value):
    ledger = shutil.copy(RELEASE / "ledger.sqlite", tmp_path)
    edit(ledger, f"UPDATE runs SET value = '{value}'")
    with contextlib.closing(Ledger(ledger)) as new:
        assert (new.recovered.fault, new.recovered.runs) == ("was damaged", [])
    with contextlib.closing(sqlite3.connect(f"{ledger}.damaged")) as old:
        assert old.execute("SELECT value FROM runs").fetchall() == [(value,)]
