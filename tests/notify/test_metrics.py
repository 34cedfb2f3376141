import contextlib
import json
import shutil
import socket
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from ngnd.api.history import History
from ngnd.api.metrics import render
from ngnd.core.faults import Fault, encode_fault
from ngnd.core.locations import project as project_place
from ngnd.core.problem import RefusedError
from ngnd.core.settings import Settings
from ngnd.daemon import metrics_server
from tests.support import histories, need, wait_for
from tests.support.ports import reserve_port

RULES = Path(__file__).parents[2] / "packaging/examples/prometheus-rules.yaml"
ODD = 'a "b" \\ é'


def samples(text):
    lines = (line.rpartition(" ") for line in text.splitlines() if not line.startswith("#"))
    return {name: float(value) for name, _, value in lines}


def promtool(*args, **options):
    need(shutil.which("promtool"), "promtool, from Debian's prometheus, is not installed")
    done = subprocess.run(["promtool", *args], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def scrape(port, path="/metrics"):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}{path}", timeout=30) as response:
        return response.read().decode()


@pytest.fixture
def db(tmp_path):
    with contextlib.closing(histories.create(tmp_path / "history")) as db:
        histories.insert(db, "tasks", key=ODD, defined=1)
        histories.insert(db, "tasks", key="gone")
        times = {"next_at": 1_800_000_000_500, "last_success_at": 9000}
        histories.insert(db, "tasks", key="backup", defined=1, failures_in_row=2, **times)
        run = {"task": "backup", "scheduled_for": 0, "due_at": 1000}
        histories.insert(db, "task_runs", **run, status="success", started_at=1002, ended_at=9000)
        histories.insert(db, "task_runs", **run, status="failure", started_at=1004, ended_at=2504)
        histories.insert(db, "task_runs", **run, status="skipped", fires=5)
        histories.insert(db, "task_runs", **run, status="running", started_at=1900)
        histories.insert(db, "pauses", task="backup", since=0, until=100, reason="")
        for line, key in ((1, "x"), (2, "x"), (None, "@schedule")):
            histories.insert(db, "problems", file="x.yaml", line=line, message="bad", key=key)
        yield db


def test_values(db):
    got = samples(render(History(db), 50, up=True, health_errors=0))
    expected = {
        "ngn_up": 1,
        "ngn_tasks": 2,
        "ngn_definitions_rejected": 1,
        "ngn_sources_failing": 1,
        "ngn_start_delay_median_seconds": 0.004,
        "ngn_start_delay_max_seconds": 0.9,
        'ngn_task_last_success_timestamp_seconds{task="backup"}': 9,
        'ngn_task_next_fire_timestamp_seconds{task="backup"}': 1_800_000_000.5,
        'ngn_task_last_duration_seconds{task="backup"}': 1.5,
        'ngn_task_consecutive_failures{task="backup"}': 2,
        'ngn_task_running{task="backup"}': 1,
        'ngn_task_paused{task="backup"}': 1,
        'ngn_task_runs_total{task="backup",status="skipped"}': 5,
        r'ngn_task_runs_total{task="a \"b\" \\ é",status="failure"}': 0,
    }
    assert {name: got[name] for name in expected} == expected
    assert not [name for name in got if "gone" in name]


def test_they_outlast_retention(db):
    db.execute("DELETE FROM task_runs")
    got = samples(render(History(db), 200, up=False, health_errors=0))
    assert got['ngn_task_runs_total{task="backup",status="success"}'] == 1
    assert got['ngn_task_last_duration_seconds{task="backup"}'] == 1.5
    assert got['ngn_task_paused{task="backup"}'] == got["ngn_up"] == 0


def test_the_work_does_not_grow_with_the_history(tmp_path):
    def steps(runs):
        histories.build(tmp_path / str(runs), runs=runs)
        counted = []
        with contextlib.closing(histories.create(tmp_path / str(runs))) as db:
            db.set_progress_handler(lambda: counted.append(1), 100)
            render(History(db), 0, up=True, health_errors=0)
        return len(counted)

    assert steps(4000) < 1.5 * steps(400)


def test_promtool_accepts_the_metrics_and_the_rules_fire_on_them(db, tmp_path):
    faults = [encode_fault(Fault(kind, 0, 0)) for kind in ("behind", "stale", "overdue")]
    db.execute("UPDATE tasks SET faults = ?, fault_at = 0 WHERE key = ?", [json.dumps(faults), ODD])
    text = render(History(db), 50, up=True, health_errors=1)
    promtool("check", "metrics", input=text)
    promtool("check", "rules", RULES)
    series = [{"series": name, "values": f"{value}x1700"} for name, value in samples(text).items()]
    firing = ["InTrouble", "DefinitionRejected", "TaskFailing", "TaskStale", "TaskStillPaused"]
    firing += ["TaskBehind", "TaskFault"]
    check = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "27h",
        "exp_samples": [{"labels": f'{{alertname="Ngn{name}"}}', "value": 1} for name in firing],
    }
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    (tmp_path / "test.yaml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [test]}))
    promtool("test", "rules", tmp_path / "test.yaml")


def test_the_server(db, tmp_path):
    port = reserve_port()
    settings = Settings(
        locations=project_place(str(tmp_path)),
        db_path=str(tmp_path / "history"),
        metrics_listen=("127.0.0.1", port),
    )
    stop = metrics_server.start(settings, lambda: ["one"])
    try:
        with socket.create_connection(("127.0.0.1", port)):  # a client that says nothing
            assert samples(scrape(port))["ngn_tasks"] == 2
        with pytest.raises(urllib.error.HTTPError, match="404"):
            scrape(port, "/other")
        with pytest.raises(RefusedError, match=r"metrics_listen: .* already in use"):
            metrics_server.start(settings, list)
        (tmp_path / "history").unlink()
        wait_for(
            lambda: samples(scrape(port)) == {"ngn_up": 1, "ngn_troubles": 2, "ngn_ok": 0},
            "an error",
        )
    finally:
        stop()


def test_through_a_scheduler_and_without_one(project):
    assert samples(project.ngn("metrics").stdout) == {"ngn_up": 0, "ngn_troubles": 0, "ngn_ok": 0}
    count = 'ngn_task_runs_total{task="job",status="success"}'
    port = reserve_port()
    project.configure(f"metrics_listen: 127.0.0.1:{port}")
    project.write("tasks/job.yaml", "{schedule: '@yearly', command: 'true'}")
    project.start()
    wait_for(lambda: samples(scrape(port)).get(count) == 0, "the task, before its first run")
    project.trigger("job")
    project.stop()
    stopped = samples(project.ngn("metrics").stdout)
    assert (stopped["ngn_up"], stopped[count]) == (0, 1)
    report = json.loads(project.ngn("metrics", "--json").stdout)
    assert report.keys() == {name.partition("{")[0] for name in stopped}
    assert (report["ngn_tasks"], report["ngn_task_enabled"]) == (1, {"job": 1})
    assert report["ngn_task_runs_total"] == {"job": {"success": 1, "failure": 0, "skipped": 0}}
    project.start()
    got = samples(scrape(port))
    assert (got["ngn_up"], got[count]) == (1, 1)
    assert got['ngn_task_next_fire_timestamp_seconds{task="job"}'] > 0
    assert got['ngn_task_last_success_timestamp_seconds{task="job"}'] > 0
