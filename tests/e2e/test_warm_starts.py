"""Forked runs under the service: their user, scope, limits and separation."""

import json
import textwrap

import pytest

SECRET = "s3cret-90ac41f7"
SURROUNDINGS = """
import ctypes, os, re

def task(ctx):
    status = dict(line.split(":", 1) for line in open("/proc/self/status"))
    names = "Uid Gid Groups Umask NoNewPrivs CapEff CapPrm CapInh CapAmb SigBlk SigCgt".split()
    group = open("/proc/self/cgroup").read().strip()
    assert group.endswith(f"-{ctx.run.id}.scope/job"), group
    open("/dev/stdout", "w").close()
    keyutils = ctypes.CDLL("libkeyutils.so.1")
    assert keyutils.keyctl_search(-3, b"user", b"sample", 0) < 0
    assert keyutils.add_key(b"user", b"sample", b"value", 5, -3) > 0
    return {
        "seed": hash("seed"),
        "status": [status[name] for name in names],
        "limits": open("/proc/self/limits").read(),
        "oom": open("/proc/self/oom_score_adj").read(),
        "nice": os.nice(0),
        "folder": os.getcwd(),
        "descriptors": sorted(os.listdir("/proc/self/fd")),
        "variables": {k: v for k, v in os.environ.items() if not k.startswith("NGN_")},
        "token": open(os.environ["FILE"]).read() if "FILE" in os.environ else None,
    }
"""
LIST_READABLE = """
import os

def task():
    readable = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        for name in ("environ", "mem"):
            try:
                open(f"/proc/{pid}/{name}", "rb").close()
                readable.append(int(pid))
            except OSError:
                pass
    return {"seed": hash("seed"), "others": [p for p in readable if p != os.getpid()],
            "own": os.getpid() in readable}
"""
WAYS = {"fresh": {"condition": "true"}, "shared": {}, "preload": {"preload": "colorsys"}}


def define(box, key, code, timing="@manual", **fields):
    box.write(f"{key}.py", f"timing = {timing!r}\nngn = {fields!r}\n{textwrap.dedent(code)}")


def result_of(box, key):
    run = box.trigger(key)
    assert run["status"] == "success", (run, box.logs(run))
    return json.loads(run["result"])


def forked_result(box, key):
    """The result of a run that has the hash seed, and so the template, of the one before it."""
    seeds = []
    while len(seeds) < 6:
        result = result_of(box, key)
        seeds.append(result.pop("seed"))
        if seeds[-2:] == [seeds[-1]] * 2:
            return result
    raise AssertionError(f"no run of {key} was forked")


@pytest.mark.parametrize(
    "fields",
    [
        {"secrets": {"TOKEN": "/etc/ngn.d/token"}, "limits": {"open_files": 300}},
        {"user": "www-data", "group": "mail", "nice": -3, "umask": "077"},
        {"user": "root"},
    ],
    ids=["shared-account", "own-account", "root"],
)
def test_a_forked_run_has_the_identity_and_limits_of_a_fresh_one(box, fields):
    box.write("/etc/ngn.d/token", SECRET, mode=0o600)
    for way, own in WAYS.items():
        define(box, way, SURROUNDINGS, **fields, **own)
    fresh = result_of(box, "fresh")
    del fresh["seed"]
    assert forked_result(box, "shared") == fresh
    assert forked_result(box, "preload") == fresh


def test_a_forked_run_can_read_no_other_process_and_no_template(box):
    box.write("/etc/ngn.d/token", SECRET, mode=0o600)
    hold = """
        import os, time
        def task():
            while os.path.exists("/srv/test/hold"): print("holding"); time.sleep(600)
            return {"seed": hash("seed")}
    """
    for way in ("shared", "preload"):
        define(box, f"holder-{way}", hold, secrets={"TOKEN": "/etc/ngn.d/token"}, **WAYS[way])
        define(box, way, LIST_READABLE, **WAYS[way])
        forked_result(box, f"holder-{way}")
    box.sh("touch /srv/test/hold")
    for way in ("shared", "preload"):
        held = box.start(f"holder-{way}")
        box.wait(lambda held=held: box.logs(held), "the holder")
    for way in ("shared", "preload"):
        assert forked_result(box, way) == {"others": [], "own": True}


def test_a_template_has_a_scope_of_its_own_and_secret_files(box):
    box.write("/etc/ngn.d/token", SECRET, mode=0o600)
    secrets = {"FILE": {"path": "/etc/ngn.d/token", "as": "file"}}
    define(box, "job", SURROUNDINGS, preload="colorsys", secrets=secrets)
    assert forked_result(box, "job")["token"] == "***"
    box.wait(lambda: [name.endswith("-template.scope") for name in box.scopes()] == [True], "one")
    box.sh(f"timeout 4 systemctl stop {box.scopes()[0]}")
    assert result_of(box, "job")["token"] == "***"
    box.sh("systemctl stop ngnd")
    box.wait(lambda: not box.scopes(), "the template to end")


@pytest.mark.parametrize("way", ["shared", "preload"])
def test_a_forked_run_outlives_a_restart(box, way):
    code = """
        import os, sys, time
        def task():
            if os.path.exists("/srv/test/hold"):
                print("holding")
                while os.path.exists("/srv/test/hold"): time.sleep(0.05)
                sys.exit(7)
            return {"seed": hash("seed")}
    """
    define(box, "job", code, **WAYS[way])
    forked_result(box, "job")
    box.sh("touch /srv/test/hold")
    held = box.start("job")
    box.wait(lambda: box.logs(held), "the job's first line")
    box.sh("systemctl restart ngnd; rm /srv/test/hold")
    assert box.ended(held)["exit_code"] == 7
    box.wait(lambda: not box.scopes(), "the scopes to end")


def test_killed_templates_cost_no_fire(box):
    for way in ("shared", "preload"):
        define(box, way, "def task(): return hash('seed')", "*/2 * * * * *", **WAYS[way])
    box.sh("ngn reload")
    box.wait_runs("preload", count=3)
    box.wait_until("pgrep -P $(systemctl show --value -p MainPID ngnd) -x ngn-template")
    box.sh("kill -9 $(pgrep -P $(systemctl show --value -p MainPID ngnd) -x ngn-template)")
    box.sh("systemctl kill -s KILL 'ngn-preload-*-template.scope'")
    for way in ("shared", "preload"):
        runs = box.wait_runs(way, count=len(box.runs(way)) + 3)
        assert {run["status"] for run in runs} == {"success"}
        first = runs[0]["scheduled_for"]
        assert [run["scheduled_for"] for run in runs] == [
            first + 2000 * n for n in range(len(runs))
        ]
        assert 1 < len({run["result"] for run in runs}) < len(runs)
