"""Loading task files, their hooks, and how their runs end."""

import os
import venv

import pytest

from tests.support import wait_for
from tests.support.tasks import run_task, trigger, write_task

HOOKS = """
retry = {{"attempts": 2, "delay": "1ms"}}

def note(ctx, name, answer):
    with open(ctx.meta.key + ".calls", "a") as calls:
        calls.write(name + " ")
    if name in {faults!r}.split():
        raise ValueError(name + " broke")
    return answer

{kind} should_skip(ctx): return note(ctx, "should_skip", {skip})
{kind} task(ctx): return note(ctx, "task", 1)
{kind} on_success(ctx): note(ctx, "on_success", None)
{kind} on_error(error, ctx): note(ctx, "on_error", error.args)
{kind} on_complete(ctx): note(ctx, "on_complete", None)
{kind} should_retry(error, ctx): return note(ctx, "should_retry", {again})
"""
WORKED = "should_skip task on_success on_complete"
FAILED = "should_skip task on_error on_complete"
GUARD_FAILED = "should_skip on_error on_complete"


def outcome(row):
    return row["status"], row["reason"], row["attempt"]


@pytest.mark.parametrize(
    ("kind", "skip", "faults", "again", "statuses", "calls"),
    [
        ("def", False, "", True, ["success"], WORKED),
        ("async def", False, "on_success on_complete", True, ["success"], WORKED),
        ("async def", True, "", True, ["skipped"], "should_skip"),
        ("def", False, "task", True, ["failure"] * 2, f"{FAILED} should_retry {FAILED}"),
        ("async def", False, "task on_error", False, ["failure"], f"{FAILED} should_retry"),
        ("def", False, "task should_retry", 0, ["failure"] * 2, f"{FAILED} should_retry {FAILED}"),
        ("def", False, "should_skip", False, ["failure"], f"{GUARD_FAILED} should_retry"),
    ],
    ids=range(7),
)
def test_hooks(shared, key, run, kind, skip, faults, again, statuses, calls):
    run(HOOKS.format(kind=kind, skip=skip, faults=faults, again=again))
    rows = shared.runs(key)
    assert [row["status"] for row in rows] == statuses
    assert (shared.root / f"{key}.calls").read_text().strip() == calls
    assert [row["retry_of"] for row in rows[1:]] == [rows[0]["id"]] * (len(rows) - 1)
    for name in faults.split():
        assert f"ValueError: {name} broke" in shared.logs(rows[0]["id"])


@pytest.mark.parametrize("ending", ["sys.exit(3)", "os._exit(3)", "os.abort()"])
def test_a_success_is_kept_however_a_hook_ends(run, ending):
    row = run(f"""
        import os, sys
        retry = {{"attempts": 2, "delay": "1ms"}}
        def task(ctx): return 5
        def on_success(ctx): {ending}
    """)
    assert (outcome(row), row["result"]) == (("success", None, 1), 5)


@pytest.mark.parametrize("top", ["import no_such_module", "raise SystemExit", "task = None"])
def test_a_failure_to_load_is_not_retried(run, top):
    row = run(f"""
        retry = {{"attempts": 2, "delay": "1ms"}}
        def task(ctx): pass
        def on_error(error, ctx): print("hook")
        if True: {top}
    """)
    assert outcome(row) == ("failure", "throw", 1)
    assert "hook" not in row["log"].split()


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("sys.exit()", ("success", None, 0)),
        ("sys.exit(3)", ("failure", "exit", 3)),
        ("sys.exit(256)", ("failure", "exit", 1)),
        ("sys.exit('why')", ("failure", "exit", 1)),
        ("os._exit(4)", ("failure", "exit", 4)),
        ("raise KeyboardInterrupt", ("failure", "throw", 1)),
        ("yield 1", ("failure", "throw", 1)),
    ],
)
def test_endings(run, body, expected):
    row = run(f"import os, sys\ndef task(): {body}")
    assert (row["status"], row["reason"], row["exit_code"]) == expected


@pytest.mark.parametrize(("code", "status"), [(24, "success"), (3, "failure")])
def test_success_codes_judge_an_exit(run, code, status):
    row = run(f'import sys\nngn = {{"success_codes": [0, 24]}}\ndef task(): sys.exit({code})')
    assert (row["status"], row["exit_code"]) == (status, code)


def test_a_result_is_made_fit_for_json(run):
    row = run("""
        import dataclasses, datetime, decimal

        @dataclasses.dataclass
        class Point:
            x: float

        def task(ctx):
            row = ctx.sqlite.execute("SELECT 1 AS n").rows[0]
            when = datetime.date(2030, 1, 2)
            return {(1, 2): {3}, when: Point(float("nan")), 4: (row, decimal.Decimal("1.5"), "é")}
    """)
    assert row["result"] == {"[1, 2]": [3], "2030-01-02": {"x": None}, "4": [{"n": 1}, "1.5", "é"]}


@pytest.mark.parametrize("value", ["'x' * 2**21", "loop", "Rude()"])
def test_a_result_that_cannot_be_kept_is_no_failure(run, value):
    row = run(f"""
        class Rude:
            def __str__(self): raise OSError
        loop = []
        loop += [loop, loop]
        def task(ctx): return {value}
    """)
    assert (row["status"], row["result"]) == ("success", None)
    assert "the result was not kept" in row["log"]
    assert "the result was not kept" in row["detail"]


