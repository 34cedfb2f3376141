"""init, add, run, run:once and run:single."""

import fcntl
import json
import os
import re
import subprocess

import psutil
import pytest

from ngnd.core import locations
from ngnd.core.problem import RefusedError
from ngnd.sources.settings_file import load_settings
from tests.support import wait_for
from tests.support.project import BIN

CTRL_C = "\x03"
HELD = "command: echo > started; until [ -e go ]; do sleep 0.05; done\n"
MANUAL = "schedule: '@manual'\n"
EACH_SECOND = "schedule: '* * * * * *'\n"


def ngn(folder, *args):
    return subprocess.run([BIN / "ngn", *args], cwd=folder, capture_output=True, text=True)


def answer(project):
    try:
        return project.ask("status")
    except RefusedError:
        return None


@pytest.fixture(autouse=True)
def leave_nothing_running(project):
    yield
    project.write("go", "")
    if project.daemon is None and answer(project):
        project.ask("stop")
        wait_for(lambda: not answer(project), "the scheduler to stop")


def test_init_makes_a_project_that_git_can_hold(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("repository")
    (tmp_path / ".gitignore").write_text("/build")
    assert ngn(tmp_path, "init", "--db", "runs.data").returncode == 0
    assert ngn(tmp_path, "add", "hello").returncode == 0
    (tmp_path / ".ngn").mkdir(exist_ok=True)
    for name in (".ngn/ledger", "runs.data", "runs.data-wal", "tasks/a.db", ".env", "build"):
        (tmp_path / name).touch()
    git = "git init -q . && git ls-files --others --exclude-standard"
    kept = subprocess.check_output(git, shell=True, cwd=tmp_path, text=True)
    assert kept.split() == [".gitignore", "ngn.yaml", "tasks/hello.py"]


def test_init_writes_its_flags_and_overwrites_nothing(tmp_path):
    root = tmp_path / "new"
    flags = ["--db", "a: b.sqlite", "--port", "4600", "--match", "jobs/*.py", "--env-file", "é.env"]
    assert ngn(tmp_path, "init", "--root", "new", *flags).returncode == 0
    settings = load_settings(locations.project(str(root)))
    assert (settings.db_path, settings.port) == (str(root / "a: b.sqlite"), 4600)
    assert (settings.match, settings.env_file) == (("jobs/*.py",), str(root / "é.env"))
    before = [(root / name).read_text() for name in ("ngn.yaml", ".gitignore")]
    assert ngn(root, "init").returncode == 0
    assert ngn(root, "init", "--port", "1").returncode == 1
    assert before == [(root / name).read_text() for name in ("ngn.yaml", ".gitignore")]


def test_the_settings_that_init_shows_are_valid(tmp_path):
    ngn(tmp_path, "init")
    ngn(tmp_path, "add", "deep/job")
    file = tmp_path / "ngn.yaml"
    file.write_text(re.sub(r"^#(?=\w)", "", file.read_text(), flags=re.M))
    assert "deep/job" in ngn(tmp_path, "check").stdout


def test_init_with_a_bad_value_leaves_nothing(tmp_path):
    folder = tmp_path / "empty"
    folder.mkdir()
    done = ngn(folder, "init", "--port", "70000")
    assert done.returncode == 1
    assert "port" in done.stderr
    assert list(folder.iterdir()) == []


def test_templates_run_as_they_are(project):
    assert project.ngn("add", "hello").returncode == 0
    assert project.ngn("add", "tasks/deep/shell.yaml").returncode == 0
    assert project.ngn("run:once", "hello").stdout == "hello from run number 1\n"
    assert project.ngn("run:once", "tasks/deep/*").stdout == "hello from deep/shell\n"
    assert json.loads(project.runs("hello")[0]["result"]) == {"runs": 1}


@pytest.mark.parametrize(
    "name", ["../out", "/out", "_helper", "123", "a.ts", "taken.py", "a\nb", ""]
)
def test_add_refuses_a_name_that_would_not_work(project, name):
    taken = project.write("tasks/taken.yaml", "mine")
    assert project.ngn("add", name).returncode == 1
    assert sorted(project.root.rglob("*")) == [project.root / "ngn.yaml", taken.parent, taken]


@pytest.mark.parametrize("args", [["run"], ["add", "job"]])
def test_outside_a_project_they_point_to_init(tmp_path, args):
    done = ngn(tmp_path, *args)
    assert done.returncode == 1
    assert "ngn init" in done.stderr


def test_run_prints_a_banner_and_a_line_for_each_run(project, launch):
    project.write("tasks/good.py", "timing = '* * * * * *'\ndef task(ctx): return {'pages': 3}")
    project.write("tasks/bad.yaml", EACH_SECOND + "command: echo no such table; exit 4")
    project.write("tasks/other/left.yaml", EACH_SECOND + "command: 'true'")
    running = launch("run", "--match", "tasks/*.*", columns=100, NO_COLOR="1")
    running.expect('{"pages"')
    running.expect("no such table\n")
    second = project.ngn("run")
    project.write("tasks/new.yaml", "every: 90m\ncommand: 'true'")
    running.expect("new added: every 1h30m\n")
    running.type(CTRL_C)
    assert running.finish() == 0
    assert "Scheduling 2 tasks" in running.text
    assert "Executor: process" in running.text
    assert re.search(r"ngn --root \S+ ui --live http://127.0.0.1:\d+\n", running.text)
    assert re.search(r"✓ good \(run \d+\) done in", running.text)
    assert re.search(r"✗ bad \(run \d+\) failed after .*4", running.text)
    assert project.runs("other/left") == []
    assert second.returncode == 1
    assert "already" in second.stderr


def test_ctrl_c_waits_for_runs(project, launch):
    project.write("tasks/job.yaml", EACH_SECOND + HELD)
    running = launch("run", columns=80)
    running.expect("started")
    running.type(CTRL_C)
    wait_for(lambda: "again" in running.text.partition("^C")[2], "it to say that it waits")
    assert running.process.poll() is None
    project.write("go", "")
    assert running.finish() == 0
    assert len(project.runs("job", "success")) == 1


def test_a_second_ctrl_c_kills_them(project, launch):
    project.write("tasks/job.yaml", EACH_SECOND + HELD)
    running = launch("run", columns=80)
    running.expect("started")
    family = psutil.Process(running.process.pid).children(recursive=True)
    running.type(CTRL_C)
    wait_for(lambda: "again" in running.text.partition("^C")[2], "it to say that it waits")
    running.type(CTRL_C)
    running.finish()
    assert [run["reason"] for run in project.runs("job", "failure")] == ["killed"]
    assert not [
        process
        for process in psutil.wait_procs(family, 10)[1]
        if process.status() != psutil.STATUS_ZOMBIE
    ]


def test_fires_go_on_while_nobody_reads_the_lines(project):
    project.write("tasks/job.py", "timing = '* * * * * *'\ndef task(ctx): return 'x' * 400")
    reading, writing = os.pipe()
    os.write(writing, bytes(fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 4096)))
    argv = [BIN / "ngn", "run", "--root", project.root]
    with subprocess.Popen(argv, stdout=writing, stderr=subprocess.DEVNULL) as running:
        try:
            wait_for(lambda: answer(project), "it to start")
            wait_for(lambda: len(project.runs("job", "success")) >= 3, "three runs")
        finally:
            os.close(reading)
            os.close(writing)
            running.terminate()


