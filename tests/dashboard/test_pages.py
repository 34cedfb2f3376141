"""What the pages say, for histories made by hand."""

import json
import random
import re
import shutil
import time
from pathlib import Path

import pytest

from ngnd.api.history import History
from ngnd.api.timeline import TimelineCells
from ngnd.core import locations
from ngnd.core.faults import DEAD, OVERDUE, Fault, encode_fault
from ngnd.dashboard import console, versions
from ngnd.dashboard.site import Site
from tests.support import histories
from tests.support.dashboard import DashboardClient, text_of
from tests.support.histories import HOUR, MINUTE
from tests.support.history_rows import NOW, add_logs, add_run, add_task


def listed_runs(pages):
    return [int(run) for page in pages for run in re.findall(r'/runs/(\d+)[^"]*">\1<', page)]


def test_before_there_is_a_history_pages_are_empty_and_no_file_is_made(tmp_path):
    project = locations.project(str(tmp_path))
    dashboard = DashboardClient(Site(project.history, project))
    assert "No tasks yet" in dashboard.page("")
    assert "There are no runs" in dashboard.page("runs")
    assert not list(tmp_path.iterdir())
    histories.build(project.history, runs=200)
    assert "The scheduler is not running" in text_of(dashboard.page(""))


def test_a_history_that_the_first_release_wrote_last_has_every_page(tmp_path):
    released = Path(__file__).parents[1] / "fixtures/0.1.0/ngn.sqlite"
    site = Site(shutil.copy(released, str(tmp_path)))
    dashboard = DashboardClient(site)
    for page in ("", "?span=next+24h", "tasks", "logs", "queues", "events"):
        dashboard.page(page)
    runs = listed_runs(dashboard.pages("runs"))
    assert runs
    for run in runs:
        assert f"run {run}" in dashboard.page(f"runs/{run}")
    for key in re.findall(r'class="key"[^>]*>([^<]+)</a>', dashboard.page("tasks")):
        for page in ("task", "task/versions", "task/keys"):
            assert f"<h1>{key}</h1>" in dashboard.page(page, key=key)


def test_the_overview_says_why_a_task_is_failing(busy_history):
    said = text_of(DashboardClient(Site(str(busy_history))).page(""))
    assert re.search(
        "failing backup exited with code 1 starting: [^:]* pg_dump: .* No space left", said
    )


def test_a_failure_without_a_reason_still_has_a_link_to_its_run(db, dashboard):
    add_task(db)
    run = add_run(db, status="failure")
    db.execute("UPDATE tasks SET failures_in_row = 1")
    assert f'/runs/{run}">failure</a>' in dashboard.page("")


def test_rates_and_percentiles_are_of_the_latest_finished_runs(db, dashboard):
    add_task(db)
    add_run(db, took=99 * HOUR)
    for second in range(1, 51):
        add_run(db, status="failure" if second % 25 == 0 else "success", took=second * 1000)
        add_run(db, status="skipped", took=0)
    said = text_of(dashboard.page("task", key="job"))
    assert "Success rate 96% last 50 runs Median 25s duration p95 48s" in said


@pytest.mark.parametrize("timeout", ["20s", 20_000, "20000"])
def test_plots_show_limits(db, dashboard, timeout):
    add_task(db, timeout=timeout, limits={"memory": "1G", "cpu": "50%"})
    add_run(db, took=10_000, cpu_ms=4000, memory_peak=10 << 20)
    page = dashboard.page("task", key="job")
    for words in ("10s · limit 20s", "40% · limit 50%", "10M · limit 1G"):
        assert words in page
    assert page.count('class="limit"') == 2  # 1G is off the scale of 10M


