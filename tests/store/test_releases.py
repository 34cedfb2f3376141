"""What each release wrote, every later one must open whole. Never regenerate these fixtures."""

import shutil
from pathlib import Path

import pytest

from tests.support import wait_for

RELEASES = sorted((Path(__file__).parents[1] / "fixtures").glob("*/ledger.sqlite"))
COUNT = """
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
    project.write("tasks/count.py", COUNT)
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