def test_run_once_needs_no_scheduler_and_schedules_nothing(project, report):
    project.write(".env", "GREETING='hi there'\n")
    project.write("tasks/greet.yaml", MANUAL + "command: sleep 1.1; echo $GREETING")
    project.write("tasks/tick.yaml", EACH_SECOND + "command: exit 5")
    done = project.ngn("run:once", "greet")
    assert (done.returncode, done.stdout) == (0, "hi there\n")
    assert project.runs("tick") == []
    assert project.ngn("status").returncode == 1
    assert len(report("next")) == 5
    assert project.ngn("run:once", "tick").returncode == 1
    ends = report("run:once", "*")
    assert [(end["task"], end["status"], end["trigger"]) for end in ends] == [
        ("greet", "success", "once"),
        ("tick", "failure", "once"),
    ]
    assert "did you mean greet?" in project.ngn("run:once", "gret").stderr


def test_run_once_gives_each_run_its_own_callers_variables(project):
    project.write("tasks/job.yaml", MANUAL + "command: echo $STAGE")
    for stage in ("test", "live"):
        done = project.ngn("run:once", "job", env={**os.environ, "STAGE": stage})
        assert done.stdout == f"{stage}\n"


def test_run_once_shares_locks_and_history_with_run(project, launch, report):
    project.write("tasks/holder.yaml", EACH_SECOND + HELD + "exclusive: browser")
    project.write("tasks/other.yaml", MANUAL + "command: 'true'\nexclusive: browser")
    running = launch("run", columns=80)
    running.expect("started")
    [end] = report("run:once", "other")
    assert end["skip_reason"] == 'lock "browser" is held'
    assert project.runs("other") == [end]
    running.expect("browser")
    project.write("go", "")
    running.type(CTRL_C)
    assert running.finish() == 0


