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
from tests.support.schedules import write_examples

ROOT = Path(__file__).parents[2]


@pytest.fixture
def shop(tmp_path, manual):
    write_examples(tmp_path, manual)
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


@pytest.mark.parametrize("manual", ["released"], indirect=True)
def test_the_lifespan_of_the_last_release(shop, tmp_path):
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
    App.sync("30s", allow_empty=True).timeout(30)  # type: ignore[arg-type]
    await App().add({"key": "a", "every": "1m", "command": "true"})
    await App().add({"key": "a", "evry": "1m", "command": "true"})  # type: ignore
    App.background().add({"key": "a", "target": {"type": "handler", "arg": {}}})  # type: ignore
"""


def test_the_examples_pass_a_strict_type_check_and_a_misspelt_field_does_not(tmp_path):
    need(find_spec("mypy"), "mypy is not installed")
    write_examples(tmp_path)
    (tmp_path / "gunicorn.conf.py").rename(tmp_path / "gunicorn_conf.py")
    (tmp_path / "mail.py").write_text("def send(user: int) -> None: ...")
    (tmp_path / "typed.py").write_text(TYPED)  # --strict refuses an ignore that is not needed
    options = ["--strict", "--follow-imports=silent", f"--cache-dir={tmp_path}"]
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *options, *tmp_path.glob("*.py")],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
