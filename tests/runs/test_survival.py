"""Runs outlive their scheduler, and keep their real outcome."""

import os
import random
import signal
import time
from collections import Counter

import psutil
import pytest

from tests.support import wait_for

WAITS_FOR_RELEASE = """
    every: 1s
    command: echo before; until test -e release; do sleep 0.05; done; echo after; exit 7
"""


def wait_until_running(project, key="job"):
    run = wait_for(lambda: project.runs(key, "running"), "the run to start")[0]
    wait_for(lambda: project.logs(run["id"]), "its first line")
    return run


def descendants_named(project, name):
    children = psutil.Process(project.daemon.pid).children(recursive=True)
    return [child for child in children if child.name() == name]


def spools(project):
    return list((project.root / ".ngn/spool").iterdir())


@pytest.mark.parametrize("ends", ["while it is down", "once it is back"])
def test_a_run_outlives_kill_9(project, ends):
    project.write("tasks/job.yaml", WAITS_FOR_RELEASE)
    run = wait_until_running(project.start())
    project.kill()
    if ends == "while it is down":
        project.write("release", "")
        wait_for(lambda: any(b"after" in path.read_bytes() for path in spools(project)), "a spool")
        project.start()
    else:
        skipped = len(project.start().runs("job", "skipped"))
        wait_for(lambda: len(project.runs("job", "skipped")) > skipped + 1, "fires to be skipped")
        assert project.runs("job", "running") == [run]
        project.write("release", "")
    ended = wait_for(lambda: project.runs("job", "failure"))[0]
    assert (ended["id"], ended["exit_code"]) == (run["id"], 7)
    assert project.logs(run["id"]) == ["before", "after"]
    wait_for(lambda: not spools(project), "the spools to go")


def test_a_timeout_needs_no_daemon(project):
    project.write("tasks/job.yaml", "every: 1s\ntimeout: 3s\ncommand: echo $$; exec sleep 600")
    run = wait_until_running(project.start())
    pid = int(project.logs(run["id"])[0])
    project.kill()
    wait_for(lambda: not psutil.pid_exists(pid), "the job to be killed")
    project.write("tasks/job.yaml", "schedule: '@manual'\ncommand: 'true'")
    project.start()
    assert wait_for(lambda: project.runs("job", "failure"))[0]["reason"] == "timeout"


def test_the_job_of_a_dead_supervisor_is_killed(project):
    project.write("tasks/job.yaml", "schedule: '@manual'\ncommand: echo $$ $PPID; sleep 600")
    project.start().ask("trigger", task="job")
    job, supervisor = map(int, project.logs(wait_until_running(project)["id"])[0].split())
    shell = psutil.Process(job)
    os.kill(supervisor, signal.SIGKILL)
    assert wait_for(lambda: project.runs("job", "failure"))[0]["reason"] == "lost"
    wait_for(lambda: not shell.is_running() or shell.status() == "zombie", "the job to go")


def test_a_dead_zygote_is_replaced(project):
    project.write("tasks/job.yaml", "schedule: '@manual'\ncommand: 'true'")
    project.start().trigger("job")
    descendants_named(project, "ngn-zygote")[0].kill()
    assert project.trigger("job")["status"] == "success"


def test_a_held_lock_is_still_held_after_a_restart(project):
    project.write(
        "tasks/holder.py",
        """
        import os, time
        timing = "@manual"
        def task(ctx):
            with ctx.lock("site"):
                print("got it")
                while not os.path.exists("release"):
                    time.sleep(0.05)
                ctx.kv.set("done", "yes")
            return ctx.kv.get("done")
        """,
    )
    project.write("tasks/rival.yaml", "schedule: '@manual'\nexclusive: site\ncommand: 'true'")
    project.start().ask("trigger", task="holder")
    wait_until_running(project, "holder")
    project.kill()
    assert project.start().trigger("rival")["skip_reason"] == 'lock "site" is held'
    project.write("release", "")
    assert wait_for(lambda: project.runs("holder", "success"))[0]["result"] == '"yes"'
    assert project.trigger("rival")["status"] == "success"


def test_frequent_reloads_neither_lose_nor_repeat_a_fire(project):
    definition = "every: 1s\noverlap: allow\ncommand: echo $NGN_SCHEDULED_FOR >> fires # {}"
    project.write("tasks/job.yaml", definition.format(0))
    project.start()
    for edit in range(40):
        project.write("tasks/job.yaml", definition.format(edit) + f"\ndescription: edit {edit}")
        project.ask("reload")
        time.sleep(0.1)
    fires = sorted(map(int, (project.root / "fires").read_text().split()))
    assert len(fires) >= 3 and fires == list(range(fires[0], fires[-1] + 1, 1000))


def test_no_fire_runs_twice_when_the_daemon_is_killed_at_random(project):
    rng = random.Random(1)
    for number in range(5):
        command = "echo $NGN_TASK $NGN_SCHEDULED_FOR >> fires"
        project.write(f"tasks/job-{number}.yaml", f"every: 1s\ncommand: {command}")
    for _ in range(6):
        project.start()
        time.sleep(rng.uniform(0.3, 1.3))
        project.kill()
    project.start().ask("pause", task="*")
    open_rows = "SELECT 1 FROM task_runs WHERE status IN ('pending', 'running')"
    wait_for(lambda: not project.rows(open_rows) and not spools(project), "all to settle")
    recorded = Counter((project.root / "fires").read_text().splitlines())
    rows = project.rows("SELECT * FROM task_runs WHERE status != 'skipped'")
    assert {row["status"] for row in rows} == {"success"}
    assert recorded == Counter({f"{row['task']} {row['scheduled_for']}": 1 for row in rows})


def test_a_reused_supervisor_carries_nothing_over(project):
    probe = "echo $PPID; umask; pwd; echo ${KEY:-unset} hunter2; grep NoNewPrivs /proc/$$/status"
    manual = f"schedule: '@manual'\ncommand: {probe}\n"
    project.write("key", "hunter2")
    barred = manual + "allow_setuid: false\n"
    project.write("tasks/first.yaml", barred + "umask: 077\ncwd: /usr\nsecrets: {KEY: key}")
    project.write("tasks/python.py", "timing = '@manual'\ndef task(ctx): pass")
    project.write("tasks/second.yaml", barred + "condition: 'true'")
    project.write("tasks/setuid.yaml", manual)
    project.start()

    def run_until_reused(key):
        seen = set()

        def again():
            supervisor, *rest = project.logs(project.trigger(key)["id"])
            if supervisor in seen:
                return supervisor, rest
            seen.add(supervisor)
            return None

        return wait_for(again, "a supervisor to be used again")

    assert run_until_reused("first")[1] == ["0077", "/usr", "*** ***", "NoNewPrivs:\t1"]
    project.trigger("python")
    supervisor, output = run_until_reused("second")
    assert output == ["0022", str(project.root), "unset hunter2", "NoNewPrivs:\t1"]
    assert run_until_reused("setuid")[1][-1] == "NoNewPrivs:\t0"
    process = psutil.Process(int(supervisor))
    wait_for(lambda: process.num_fds() <= 14, "its descriptors to be closed", seconds=10)
    wait_for(lambda: not descendants_named(project, "ngn-supervisor"), "idle supervisors to go")
