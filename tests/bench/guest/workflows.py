"""Steps and `watch`, beside what systemd has for each."""

import itertools
import shlex
import shutil
import time
from statistics import median

from .figures import Goal, compare
from .machine import WORK, rounds, sh, wait_for
from .schedulers import BOTH, TIMERS, UNITS, Job, stamp
from .ticks import stamps

INBOX = WORK / "inbox"
WATCHER = Job("job", stamp("job"), trigger={"watch": f"{INBOX}/*.csv"})


def job_with_steps(argvs, period=None):
    steps = [{"name": f"s{number}", "command": argv} for number, argv in enumerate(argvs)]
    lines = "".join(f"ExecStart={shlex.join(argv)}\n" for argv in argvs[1:])
    return Job("job", argvs[0], period, fields={"steps": steps}, unit=f"Type=oneshot\n{lines}")


def spans_ms():
    """From each stamp `first` to the stamp `last` after it."""
    pairs = itertools.pairwise(stamps())
    return [(end - start) * 1000 for (_, start, _), (name, end, _) in pairs if name == "last"]


def _time_steps(scheduler, number, repeats):
    argvs = [stamp("first"), *[["/usr/bin/true"]] * (number - 2), stamp("last")]
    with scheduler.running([job_with_steps(argvs)]):
        for _ in range(repeats):
            time.sleep(0.3)
            sh(scheduler.commands("job")["run"])
    return spans_ms()


def steps():
    """ten steps and 1,000, beside as many ExecStart= lines, from the first's start to the last's"""
    for number, repeats in ((10, 15), (1000, 1)):
        samples = {each.name: _time_steps(each, number, rounds(repeats)) for each in BOTH}
        goals = {"must": Goal(times=1), "aim": Goal(times=3)}
        name = f"{number:,} steps: first to last"
        yield compare(name, "ms", samples, median, against="ExecStart=", **goals)


def empty_inbox():
    shutil.rmtree(INBOX, ignore_errors=True)
    INBOX.mkdir(parents=True)


def _delay_after_close_ms(path):
    earlier = len(list(stamps()))
    with path.open("a") as file:
        file.write("one more order\n")
        file.flush()
        closed_at = time.time()
    time.sleep(0.1)  # so as not to compete with the start
    wait_for(lambda: len(list(stamps())) > earlier, "the file's job")
    return (list(stamps())[earlier][1] - closed_at) * 1000


def _time_files(scheduler, gaps_s):
    """One file is written each time: for a new one, a path unit would not wait for the close."""
    empty_inbox()
    path = INBOX / "orders.csv"
    with scheduler.running([WATCHER]):
        if scheduler is TIMERS:
            (UNITS / "bench-job.path").write_text(f"[Path]\nPathChanged={path}\n")
            sh("systemctl start bench-job.path")
        delays = []
        for gap_s in (1, *gaps_s):
            time.sleep(gap_s)
            delays.append(_delay_after_close_ms(path))
    return delays[1:]


def _watch_figure(label, gaps_s):
    samples = {each.name: _time_files(each, gaps_s) for each in BOTH}
    goals = {"must": Goal(times=1 / 2), "aim": Goal(times=1)}
    return compare(f"{label}: close to start", "ms", samples, median, against=".path", **goals)


def watch():
    """a file's close to its job's start, beside a path unit"""
    yield _watch_figure("a file each half second", [0.4] * rounds(20))


def watch_cold():
    """the same, too seldom for any supervisor to be used again; takes a minute and a half"""
    yield _watch_figure("a file each 14 seconds", [14] * rounds(3))


ROWS = (steps, watch, watch_cold)
