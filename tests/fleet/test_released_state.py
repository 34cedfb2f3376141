"""The shared tables and the fleet.outbox that releases wrote.

In those of 0.1.0, host b has run `job` twice, skipped three fires, paused `held` and stopped. Host
a won `job` and `long` (runs 1 and 2), and died with four updates unsent: the failure of run 1, four
skipped fires, a pause of `other` and the resume of `held`.

In those of 0.2.0, `counter` has counted to 2 in `ctx.kv`, `broken` has failed and been
acknowledged, and `held` is paused.
"""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from ngnd.core.run import MISSED, UNCLAIMED, Pause
from ngnd.fleet.client import FleetClient
from ngnd.fleet.outbox import FleetOutbox
from tests.support import wait_for
from tests.support.fleet import FleetHost, fires, on_a_loop, select, task, until
from tests.support.named_hosts import faults

FIXTURES = Path(__file__).parents[1] / "fixtures/0.1.0"


def at(second):
    return 1_700_000_000_000 + second * 1000


def load_tables(release, url):
    if url.startswith("sqlite:"):
        shutil.copy(release / "fleet.sqlite", url.removeprefix("sqlite:"))
    else:
        dump = release / "fleet.postgresql.sql"
        load = ["psql", "--no-psqlrc", "--quiet", "--set=ON_ERROR_STOP=1", "--file", dump, url]
        subprocess.run(load, check=True, stdout=subprocess.DEVNULL)


@pytest.fixture
def released_url(url):
    """Each coordinator, with the tables of 0.1.0."""
    load_tables(FIXTURES, url)
    return url


def test_commands_read_the_tables_whole(released_url):
    with contextlib.closing(FleetClient(released_url)) as client:
        runs, status = client.runs(task="job", limit=10), client.status()
    assert [(run["scheduled_for"], run["status"], run["fires"], run["host"]) for run in runs] == [
        (at(5), "running", 1, "a"),
        (at(2), "skipped", 3, "b"),
        (at(1), "failure", 1, "b"),
        (at(0), "success", 1, "b"),
    ]
    assert [host["host"] for host in status["hosts"]] == ["a", "b"]
    assert sorted(run["task"] for run in status["open"]) == ["job", "long"]
    assert [(run["task"], run["failures"]) for run in status["failing"]] == [("job", 1)]


@on_a_loop
async def test_an_upgraded_host_sends_its_outbox_and_keeps_its_hold(released_url, tmp_path):
    url = released_url
    shutil.copy(FIXTURES / "fleet.outbox", tmp_path)
    os.symlink("0123456789ab", tmp_path / "fleet.id")
    await FleetHost(url, "a", state=tmp_path, open_run_ids=[2], first_id=3).flush()
    assert fires(url, "scheduled_for, fires, status, skip_reason, exit_code, attempt, detail") == [
        (at(0), 1, "success", None, None, 1, None),
        (at(1), 1, "failure", None, None, 1, None),
        (at(2), 3, "skipped", MISSED, None, None, None),
        (at(5), 1, "failure", None, 7, 2, "no room: grüße"),
        (at(6), 4, "skipped", UNCLAIMED, None, None, None),
    ]
    assert select(url, "SELECT member FROM ngn_hosts WHERE host = 'a'") == [("a/0123456789ab",)]

    c = FleetHost(url, "c")
    await until(lambda: c.task_states == {"job": (2, at(0) + 500)})
    assert c.pauses == {"held": None, "other": Pause(at(7), None, "maintenance")}
    assert {await c.claim(task(), at(second)) for second in range(10)} == {"taken"}
    assert await c.claim(task(), at(10)) == "won"
    blocked = await c.claim_result(task("next", exclusive=("x",)), at(10))
    assert blocked == ("skip", 'lock "x" is held', "by long, run 2 on a")


def test_this_release_writes_the_same_outbox(tmp_path):
    path = shutil.copy(FIXTURES / "fleet.outbox", tmp_path)
    with contextlib.closing(FleetOutbox(path)) as outbox:
        assert len(outbox) == 4
    assert Path(path).read_bytes() == (FIXTURES / "fleet.outbox").read_bytes()


def test_a_new_host_has_the_keys_output_acknowledgements_and_pauses_of_0_2_0(url, hosts):
    load_tables(FIXTURES.with_name("0.2.0"), url)
    hosts.define({"key": "broken", "command": "false"}, {"key": "held", "command": "true"})
    hosts.define_python("counter", 'return int(ctx.kv.get("count"))')
    host = hosts.start("c", url, "retention: 36500d")

    assert host.trigger("counter")["result"] == "2"
    assert host.ngn("logs", "broken").stdout == "no room: grüße\n"
    wait_for(lambda: faults(host, "broken").get("failing", {}).get("ack_reason") == "known")
    wait_for(lambda: host.rows("SELECT reason FROM pauses") == [{"reason": "maintenance"}])
