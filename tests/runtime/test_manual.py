"""The examples of ngn-tasks(7) and ngn-queues(7), run as they are printed."""

import json
import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support import need
from tests.support.release import examples
from tests.support.tasks import trigger

MAN = Path(__file__).parents[2] / "man"


def files(page):
    """The page's Python examples, by the path in each one's first line."""
    return {re.match(r"# (\S+\.py)", code)[1]: code for code in examples(page, "python")}


def python(project, *arguments, **options):
    options = {"cwd": project.root, "capture_output": True, "text": True, **options}
    return subprocess.run([sys.executable, *arguments], **options)


@pytest.fixture
def load(project, site, manual):
    def load(page):
        # Paused before they are saved, so that only the test runs them.
        project.write(".env", f"SITE={site.url}\n")
        project.start().ask("pause", task="*", duration=None, reason="")
        paths = [project.write(path, code) for path, code in files(manual / page).items()]
        return [path.stem for path in paths if path.parent.name == "tasks"]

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


def test_the_queue_examples(project, site, load, manual):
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
    (command,) = examples(manual / "ngn-queues.7.md", "sh")
    for arguments in (["--db", "tasks/pages.db", query], shlex.split(command)[2:]):
        assert re.search(rf"parked\W+{stats['parked']}\b", sql(project, *arguments))
    if manual == MAN:  # the example is newer than release 0.1.0
        submit = "from web import submit; print(submit('a'), submit('a'))"
        submitted = python(project, "-c", submit)
        assert submitted.stdout == "True False\n", submitted.stderr


def test_the_pytest_example_passes_with_no_scheduler(project):
    for path, code in files(MAN / "ngn-tasks.7.md").items():
        project.write(path, code)
    done = python(project, "-c", "import pytest; pytest.main(['-q', '--basetemp=scratch'])")
    assert "1 passed" in done.stdout, done.stdout
    assert not (project.root / ".ngn").exists()


MISTAKES = """
from ngnd import Job, Queue, TaskContext
from tasks.read import Page

async def task(ctx: TaskContext, pages: Queue[Page], job: Job[Page]) -> str:
    await pages.work(lambda job: job.payload["url"])
    await pages.work(lambda job, handle: handle.give_up())
    pages.add([{"key": 1, "payload": {"url": "a"}, "delay": "1m"}])
    pages.add({"paylod": {"url": "a"}})  # wrong
    pages.add({"payload": {"uri": "a"}})  # wrong
    ctx.queue("untyped").add({"priorty": 1})  # wrong
    print(job.atempts)  # wrong
    print(pages.claim()[0].payload["uri"])  # wrong
    return await ctx.run.signal
"""


def test_the_examples_pass_a_strict_type_check_and_a_misspelt_field_does_not(project):
    need(find_spec("mypy"), "mypy is not installed")
    sources = files(MAN / "ngn-tasks.7.md") | files(MAN / "ngn-queues.7.md")
    sources |= {"tasks/__init__.py": "", "mistakes.py": MISTAKES}
    paths = [project.write(path, code) for path, code in sources.items()]
    options = ["--strict", "--follow-imports=silent", f"--cache-dir={project.root}/cache"]
    done = python(project, "-m", "mypy", *options, *paths, cwd=MAN.parent)
    lines = enumerate(MISTAKES.splitlines(), 1)
    expected = {f"mistakes.py:{number}" for number, line in lines if line.endswith("# wrong")}
    assert set(re.findall(r"(\w+\.py:\d+): error", done.stdout)) == expected, done.stdout
