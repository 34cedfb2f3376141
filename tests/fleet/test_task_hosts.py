"""`hosts` and `labels`."""

import pytest

from ngnd.core.hosts import Host
from tests.support import postgres, wait_for
from tests.support.named_hosts import faults
from tests.support.project import report

NOTE = 'echo $NGN_TASK $WHO $NGN_DATE >> "$NOTES"'


@pytest.mark.parametrize(
    ("patterns", "matches"),
    [
        ([], True),
        (["gpu"], True),
        (["db-*"], True),
        (["db-1"], True),
        (["*.org", "x"], True),
        (["db"], False),
        (["cpu", "web-*"], False),
    ],
)
def test_a_pattern_matches_a_label_or_either_form_of_the_name(patterns, matches):
    assert Host("DB-1.example.org", ("gpu",)).matches(patterns) is matches


def test_tasks_and_followers_run_only_where_they_may(hosts):
    url = postgres.shared().database()
    hosts.define(
        {"key": "tick", "every": "500ms", "command": NOTE, "hosts": "gpu"},
        {"key": "each", "every": "500ms", "command": NOTE, "hosts": "db-*", "each_host": True},
        {"key": "export", "command": NOTE, "hosts": ["db-*"]},
        {"key": "train", "after": ["export"], "command": NOTE, "hosts": "gpu"},
        {"key": "load", "after": ["train"], "command": NOTE, "hosts": "db-1"},
        {"key": "orphan", "command": NOTE, "hosts": "tape", "user": "only-on-that-host"},
    )
    gpu = hosts.start("w", url, "labels: [GPU]")
    db = hosts.start("db-1", url)
    wait_for(lambda: not faults(gpu, "export") and not faults(db, "train"), "the hosts to meet")
    refused = gpu.ngn("trigger", "export")
    assert refused.returncode == 1 and "ask on db-1" in refused.stderr
    db.trigger("export")
    wait_for(lambda: hosts.notes("load"), "the chain to pass between the hosts")
    ran_on = {
        key: {host for host, _ in hosts.notes(key)} for key in ("tick", "each", "train", "load")
    }
    assert ran_on == {"tick": {"w"}, "each": {"db-1"}, "train": {"w"}, "load": {"db-1"}}
    assert len(hosts.notes("train")) == 1 and not db.runs("train")
    for host in (gpu, db):
        assert faults(host, "orphan")["behind"]["detail"] == "no live host matches: hosts: tape"

    gpu.stop()
    wait_for(lambda: "behind" in faults(db, "train"), "the task to lack a host")
    wait_for(lambda: report(db, "runs", "tick", "--fleet", "--status", "skipped"))
    lines = db.ngn("runs", "tick", "--fleet", "--status", "skipped").stdout.splitlines()
    assert lines[1].split()[:3] == ["-", "tick", "skipped"] and "no live host" in lines[1]
    hosts.start("w", url, "labels: gpu")
    wait_for(lambda: not faults(db, "train") and not faults(db, "tick"), "the host to count again")


def test_without_a_fleet_a_task_for_other_hosts_is_behind(hosts):
    hosts.define({"key": "job", "every": "1s", "command": NOTE, "hosts": "gpu"})
    alone = hosts.start("a", None)
    wait_for(lambda: alone.runs("job", "skipped"))
    status = alone.ngn("status")
    assert status.returncode == 1 and "no live host matches" in status.stdout
    assert "runs only on the hosts gpu" in alone.ngn("shell", "job").stderr
    assert not hosts.notes()
