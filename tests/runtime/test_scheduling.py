"""Task files on real ticks: overlap, retries, the breaker, and neighbours that misbehave."""

import signal

from ngnd.core.run import CIRCUIT_OPEN, STILL_RUNNING
from tests.support import wait_for
from tests.support.tasks import trigger, write_task

EACH_SECOND = "* * * * * *"


def ended(project, key, count):
    def rows():
        over = [row for row in project.runs(key) if row["status"] not in ("pending", "running")]
        return over if len(over) >= count else None

    return wait_for(rows, f"{count} runs of {key}", 90)


def test_overlap_skips_without_running_any_code_unless_allowed(project):
    code = """
        def should_skip(ctx):
            with open(ctx.meta.key + ".asked", "a") as asked:
                asked.write("x")
        def task(ctx):
            import time
            time.sleep(600)
    """
    write_task(project, code, "alone", EACH_SECOND)
    write_task(project, f"{code}\n        overlap = 'allow'", "overlapping", EACH_SECOND)
    project.start()
    wait_for(lambda: len(project.runs("overlapping", "running")) >= 2)
    wait_for(lambda: STILL_RUNNING in [row["skip_reason"] for row in project.runs("alone")])
    asked = project.root / "alone.asked"
    assert wait_for(lambda: asked.exists() and asked.read_text()) == "x"


def test_no_retry_reaches_into_the_next_tick_and_the_breaker_outlasts_a_restart(project):
    code = """
        import os
        retry = {"attempts": 3, "delay": "5s", "breaker": {"after": 2, "max_skip": 2}}
        def task(ctx):
            os.stat("fixed")
        def should_retry(error, ctx):
            open("asked", "w").close()
    """
    write_task(project, code, timing=EACH_SECOND)
    project.start()
    wait_for(lambda: project.runs("job", "failure"))
    project.stop()
    project.start()

    def story():
        rows = project.runs("job")
        held = [
            row for row in rows if row["status"] != "skipped" or row["skip_reason"] == CIRCUIT_OPEN
        ]
        letters = {"failure": "F", "skipped": "-", "success": "S"}
        return "".join(letters.get(row["status"], "") * row["fires"] for row in held)

    wait_for(lambda: len(story()) >= 6, "the breaker to open twice", 90)
    (project.root / "fixed").touch()
    wait_for(lambda: story().endswith("SS"), "the breaker to close", 90)
    assert story().startswith("FF-F--")
    assert {row["attempt"] for row in project.runs("job")} == {1}
    assert not (project.root / "asked").exists()


def test_tasks_that_spin_crash_or_leak_do_not_affect_others(project):
    write_task(project, "def task(ctx): pass", "neighbour", EACH_SECOND)
    project.write("tasks/broken.py", "timing = '* * * * *'\ndef task(ctx:")
    spin = "ngn = {'timeout': '1s', 'kill_after': '100ms'}\ndef task(ctx):\n while True: pass"
    write_task(project, spin, "spin")
    write_task(project, "import ctypes\ndef task(ctx): ctypes.string_at(0)", "crash")
    swell = """
        import time
        ngn = {"limits": {"memory": "40M"}, "timeout": "60s", "kill_after": "100ms"}
        def task(ctx):
            ballast = b"x" * (100 << 20)
            time.sleep(60)
    """
    write_task(project, swell, "swell")
    project.start()
    before = len(ended(project, "neighbour", 1))
    rows = [trigger(project, key) for key in ("spin", "crash", "swell")]
    assert [(row["status"], row["reason"]) for row in rows] == [
        ("failure", reason) for reason in ("timeout", "exit", "oom")
    ]
    assert rows[1]["signal"] == signal.SIGSEGV
    assert 'crash.py", line 3 in task' in rows[1]["log"]
    ticks = ended(project, "neighbour", max(before, len(project.runs("neighbour"))) + 1)
    times = sorted(row["scheduled_for"] for row in ticks)
    assert times == list(range(times[0], times[-1] + 1, 1000))
    assert {row["skip_reason"] or row["status"] for row in ticks} <= {"success", STILL_RUNNING}


def test_a_failed_job_waits_for_its_tasks_next_tick(project):
    code = """
        def task(ctx):
            queue = ctx.queue("q", max_attempts=2)
            queue.add({"key": "a"})
            queue.work(lambda job: 1 / 0)
            return queue.get("a").attempts, queue.get("a").status
    """
    write_task(project, code, timing=EACH_SECOND)
    project.start()

    def results():
        return [row["result"].replace(" ", "") for row in project.runs("job", "success")]

    wait_for(lambda: '[2,"dead"]' in results(), "the job to die", 90)
    assert '[1,"ready"]' in results()
