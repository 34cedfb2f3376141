"""Start delay and CPU time of a run: alone, in a crowd, and for each kind of target."""

import math
import shlex
import time
from dataclasses import replace
from operator import itemgetter
from pathlib import Path
from statistics import median

from .figures import Figure, Goal, compare, p99
from .machine import WORK, rounds, sh, sleep_until, wait_for, web_server
from .schedulers import APSCHEDULER, BOTH, FLOOR, NGND, STAMPS, TIMERS, Job, clear, stamp, stampers
from .ticks import delays, settle, stamps, watch

CPU_GOALS = {"must": Goal(times=1 / 2.4), "aim": Goal(times=1 / 1.5)}
CROWD_CPU_GOALS = {"must": Goal(times=1 / 1.5), "aim": Goal(times=1)}
DELAY_GOALS = {"must": Goal(times=5), "aim": Goal(times=10)}
ALL = (*BOTH, APSCHEDULER)
PYTHON = "/usr/bin/python3"

TASK_FILE = f"""import time; now = time.time_ns()
timing = "* * * * * *"
with open("{STAMPS}", "a") as file:
    file.write(f"job {{now}}\\n")

def task(ctx):
    pass
"""
HANDLER = f"""import time

def stamp():
    now = time.time_ns()
    with open("{STAMPS}", "a") as file:
        file.write(f"job {{now}}\\n")
"""
REGISTRY = """import bench_handler
from ngnd import Registry

registry = Registry("stamp", bench_handler.stamp)
"""


def measure(label, jobs, ticks=8, *, among=BOTH, settings=None, delay=None, cpu=None):
    seen = {each.name: watch(each, jobs, rounds(ticks), settings) for each in among}
    samples = {who: theirs.delays for who, theirs in seen.items()}
    shares = {who: theirs.cpu for who, theirs in seen.items()}
    first, second = ("median", median), ("p99", p99)
    if len(jobs) > 1:
        first, second = second, first
    yield compare(f"{label}: start delay, {first[0]}", "ms", samples, first[1], **delay or {})
    if len(samples["ngnd"]) >= 100:
        yield compare(f"{label}: start delay, {second[0]}", "ms", samples, second[1])
    name = f"{label}: CPU per run"
    yield compare(name, "ms", shares, itemgetter("all"), breakdown=shares, **cpu or {})


def one():
    """one job a second: start delay and CPU"""
    return measure("one job", stampers(1, 1), 10, among=ALL, delay=DELAY_GOALS, cpu=CPU_GOALS)


def floor():
    """the CPU of the barest Python loop that gives one job a second a scope and a synced row"""
    shares = {each.name: watch(each, stampers(1, 1), rounds(10)).cpu for each in (FLOOR, TIMERS)}
    bare, theirs = (share["all"] for share in shares.values())
    yield Figure("one job, from a bare loop: CPU per run", "ms", bare, theirs, breakdown=shares)


def crowd():
    """200 jobs on one tick: start delay and CPU"""
    goals = {"must": Goal(times=3), "aim": Goal(times=6)}
    return measure("200 jobs", stampers(200, 5), 4, among=ALL, delay=goals, cpu=CROWD_CPU_GOALS)


def cold():
    """the same, too seldom for any supervisor to be used again"""
    return measure("200 jobs, cold", stampers(200, 20), 1)


def python():
    """a Python task's first line, beside the same file as a script"""
    script = WORK / "job.py"
    script.write_text(TASK_FILE)
    job = Job("job", [PYTHON, str(script)], 1, source=TASK_FILE)
    return measure("Python task", [job], among=ALL, delay=DELAY_GOALS)


def shell():
    """a shell command"""
    line = shlex.join(stamp("job"))
    argv = ["/bin/bash", "-e", "-o", "pipefail", "-c", line]
    return measure("shell command", [Job("job", argv, 1, fields={"command": line})])


def api():
    """an HTTP call, until the server has it, beside curl"""

    def answer():
        now = time.time_ns()
        with STAMPS.open("a") as file:
            file.write(f"job {now}\n")
        return b""

    with web_server(answer) as url:
        fields = {"target": {"type": "api", "url": url}}
        job = Job("job", ["/usr/bin/curl", "-fsS", "-XPOST", url], 1, fields=fields)
        yield from measure("api call", [job])


def handler():
    """a handler, beside a script that calls the same function"""
    site = Path(sh([PYTHON, "-c", "import site; print(site.getsitepackages()[0])"]))
    site.mkdir(parents=True, exist_ok=True)
    (site / "bench_handler.py").write_text(HANDLER)
    (site / "bench_registry.py").write_text(REGISTRY)
    sh([PYTHON, "-m", "compileall", site])
    argv = [PYTHON, "-c", "import bench_handler; bench_handler.stamp()"]
    job = Job("job", argv, 1, fields={"target": {"type": "handler", "key": "stamp"}})
    return measure("handler", [job], settings={"handlers": "bench_registry:registry"})


def sandbox():
    """each sandbox, beside a service with the same protections"""
    strict = f"""ProtectSystem=strict\nPrivateTmp=yes\nProtectHome=yes\nPrivateNetwork=yes
        ProtectProc=invisible\nReadWritePaths={WORK}\n"""
    for label, ours, theirs in (
        ("system", "system", "ProtectSystem=full\nPrivateTmp=yes\n"),
        ("strict", {"writable": [str(WORK)]}, strict),
    ):
        job = Job("job", stamp("job"), 1, unit=theirs)
        job = replace(job, fields={"command": job.argv, "sandbox": ours})
        yield from measure(f"{label} sandbox", [job], 6)


def pileup():
    """1,000 jobs on one tick, which must all start"""
    samples = {}
    for scheduler in BOTH:
        tick = math.ceil(time.time()) + 18  # time to load them, and for ngnd to prepare them
        jobs, ticks = stampers(1000, 60, tick % 60), range(tick, tick + 60, 60)
        with scheduler.running(jobs):
            sleep_until(tick + 3)
            settle(scheduler, jobs, ticks, seconds=45)
        samples[scheduler.name] = delays(scheduler, jobs, ticks)
    yield compare("1,000 jobs: start delay, median", "ms", samples, median)
    yield compare("1,000 jobs: the last to start", "ms", samples, max)


def cron():
    """one job under cron, which takes up to a minute a sample"""
    ours = watch(NGND, stampers(1, 1), rounds(5)).delays
    clear()
    Path("/etc/cron.d/bench").write_text(f"* * * * * root {shlex.join(stamp('job'))}\n")
    sh("systemctl start cron")
    try:
        wait_for(lambda: len(list(stamps())) >= rounds(1), "cron", 70 * rounds(1), pause=0.5)
    finally:
        sh("systemctl stop cron")
    theirs = [at % 60 * 1000 for _, at, _ in stamps()]
    name, samples = "one job, beside cron: start delay", {"ngnd": ours, "cron": theirs}
    yield Figure(name, "ms", median(ours), median(theirs), "cron", samples=samples)
