"""What a Python developer takes for granted: results, imports, logging, types and unit tests."""

import asyncio
import logging
import threading
import venv
from importlib.util import find_spec

import pytest

import ngnd
from ngnd.runtime.run_info import AbortSignal, now
from ngnd.testing import context
from tests.support import need, wait_for
from tests.support.tasks import result_of, write_task


def test_numpy_and_pydantic_results_keep_their_shape(shared, key):
    need(find_spec("numpy") and find_spec("pydantic"), "numpy or pydantic is not installed")
    code = """
        import numpy as np, pydantic

        class Point(pydantic.BaseModel):
            x: int

        def task():
            day = np.datetime64("2030-01-02", "ns")
            odd = [np.bool_(True), np.float32("nan"), np.longdouble(1.5), {np.int8(1): day}]
            return np.int64(3), np.arange(2000), Point(x=1), odd
    """
    odd = [True, None, "1.5", {"1": "2030-01-02T00:00:00.000000000"}]
    assert result_of(shared, code, key) == [3, list(range(2000)), {"x": 1}, odd]


@pytest.mark.parametrize("name", ["fetch", "scraper"])
def test_a_task_imports_from_the_projects_top_and_from_its_parent_folder(shared, name):
    shared.write("scraper/db.py", "x = 1")
    shared.write("json.py", "raise SystemExit")
    shared.write("tasks/common.py", "y = 2")
    shared.write("tasks/shop/near.py", "z = 3")
    code = """
        from scraper.db import x
        from .. import common
        from . import near
        def task(): return x, common.y, near.z
    """
    assert result_of(shared, code, f"shop/{name}") == [1, 2, 3]
    assert not list((shared.root / "tasks").rglob("__pycache__"))


def test_a_virtualenvs_tools_are_on_the_path(shared, key, tmp_path):
    venv.create(tmp_path, symlinks=True)
    (tmp_path / "bin/its-tool").write_text("#!/bin/sh\necho found")
    (tmp_path / "bin/its-tool").chmod(0o755)
    code = f"""
        import subprocess
        ngn = {{"python": "{tmp_path}/bin/python"}}
        def task(): return subprocess.check_output("its-tool", text=True)
    """
    assert result_of(shared, code, key) == "found\n"


@pytest.mark.parametrize(
    ("values", "line"),
    [
        (("got %s pages", 3), "got 3 pages"),
        (("%.1f%% of %r", 2.55, "a"), "2.5% of 'a'"),
        (("%(n)d left", {"n": 2}), "2 left"),
        (("%s", (1, 2)), "(1, 2)"),
        (("100% done", 5), "100% done 5"),
        (("%s and %s", 1), "%s and %s 1"),
        (("%d", "text"), "%d text"),
        (("50%%",), "50%%"),
        ((1, 2), "1 2"),
        ((), ""),
    ],
)
def test_ctx_log_formats_as_logging_does_or_else_joins(tmp_path, caplog, values, line):
    caplog.set_level(logging.INFO)
    context(tmp_path).log.info(*values)
    assert caplog.messages == [line]


def test_ctx_log_exception_adds_the_traceback(tmp_path, caplog):
    try:
        {}["k"]
    except KeyError:
        context(tmp_path).log.exception("page %d", 3)
    (record,) = caplog.records
    lines = record.getMessage().splitlines()
    assert (record.levelname, lines[0], lines[-1]) == ("ERROR", "page 3", "KeyError: 'k'")


def test_awaiting_the_signal_ends_at_the_deadline():
    async def wait():
        return await AbortSignal(now() + 20)

    assert asyncio.run(wait()) == "deadline"


def test_awaiting_the_signal_ends_at_term(shared, key):
    code = """
        import asyncio
        async def task(ctx):
            asyncio.get_running_loop().call_soon(print, "waiting")
            print(await ctx.run.signal)
    """
    write_task(shared, code, key)
    shared.ask("reload")
    run_id = shared.ask("trigger", task=key)["run"]
    wait_for(lambda: shared.logs(run_id) == ["waiting"])
    shared.ask("kill", task=key)
    assert "terminated" in shared.logs(run_id)


def test_a_test_context_has_keys_locks_and_databases(tmp_path):
    ctx = context(tmp_path / "new", env={"A": "1"}, params={"DAY": "x"}, key="shop/visits")
    assert (ctx.env["A"], ctx.env["DAY"], ctx.params) == ("1", "x", {"DAY": "x"})
    assert ctx.sqlite.path == str(tmp_path / "new/visits.db")
    ctx.kv.set("k", "")
    assert (ctx.kv.get("k"), ctx.kv.get("other", "none")) == ("", "none")
    refused = []

    def try_lock():
        try:
            with ctx.lock("a", wait=False):
                refused.append(False)
        except ngnd.LockBusyError:
            refused.append(True)

    with ctx.lock("a"), ctx.timing.start("held"):
        (thread := threading.Thread(target=try_lock)).start()
        thread.join()
    try_lock()
    assert refused == [True, False]
    with pytest.raises(TypeError, match="N must be a string"):
        context(tmp_path, params={"N": 1})
