"""Rounds, re-runs and backfills across two real daemons."""

import contextlib
import json

import pytest

from ngnd.fleet.connections import open_connection
from tests.support import wait_for
from tests.support.fleet import fires, select
from tests.support.project import Project


@pytest.fixture
def start_pair(url, tmp_path):
    """Starts two daemons with the same tasks. Their jobs share the working directory `tmp_path`."""
    hosts = []

    def start(*tasks):
        for name in "ab":
            hosts.append(host := Project(tmp_path / name, f"coordinator: {url}\n"))
            host.write(
                "tasks/all.yaml", json.dumps([each | {"cwd": str(tmp_path)} for each in tasks])
            )
            host.start()
        return hosts

    yield start
    for host in hosts:
        host.close()
    for host in hosts:
        assert "Traceback" not in host.log, host.log


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def test_one_failure_costs_one_skip_and_then_pairs_match(start_pair, url, tmp_path):
    note = "echo $NGN_SCHEDULED_FOR > $NGN_TASK"
    start_pair(
        {"key": "quick", "every": "2s", "command": f"if rm fail; then exit 1; fi; {note}"},
        {"key": "slow", "every": "2s", "command": f"sleep 0.3; {note}"},
        {
            "key": "report",
            "after": ["quick", "slow"],
            "command": "echo $NGN_SCHEDULED_FOR >> pairs",
        },
        {"key": "mail", "after": "report", "command": "true"},
    )
    wait_for(lambda: lines(tmp_path / "pairs"), "the first report")
    (tmp_path / "fail").touch()
    wait_for(lambda: ('"quick" failed',) in fires(url, "skip_reason", "mail"), "the skips")
    before = len(lines(tmp_path / "pairs"))
    wait_for(lambda: len(lines(tmp_path / "pairs")) >= before + 2, "two more reports")

    times = [int(line) for line in lines(tmp_path / "pairs")]
    assert len(times) == len(set(times))
    for key in ("quick", "slow"):
        assert {(at, "success") for at in times} <= set(fires(url, "scheduled_for, status", key))
    assert fires(url, "skip_reason", "report").count(('"quick" failed',)) == 1


def test_a_round_spans_hosts_and_a_repair_on_another_completes_it(start_pair, url, tmp_path):
    a, b = start_pair(
        {"key": "x", "schedule": "@manual", "params": {"DB": "shop"}, "command": "true"},
        {"key": "y", "schedule": "@manual", "command": "test -e fixed"},
        {"key": "z", "after": ["x", "y"], "params": {"DB": "none"}, "command": "echo $DB >> ran"},
    )
    assert a.ngn("trigger", "x", "--chain").returncode == 0
    assert a.ngn("trigger", "y", "--chain").returncode == 1
    assert [run["skip_reason"] for run in a.runs("z")] == ['"y" failed']
    (tmp_path / "fixed").touch()
    assert b.ngn("trigger", "y", "--for", "2020-01-01", "--chain").returncode == 0
    assert b.runs("z") == []
    assert select(url, "SELECT failures FROM ngn_tasks WHERE key = 'y'") == [(1,)]
    assert b.ngn("trigger", "y", "--chain").returncode == 0
    assert b.ngn("trigger", "y", "--chain").returncode == 0
    assert lines(tmp_path / "ran") == ["shop"]


@pytest.mark.parametrize("held", ["job", "holder"], ids=["overlap", "lock"])
def test_a_rerun_and_a_backfill_respect_a_run_on_another_host(start_pair, tmp_path, held):
    work = "echo $NGN_DATE >> dates; while test -e hold; do sleep 0.05; done"
    a, b = start_pair(
        {"key": "job", "schedule": "@yearly", "exclusive": "db", "command": work},
        {"key": "holder", "schedule": "@manual", "exclusive": "db", "command": work},
    )
    old = json.loads(b.ngn("trigger", "job", "--for", "2001-01-01", "--wait", "--json").stdout)
    (tmp_path / "hold").touch()
    a.ngn("trigger", held)
    wait_for(lambda: len(lines(tmp_path / "dates")) == 2, "the run on a")
    assert json.loads(b.ngn("rerun", old["id"], "--wait", "--json").stdout)["status"] == "skipped"
    b.ngn("backfill", "job", "--from", "2010-01-01", "--to", "2012-12-31")
    reason = "previous run still in progress" if held == "job" else 'lock "db" is held'
    wait_for(lambda: [run for run in b.runs("job", "pending") if run["detail"] == reason], "a wait")
    assert len(lines(tmp_path / "dates")) == 2
    (tmp_path / "hold").unlink()
    assert b.ngn("backfill", "job", "--wait").returncode == 0
    assert lines(tmp_path / "dates")[2:] == ["2010-01-01", "2011-01-01", "2012-01-01"]


def test_a_run_that_is_lost_with_its_host_skips_its_followers(start_pair, url):
    a, b = start_pair(
        {"key": "x", "schedule": "@manual", "command": "sleep 600"},
        {"key": "y", "schedule": "@manual", "command": "true"},
        {"key": "one", "after": "x", "command": "true"},
        {"key": "both", "after": ["x", "y"], "command": "true"},
    )
    a.ngn("trigger", "x")
    wait_for(lambda: a.runs("x", "running"), "the run to start")
    a.close()
    with contextlib.closing(open_connection(url, 30)) as connection:  # rather than wait 15 s
        connection.exchange(["UPDATE ngn_hosts SET stopped = 1"], [], {})
    b.ngn("kill", "x")
    for key in ("one", "both"):
        [skipped] = wait_for(lambda key=key: b.runs(key), "the skip")
        assert skipped["skip_reason"] == '"x" failed'


def test_upstreams_that_end_together_fire_their_follower_once(start_pair, url):
    roots = [{"key": f"root{n}", "every": "1s", "command": "true"} for n in range(4)]
    keys = [root["key"] for root in roots]
    start_pair(*roots, {"key": "last", "after": keys, "command": "true", "overlap": "allow"})
    wait_for(lambda: fires(url, "status", "last").count(("success",)) >= 4, "four rounds")
    requests = [request for (request,) in fires(url, "request", "last") if request]
    times = [json.loads(request)["for_time"] for request in requests]
    assert len(times) == len(set(times)) >= 4