def test_a_traceback_has_the_users_frames_and_the_code_that_ran(run, key):
    row = run("""
        async def task(ctx):
            with open(__file__, "w") as file:
                file.write("# edited meanwhile\\n" * 20)
            try:
                ctx.kv.set("n", 1)
            except TypeError as error:
                raise RuntimeError("no \\udc80 luck") from error
    """)
    assert row["detail"] == "RuntimeError: no \\udc80 luck"
    assert 'ctx.kv.set("n", 1)' in row["log"]
    frames = [line for line in row["log"].splitlines() if line.startswith("  File")]
    assert [f"{key}.py" in frame for frame in frames] == [True, True]


def test_print_logging_and_ctx_log_keep_their_status(shared, run):
    row = run("""
        import logging, sys
        def task(ctx):
            print("printed é")
            ctx.log.warning("two", 2)
            logging.debug("hidden")
            logging.getLogger("library").info("%s", "told")
            logging.critical("grave")
            logging.basicConfig(level="DEBUG", format="[%(levelname)s] %(message)s")
            logging.debug("shown")
    """)
    logs = shared.rows("SELECT status, value FROM logs WHERE task_run_id = ?", row["id"])
    assert {line: log["status"] for log in logs for line in log["value"].split("\n")} == {
        "printed é": "info",
        "two 2": "warning",
        "told": "info",
        "grave": "error",
        "[DEBUG] shown": "info",
    }


def test_output_arrives_while_the_task_runs_and_term_aborts_its_signal(shared, key):
    code = """
        def task(ctx):
            print("waiting")
            print(ctx.run.signal.wait(120), ctx.run.signal.reason)
    """
    write_task(shared, code, key)
    shared.ask("reload")
    run_id = shared.ask("trigger", task=key)["run"]
    wait_for(lambda: shared.logs(run_id) == ["waiting"])
    shared.ask("kill", task=key)
    (row,) = wait_for(lambda: shared.runs(key, "failure"))
    assert row["reason"] == "killed"
    assert "True terminated" in shared.logs(run_id)


def test_helpers_are_read_afresh_and_shadow_nothing(project):
    for name in ("queue", "json", "sqlite3", "threading", "traceback"):
        project.write(f"tasks/{name}.py", "VALUE = 'mine'")
    project.write("tasks/library/__init__.py", "")
    code = """
        import email.message
        from concurrent.futures import ThreadPoolExecutor
        from library import helper
        from . import queue

        def task(ctx):
            ctx.queue("q").add({})
            return helper.VALUE, queue.VALUE, ctx.queue("q").work(print).done
    """
    project.start()
    versions = set()
    for value in (1, 2):
        os.utime(project.write("tasks/library/helper.py", f"VALUE = {value}"), (1, 1))
        row = run_task(project, f"{code}\n        # version {value}", "email")
        assert row["result"] == [value, "mine", 1], row
        versions.add(row["version_id"])
    assert len(versions) == 2
    assert not list(project.root.rglob("__pycache__"))


def test_a_file_as_windows_saves_it(shared, key):
    code = '\ufefftiming = "@manual"\r\ndef task(ctx):\r\n    return """é\r\n"""'
    (shared.root / f"tasks/{key}.py").write_bytes(code.encode())
    assert trigger(shared, key)["result"] == "é\n"


def test_another_virtualenv_sees_ngnd_and_none_of_its_neighbours(run, tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    row = run(f"""
        import importlib.util, sys
        from ngnd import LockBusyError, TaskContext
        ngn = {{"python": "{tmp_path}/venv/bin/python"}}

        def task(ctx: TaskContext):
            visible = [name for name in ("yaml", "boot", "tests") if importlib.util.find_spec(name)]
            return sys.prefix, isinstance(ctx, TaskContext), visible
    """)
    assert row["result"] == [str(tmp_path / "venv"), True, []], row


def test_a_plain_task_loads_nothing_heavy(run, tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    row = run(f"""
        import sys
        ngn = {{"python": "{tmp_path}/venv/bin/python"}}
        def task(ctx): return list(sys.modules)
    """)
    heavy = {"asyncio", "dataclasses", "inspect", "logging", "sqlite3", "traceback", "typing"}
    assert not heavy & set(row["result"])


def test_children_do_not_inherit_the_supervisor_socket(run):
    row = run("import os\ndef task(ctx): return os.system('[ -e /dev/fd/3 -o -e /dev/fd/4 ]')")
    assert row["result"] != 0


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing(shared, run, method):
    row = run(f"""
        import multiprocessing, time
        from ngnd import TaskContext

        def square(n):
            return n * n

        def task(ctx: TaskContext):
            kind = multiprocessing.get_context("{method}")
            sleeper = kind.Process(target=time.sleep, args=(600,))
            sleeper.start()
            sleeper.terminate()
            sleeper.join()
            with kind.Pool(2) as pool:
                return pool.map(square, [2, 3])

        if __name__ == "__main__":
            print("as a script")
    """)
    assert (row["result"], row["log"]) == ([4, 9], "")
    assert not list(shared.root.rglob("__pycache__"))


def test_forks_and_threads_may_log_but_do_not_report_the_outcome(run):
    row = run("""
        import os, threading

        def chatter(ctx, letter):
            for _ in range(2):
                ctx.log.info(letter * 100_000)

        def task(ctx):
            if not (child := os.fork()):
                chatter(ctx, "X")
                ctx.kv.get("refused")
            threads = [threading.Thread(target=chatter, args=(ctx, each)) for each in "YZ"]
            [thread.start() for thread in threads]
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

        def on_complete(ctx):
            print("completed")
    """)
    assert (row["status"], row["result"], row["log"].count("completed")) == ("success", 1, 1)
    assert [row["log"].count(letter) for letter in "XYZ"] == [200_000] * 3
    assert "a child process cannot" in row["log"]
