"""The examples of ngn-tasks(7) and ngn-queues(7), run as they are printed."""

import json
import re
import shlex
from pathlib import Path

import pytest

from tests.support.tasks import trigger

MAN = Path(__file__).parents[2] / "man"


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (MAN / page).read_text(), re.DOTALL)


@pytest.fixture
def load(project, site):
    def load(page):
        # Paused before they are saved, so that only the test runs them.
        project.write(".env", f"SITE={site.url}\n")
        project.start().ask("pause", task="*", duration=None, reason="")
        names = [re.match(r"# tasks/(\w+)\.py", code)[1] for code in examples(page, "python")]
        for name, code in zip(names, examples(page, "python"), strict=True):
            project.write(f"tasks/{name}.py", code)
        return names

    return load


def sql(project, *arguments):
    done = project.ngn("sql", *arguments, cwd=project.root)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_task_examples(project, site, load):
    assert load("ngn-tasks.7.md") == ["scrape", "sync", "backlog", "visits", "polite"]
    assert trigger(project, "scrape")["result"] == {"length": 5}
    assert trigger(project, "polite")["result"] == 200
    assert [trigger(project, "visits")["result"] for _ in range(2)] == [3, 6]
    assert (project.root / "tasks/visits.db").exists()
    letter = project.write("inbox/a.txt", "dear reader")
    assert (trigger(project, "backlog")["log"], letter.exists()) == ("dear reader", False)

    assert trigger(project, "sync")["log"] == "in sync"
    site.pages["/account"] = 401, "", {}
    refused = trigger(project, "sync")
    assert (refused["status"], refused["attempt"]) == ("failure", 1)
    code = (project.root / "tasks/sync.py").read_text()
    project.write("tasks/sync.py", code.replace('"last-run", ', '"paused", "1" or '))
    trigger(project, "sync")
    skipped = trigger(project, "sync")
    assert (skipped["status"], skipped["log"]) == ("skipped", "")

    counts = sql(project, "SELECT status, COUNT(*) FROM task_runs GROUP BY status")
    assert re.search(r"failure\W+2\b.*success\W+6\b", counts, re.DOTALL)
    errors = sql(project, "SELECT * FROM logs WHERE status = 'error' ORDER BY id DESC", "--json")
    assert "no sync: HTTP Error 401" in json.loads(errors)[0]["value"]
    query = "SELECT id, skip_reason FROM task_runs WHERE status = 'skipped' ORDER BY id DESC"
    assert skipped["skip_reason"] in sql(project, query)


def test_the_queue_examples(project, site, load):
    assert load("ngn-queues.7.md") == ["find", "read", "crawl", "curate"]
    site.pages["/links"] = 200, " ".join(f"{site.url}/{n}" for n in [*range(14), 0]), {}
    site.pages["/3"] = 500, "", {}
    site.pages["/12"] = 429, "", {}
    assert trigger(project, "find")["result"] == {"found": 15, "added": 14}
    assert trigger(project, "find")["result"]["added"] == 0
    read = trigger(project, "read")["result"]
    assert [read[name] for name in ("done", "failed", "remaining")] == [9, 1, 5]
    crawl = trigger(project, "crawl")["result"]
    assert (crawl["released"], crawl["stopped_groups"]) == (1, ["127.0.0.1"])
    stats = trigger(project, "curate")["result"]
    assert (stats["done"], stats["parked"]) == (9 + crawl["done"], 6 - crawl["done"])

    query = "SELECT status, COUNT(*) FROM _ngn_jobs GROUP BY 1"
    (command,) = examples("ngn-queues.7.md", "sh")
    for arguments in (["--db", "tasks/pages.db", query], shlex.split(command)[2:]):
        assert re.search(rf"parked\W+{stats['parked']}\b", sql(project, *arguments))