def test_several_run_once_share_one_scheduler(project, launch):
    for key in "abc":
        project.write(f"tasks/{key}.yaml", MANUAL + "command: 'true'")
    all_three = [launch("run:once", key) for key in "abc"]
    assert [each.finish() for each in all_three] == [0, 0, 0], [each.text for each in all_three]


def test_run_once_never_runs_the_version_before_a_broken_edit(project):
    project.write("tasks/job.py", "timing = '@manual'\ndef task(ctx): pass")
    project.start().write("tasks/job.py", "timing = '@manual'\ndef task(ctx) pass")
    done = project.ngn("run:once", "job")
    assert done.returncode == 1
    assert "job.py:2" in done.stderr
    assert project.runs("job") == []


def test_run_once_names_a_bad_setting(project):
    project.configure("max_running: lots")
    done = project.ngn("run:once", "job")
    assert done.returncode == 1
    assert "max_running" in done.stderr


def test_run_once_sees_its_run_through_a_scheduler_that_takes_over_and_stops(project, launch):
    project.write("tasks/job.yaml", MANUAL + HELD.replace("> started", "begun"))
    once = launch("run:once", "job")
    once.expect("begun")
    running = launch("run")
    running.expect("Executor")
    running.process.terminate()
    assert running.finish() == 0
    project.write("go", "")
    assert once.finish() == 0, once.text
    assert [run["status"] for run in project.runs("job")] == ["success"]


def test_run_once_works_with_no_history(project):
    project.configure("db_path: ':memory:'")
    project.write("tasks/job.yaml", MANUAL + "command: test -e fixed")
    assert project.ngn("run:once", "job").returncode == 1
    project.write("fixed", "")
    assert project.ngn("run:once", "job").returncode == 0


def test_ctrl_c_on_run_once_kills_the_run(project, launch):
    project.write("tasks/job.yaml", MANUAL + HELD.replace("> started", "begun"))
    running = launch("run:once", "job", columns=80)
    running.expect("begun")
    running.type(CTRL_C)
    assert running.finish() == 130
    assert project.runs("job")[0]["reason"] == "killed"


def test_run_single_ignores_the_project_and_records_nothing(project, launch):
    project.write("ngn.yaml", "not: [valid")
    project.write(".env", "FROM_FILE=yes\n")
    file = project.write("one.py", "def task(ctx): print('got', ctx.env.get('FROM_FILE'))")
    before = sorted(project.root.rglob("*"))
    running = launch("run:single", file, "-t", "* * * * * *", columns=80, NO_COLOR="1")
    running.expect("got None\n")
    running.expect("✓ one")
    running.type(CTRL_C)
    assert running.finish() == 0
    assert sorted(project.root.rglob("*")) == before
    assert project.ngn("run:single", file, "-t", "often").returncode == 1