@pytest.mark.parametrize("seed", range(5))
def test_the_timeline_puts_each_outcome_in_its_cell(db, seed):
    chance = random.Random(seed)
    cells = {key: [set() for _ in range(40)] for key in "ab"}
    for at in sorted(chance.randrange(-5 * MINUTE, 40 * MINUTE) for _ in range(120)):
        key, status = chance.choice("ab"), chance.choice(["success", "failure", "skipped"])
        add_run(db, key, status, NOW + at)
        if at >= 0:
            cells[key][at // MINUTE].add(status)

    def letter(seen):
        if "failure" in seen:
            return "b" if "success" in seen else "f"
        return "s" if "success" in seen else "k" if seen else "-"

    drawn = TimelineCells(History(db), [NOW + cell * MINUTE for cell in range(41)])
    for key in "ab":
        assert drawn.letters(key) == "".join(map(letter, cells[key]))


@pytest.mark.parametrize("seed", range(3))
def test_paging_finds_every_match_once(db, dashboard, seed):
    chance = random.Random(seed)
    db.execute("BEGIN")
    runs, lines = [], []
    for _ in range(2500):
        task, hit = chance.choice("aab"), chance.random() < chance.choice([0.002, 0.1])
        run = add_run(db, task, result='"ÉCHEC"' if hit else None)
        values = [
            f"Échec-{run}-{seq}" if chance.random() < 0.03 else "fine"
            for seq in range(chance.choice([0, 0, 1, 4]))
        ]
        add_logs(db, run, values)
        runs += [(task, run)] * hit
        lines += [(task, value[5:]) for value in values if value != "fine"]
    db.execute("COMMIT")
    for task in ("", "a"):
        found = listed_runs(dashboard.pages("runs", q="échec", task=task))
        assert found == [run for key, run in runs[::-1] if task in key]
        found = re.findall(
            r"</mark>([-\d]+)", "".join(dashboard.pages("logs", q="échec", task=task))
        )
        assert found == [line for key, line in lines[::-1] if task in key]


def test_a_search_that_stops_early_says_how_far_it_looked(busy_history):
    first, last = DashboardClient(Site(str(busy_history))).pages("logs", q="no such words")
    assert re.search(r"Looked back to \d{4}-.* Look further back", text_of(first))
    assert "Looked back to the start" in last


def test_filters(db, dashboard):
    early = add_run(db, at=NOW - 3 * HOUR)
    failed = add_run(db, status="failure")
    add_logs(db, early, ["calm"])
    add_logs(db, failed, ["upset"], "error", "stderr")
    until = time.strftime("%Y-%m-%dT%H:%M", time.localtime((NOW - 3 * HOUR) / 1000))
    assert listed_runs(dashboard.pages("runs", until=until)) == [early]
    assert listed_runs(dashboard.pages("runs", status="failure")) == [failed]
    assert listed_runs(dashboard.pages("logs", status="error")) == [failed]
    assert listed_runs(dashboard.pages("logs", stream="stdout")) == [early]


def test_tasks_are_paged_and_searched_for_plain_text(db, dashboard):
    keys = sorted([f"task-{n}" for n in range(120)] + ["a*b", "a[b]", "a^b%", "Größe", "a?b"])
    for key in keys:
        add_task(db, key)

    def found(**args):
        return re.findall(r'class="key"[^>]*>([^<]+)', "".join(dashboard.pages("tasks", **args)))

    assert found() == keys
    for text, key in {
        "*": "a*b",
        "[B]": "a[b]",
        "^b%": "a^b%",
        "GRÖß": "Größe",
        "?": "a?b",
    }.items():
        assert found(q=text) == [key]


def test_huge_output_is_shown_in_pages_and_can_be_downloaded(db, dashboard):
    run = add_run(db)
    values = [f"row-{seq}-" + "x" * 30_000 for seq in range(150)]
    add_logs(db, run, values)
    tail = dashboard.page(f"runs/{run}")
    assert len(tail) < 200_000
    assert "row-149-" in tail
    assert "row-70-" in dashboard.page(f"runs/{run}", at=70)
    seen, after = [], -1
    while rows := re.findall(r"row-(\d+)-", dashboard.page(f"runs/{run}/output", after=after)):
        seen += map(int, rows)
        after = seen[-1]
    assert seen == list(range(150))
    assert dashboard.page(f"runs/{run}/output.txt") == "\n".join(values) + "\n"
    assert len(dashboard.page("logs")) < 100_000


@pytest.mark.parametrize(
    "result", ['"\\ud800"', "[" * 5000 + "]" * 5000, "{", "1" * 10**6], ids=lambda text: text[:8]
)
def test_any_result_can_be_shown(db, dashboard, result):
    run = add_run(db, result=result)
    assert len(dashboard.page(f"runs/{run}")) < 100_000
    assert dashboard.page(f"runs/{run}/result.json") == result


def test_versions_are_compared(db, dashboard):
    first = add_task(db, code="a = 1\nb = 2\n", timeout="1m")
    add_task(db, code="a = 1\nb = 3\n", timeout="1m")
    other = add_task(db, "other")
    said = text_of(dashboard.page("task/versions", key="job"))
    assert "a = 1 - b = 2 + b = 3" in said
    assert "Changes to the definition" not in said
    assert "earliest version" in dashboard.page("task/versions", key="job", id=first)
    assert dashboard.get("task/versions", key="job", id=other).status_code == 404


def test_a_difference_names_the_step_or_parameter_that_changed(db, dashboard):
    for word in ("old", "new"):
        steps = [{"name": "dump"}, {"name": word}]
        add_task(db, steps=steps, params={"DB": {"required": True}, "MODE": word})
    changed = re.findall(
        r'class="(?:added|removed)">.*?<pre>(.*?)<', dashboard.page("task/versions", key="job")
    )
    assert changed == ["  - {name: old}", "  - {name: new}", "  MODE: old", "  MODE: new"]


@pytest.mark.parametrize("seed", range(30))
def test_a_difference_leads_from_the_old_to_the_new(seed):
    chance = random.Random(seed)
    old = [str(chance.randrange(8)) for _ in range(chance.choice([0, 5, 60, 1200]))]
    new = list(old)
    for _ in range(chance.randrange(4)):
        at = chance.randint(0, len(new))
        new[at : at + chance.randrange(3)] = ["new"] * chance.randrange(3)
    rebuilt, rest = [], iter(old)
    for kind, _, text in versions.difference(old, new):
        if kind == "gap":
            rebuilt += [next(rest) for _ in range(int(text.split()[1]) - 1 - len(rebuilt))]
        if kind in ("same", "removed"):
            assert next(rest) == text
        if kind in ("same", "added"):
            rebuilt.append(text)
    assert rebuilt + list(rest) == new


@pytest.mark.parametrize(
    ("sql", "answer"),
    [
        ("SELECT NULL, x'00ff', CAST(x'ff' AS TEXT)", "NULL x'00ff' \ufffd"),
        ("DELETE FROM tasks", "only reading is allowed"),
        ("ATTACH ':memory:' AS other", "only reading is allowed"),
        ("SELECT 1; SELECT 2", "one statement at a time"),
        ("SELECT zeroblob(1e9)", "too big"),
        ("SELECT " + "1," * 100 + "1", "too many columns"),
        (
            "WITH n AS (SELECT 1 UNION ALL SELECT 1 FROM n) SELECT * FROM n",
            "1,000 rows · cut short",
        ),
        (
            "WITH n AS (SELECT 1 UNION ALL SELECT 1 FROM n) SELECT zeroblob(9e5) FROM n",
            "2 rows · cut",
        ),
    ],
)
def test_the_console_only_reads_and_only_so_much(dashboard, sql, answer):
    assert answer in text_of(dashboard.page("sql", sql=sql))


def test_the_console_gives_up_on_an_endless_query(dashboard, monkeypatch):
    monkeypatch.setattr(console, "TIMEOUT_S", 0.1)
    sql = "WITH n AS (SELECT 1 UNION ALL SELECT 1 FROM n) SELECT count(*) FROM n"
    assert "stopped after 0.1 seconds" in dashboard.page("sql", sql=sql)


@pytest.mark.parametrize(
    ("path", "code", "words"),
    [
        ("runs?before=x", 400, "before must be a whole number"),
        ("runs?before=" + "9" * 19, 400, "before must be a whole number"),
        ("runs?status=ok", 400, "status must be one of: pending"),
        ("runs?until=soon", 400, "until must be a time"),
        ("?span=2y", 400, "span must be one of"),
        ("runs/" + "9" * 30, 404, "There is no run"),
        ("task?key=nope", 404, "There is no task nope"),
        ("task", 400, "Bad Request"),
        ("live", 404, "--live"),
    ],
)
def test_a_bad_address_is_explained(dashboard, path, code, words):
    response = dashboard.get(path)
    assert (response.status_code, words in response.text) == (code, True)


def test_a_history_that_breaks_is_reported(tmp_path):
    (tmp_path / "broken").write_text("not a database " * 100)
    response = DashboardClient(Site(str(tmp_path / "broken"))).get("")
    assert (response.status_code, "not a database" in response.text) == (503, True)


def test_a_form_that_the_script_sent_is_told_of_any_error(tmp_path):
    (tmp_path / "broken").write_text("not a database " * 100)
    dashboard = DashboardClient(Site(str(tmp_path / "broken")))
    headers = {"Origin": "http://localhost", "Accept": "application/json"}
    answer = dashboard.client.post(dashboard.root + "trigger", data={"task": "a"}, headers=headers)
    assert "not a database" in answer.json["error"]


def test_overdue_and_acknowledged_faults_are_explained(db, dashboard):
    add_task(db)
    run = add_run(db, status="running", ended_at=None)
    overdue = Fault(OVERDUE, NOW - HOUR, NOW - HOUR, run_id=run)
    store = "UPDATE tasks SET fault_at = 0, faults = ?"
    db.execute(store, [json.dumps([encode_fault(overdue)])])
    assert f"overdue job run {run} has outlasted its next fire" in text_of(dashboard.page(""))
    acknowledged = overdue._replace(acked_at=NOW, ack_reason="a big import")
    db.execute(store, [json.dumps([encode_fault(acknowledged)])])
    assert re.search("acknowledged: overdue, .*: a big import", dashboard.page("tasks"))


def test_a_task_with_dead_jobs_is_not_green(db, dashboard):
    add_task(db)
    dead = Fault(DEAD, NOW - HOUR, NOW - HOUR, "2 dead jobs in queue mail")
    store = "UPDATE tasks SET last_status = 'success', fault_at = 0, faults = ?"
    db.execute(store, [json.dumps([encode_fault(dead)])])
    assert '"state warning">ok, with a fault<' in dashboard.page("tasks")
    db.execute(store, [json.dumps([encode_fault(dead._replace(acked_at=NOW))])])
    assert '"state success">ok<' in dashboard.page("tasks")


def test_a_history_from_elsewhere_offers_no_actions(db, dashboard):
    add_task(db)
    assert 'method="post"' not in dashboard.page("") + dashboard.page("task", key="job")
    assert dashboard.post("trigger", task="job").status_code == 409


def test_no_page_does_more_work_in_a_longer_history(tmp_path):
    steps = []
    day_ago = time.strftime("%Y-%m-%dT%H:%M", time.localtime((NOW - 24 * HOUR) / 1000))

    class Counting(Site):
        def open_history(self):
            history = super().open_history()
            history.db.set_progress_handler(lambda: steps.append(1), 50)
            return history

    def work(runs):
        path = tmp_path / f"{runs}.sqlite"
        histories.build(path, runs=runs, now=NOW)
        dashboard, costs = DashboardClient(Counting(str(path))), {}
        for address in (
            *("", "tasks", "task?key=health", f"runs/{runs}"),
            *("runs", "runs?status=failure", "runs?task=health", "runs?q=absent"),
            *("logs", "logs?q=absent", "logs?task=health", "logs?task=health&q=absent"),
            *("?span=next+24h", "queues", "events", "events?task=health", "state?task=health"),
            *(f"runs?since={day_ago}", f"logs?since={day_ago}", "runs?task=HEAL", "keys?task=a"),
        ):
            steps.clear()
            dashboard.page(address)
            costs[address.replace(f"runs/{runs}", "runs/ID")] = len(steps)
        return costs

    short, long = work(6000), work(60_000)
    assert {page: cost for page, cost in long.items() if cost > 1.5 * short[page] + 5} == {}
