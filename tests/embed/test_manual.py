"""The manual's examples, run as they stand, and the types that a user's checker sees."""

import json
import re
import sqlite3
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from urllib.request import urlopen

import pytest

from tests.support import need, wait_for

ROOT = Path(__file__).parents[2]


@pytest.fixture
def shop(tmp_path):
    page = (ROOT / "man/ngn-embedding.7.md").read_text()
    for code, name in re.findall(r"```python\n(# (\S+)\n.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(code)
    database = sqlite3.connect(tmp_path / "shop.db")
    database.executescript(
        "CREATE TABLE crons (name, cron);"
        "INSERT INTO crons VALUES ('session.cleanup', '* * * * * *');"
        "CREATE TABLE sessions (expires); INSERT INTO sessions VALUES (1), (1e12)"
    )
    yield database
    database.close()


def test_the_web_application_starts_works_and_shuts_down(shop, tmp_path):
    log = tmp_path / "log"
    with log.open("w") as file:
        server = subprocess.Popen(
            [sys.executable, "shop.py", "127.0.0.1:0"], cwd=tmp_path, stderr=file
        )
    try:
        url = wait_for(lambda: re.search(r"http://127.0.0.1:\d+", log.read_text()))[0]
        wait_for(lambda: json.load(urlopen(f"{url}/health"))["session.cleanup"])
    finally:
        server.terminate()
    assert server.wait(30) == 0
    assert shop.execute("SELECT count(*) FROM sessions").fetchone() == (1,)
    assert "session.cleanup succeeded" in log.read_text()


def test_the_lifespan(shop, tmp_path):
    code = """if True:
        import asyncio, shop_async
        async def main():
            async with shop_async.lifespan(None) as state:
                while not state["schedule"].status().tasks[0].last_ok:
                    await asyncio.sleep(0.05)
            assert not state["schedule"].status().running
        asyncio.run(main())
    """
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, timeout=60)
    assert shop.execute("SELECT count(*) FROM sessions").fetchone() == (1,)


TYPED = """
from typing import Any, assert_type
from ngnd import (FileSource, Hook, LineParser, LoggerHook, Registry, Schedule, ScheduleStatus,
                  TaskEvent)

class Table:
    async def read(self, ctx: Any) -> list[str]: return []

def page(event: TaskEvent) -> None: ...

base = Schedule({"db": list}).source(Table).source(FileSource("x")).task(dict).task(LineParser)
App = (base.registry(Registry.add(Registry("a", lambda: 1)).add(Registry("b", {"db": list}, len)))
       .hook(Hook.combine(LoggerHook, page)).sync("30s").retry(2).sync(False).cascade("keep"))

async def main() -> None:
    async with App() as schedule:
        await schedule.sync(allow_empty=True)
        assert_type(schedule.status(), ScheduleStatus)
    App.cascade("drop")  # type: ignore[arg-type]
    App().sync("30s")  # type: ignore
"""


def test_a_chain_passes_a_strict_type_check(tmp_path):
    need(find_spec("mypy"), "mypy is not installed")
    (tmp_path / "typed.py").write_text(TYPED)
    options = ["--strict", "--follow-imports=silent", f"--cache-dir={tmp_path}"]
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *options, tmp_path / "typed.py"],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
