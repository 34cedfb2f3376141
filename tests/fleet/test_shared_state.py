"""What real daemons share: keys, locks, output, faults and acknowledgements."""

import json

from tests.support import postgres, wait_for
from tests.support.fleet import select
from tests.support.named_hosts import faults
from tests.support.project import report

COUNT = """
count = int(ctx.kv.get("count", "0")) + 1
ctx.kv.set("count", str(count))
print("counted to", count)
return {"count": count}
"""


def count(host):
    return json.loads(host.trigger("counter")["result"])["count"]


def test_a_shared_task_counts_across_hosts_and_any_host_shows_its_run(hosts):
    url = postgres.shared().database()
    hosts.define_python("counter", COUNT)
    hosts.define_python("own", COUNT, 'timing = "@manual"\nngn = {"each_host": True}')
    a, b, c = (hosts.start(name, url) for name in "abc")
    assert [count(host) for host in (a, b, c, c, a, b, b, a, c)] == list(range(1, 10))
    assert [host.trigger("own")["result"] for host in (a, b)] == ['{"count": 1}'] * 2

    last = c.runs("counter")[-1]
    wait_for(lambda: len(report(a, "runs", "counter", "--status", "success")) == 9)
    for host in (a, c):
        for name in ("counter", f"c:{last['id']}"):
            shown = report(host, "show", name)
            assert (shown["host"], shown["id"], shown["result"]) == (
                "c",
                last["id"],
                last["result"],
            )
            assert host.ngn("logs", name).stdout == "counted to 9\n"
    text = a.ngn("show", "counter").stdout
    assert f"Run c:{last['id']} of counter" in text and "counted to 9" in text
    listed = [[run["ref"] for run in report(host, "runs", "counter")] for host in (a, b, c)]
    assert listed[0] == listed[1] == listed[2] and listed[0][0] == f"c:{last['id']}"
    assert [run["host"] for run in report(a, "runs") if run["task"] == "own"] == ["a"]
    assert len(report(a, "runs", "counter", "--local")) == 3
    assert "no run 999 of c" in a.ngn("show", "c:999").stderr


def test_values_from_before_the_fleet_are_moved_and_the_newest_wins(hosts, url):
    hosts.define_python("counter", COUNT)
    a, b = hosts.start("a", None), hosts.start("b", None)
    assert [count(a), count(b), count(b)] == [1, 1, 2]
    a.stop()
    b.stop()
    hosts.start("a", url)
    wait_for(lambda: "counter: ctx.kv is now in the coordinator" in a.log)
    assert count(hosts.start("b", url)) == 3
    assert "disagree on 'count' in ctx.kv. The newest, from b," in b.log and "that a had" in b.log
    assert [row["value"] for row in a.rows("SELECT value FROM kvs")] == ["1"]
    a.stop()
    assert count(hosts.start("a", url)) == 4
    assert "disagree" not in a.log  # its values are moved only once


def test_a_jobs_lock_holds_on_every_host_and_through_a_restart(hosts, url, tmp_path):
    hold = f"""
    with ctx.lock("x"):
        note("held")
        while not os.path.exists("{tmp_path}/go"):
            time.sleep(0.05)
        ctx.kv.set("after", "the restart")
        note("releasing")
    """
    hosts.define_python("holder", hold, 'timing = "@manual"\nngn = {"timeout": "2m"}')
    hosts.define_python("hasty", 'with ctx.lock("x", wait=False):\n    pass')
    hosts.define_python("patient", 'note("waiting")\nwith ctx.lock("x"):\n    note("got")')
    hosts.define({"key": "exclusive", "command": "true", "exclusive": "x"})
    a, b = hosts.start("a", url), hosts.start("b", url)
    a.ask("trigger", task="holder")
    wait_for(lambda: hosts.notes("held"))
    a.kill()
    hosts.start("a", url)
    assert 'lock "x" is held' in b.trigger("hasty")["detail"]
    assert b.trigger("exclusive")["skip_reason"] == 'lock "x" is held'
    b.ask("trigger", task="patient")
    wait_for(lambda: hosts.notes("waiting"))
    assert [run["task"] for run in report(b, "status")["running"]] == ["patient", "holder"]
    (tmp_path / "go").touch()
    wait_for(lambda: hosts.notes("got"))
    assert hosts.notes()[-2:] == [["releasing"], ["got"]]
    wait_for(lambda: b.runs("patient", "success"))
    assert select(url, "SELECT value FROM ngn_keys") == [('"the restart"',)]


def test_faults_and_acknowledgements_are_the_same_on_every_host(hosts, url, tmp_path):
    hosts.define(
        {"key": "holder", "command": "sleep 600", "exclusive": "x"},
        {"key": "blocked", "command": "true", "exclusive": "x", "notify": {"to": "ops"}},
        {"key": "broken", "command": "echo no such table >&2; exit 3"},
    )
    alerts = tmp_path / "alerts"
    settings = f"channels: {{ops: {{command: 'cat >> {alerts}'}}}}"
    a, b = hosts.start("a", url, settings), hosts.start("b", url, settings)
    a.ask("trigger", task="holder")
    wait_for(lambda: a.runs("holder", "running"))
    assert b.trigger("blocked")["status"] == "skipped"
    failed = b.trigger("broken")
    c = hosts.start("c", url, settings)

    def state(host):
        status = report(host, "status")
        listed = (status["faults"], status["acknowledged"])
        return [sorted((fault["task"], fault["kind"]) for fault in each) for each in listed]

    both = [("blocked", "behind"), ("broken", "failing")]
    for host in (a, b, c):
        wait_for(lambda host=host: state(host) == [both, []], "the faults")
    assert len({faults(host, "blocked")["behind"]["at"] for host in (a, b, c)}) == 1
    text = a.ngn("status").stdout
    assert f"run b:{failed['id']}" in text and "no such table" in text
    wait_for(lambda: alerts.exists() and "blocked is behind" in alerts.read_text())

    c.stop()
    assert any("blocked is behind" in cause for cause in report(c, "status", "--fleet")["causes"])
    assert a.ngn("ack", "b*", "--reason", "known").returncode == 0
    hosts.start("c", url, settings)
    for host in (a, b, c):
        wait_for(lambda host=host: state(host) == [[], both], "the acknowledgements")
    assert b.ngn("status", "--fleet").returncode == 0
    assert alerts.read_text().count("blocked is behind") == 1

    assert c.trigger("blocked")["status"] == "skipped"
    wait_for(lambda: state(b)[0] == [("blocked", "behind")], "a new drop to count")
    assert faults(b, "blocked")["behind"]["fires"] == 1
    b.ngn("kill", "holder")
    assert c.trigger("blocked")["status"] == "success"
    wait_for(lambda: not (faults(a, "blocked") or faults(b, "blocked")), "the success to count")


def test_check_warns_of_a_task_database_that_any_host_may_open(project):
    project.configure("coordinator: sqlite:fleet.sqlite\nlabels: gpu")
    for key, field in (
        ("any", ""),
        ("label", "ngn = {'hosts': 'gpu'}"),
        ("pinned", "ngn = {'hosts': 'db1'}"),
    ):
        project.write(f"tasks/{key}.py", f"timing = '@daily'\n{field}\ndef task(ctx): ctx.sqlite")
    warned = [each["key"] for each in report(project, "check")["warnings"]]
    assert warned == ["any", "label"]
