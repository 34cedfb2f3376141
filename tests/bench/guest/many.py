"""Many tasks at rest: starting, listing, editing and controlling them, and what they cost."""

import math
import time
from dataclasses import replace
from statistics import median

from .figures import BrokenError, Figure, Goal, compare
from .machine import megabytes, name_of, rounds, save, sh, since, switches, timed, wait_for
from .schedulers import APSCHEDULER, BOTH, NGND, TIMERS, Job, count, history, sleepers

MANY = 5000
SETTLE = 3  # seconds for start-up's last writes


def until_shown(job, change):
    """Milliseconds from a change until the history shows it, which follows the engine."""
    with history() as db:
        sql = "SELECT 1 FROM tasks WHERE key = ? AND schedule = ?"

        def shown():
            return db.execute(sql, (job.name, job.cron)).fetchall()

        if shown():
            raise BrokenError("the edit changes nothing")
        began = time.perf_counter()
        change()
        wait_for(shown, "the edit to apply", pause=0.0005)
        return since(began)


def _edit(scheduler, job):
    path, text = next(iter(scheduler.files(job).items()))
    time.sleep(1)
    if scheduler is NGND:
        return until_shown(job, lambda: save(path, text))
    began = time.perf_counter()
    save(path, text)
    sh(scheduler.reload)
    return since(began)


def edit():
    """one edit among 5,000 tasks, from the save until it is in force"""
    jobs, samples = sleepers(MANY), {}
    for scheduler, number in ((NGND, 7), (TIMERS, 3)):
        edits = [replace(job, minute=job.minute + 1) for job in jobs[: rounds(number)]]
        with scheduler.running(jobs):
            samples[scheduler.name] = [_edit(scheduler, job) for job in edits]
    goals = {"must": Goal(times=50), "aim": Goal(times=200)}
    yield compare("one edit among 5,000", "ms", samples, median, **goals)


def _listed(scheduler):
    began = time.perf_counter()
    text = sh(scheduler.listing)
    took = since(began)
    if (shown := sum("daily" in line for line in text.splitlines())) != MANY:
        raise BrokenError(f"{scheduler.name} lists {shown} of {MANY}")
    return took


def load():
    """starting with 5,000 tasks, and listing them"""
    first, lists, again = {}, {}, []
    for scheduler in BOTH:
        for _ in range(rounds(1)):
            with scheduler.running(sleepers(MANY)):
                first.setdefault(scheduler.name, []).append(scheduler.start_ms)
                time.sleep(1)
                lists.setdefault(scheduler.name, []).extend(_listed(scheduler) for _ in range(3))
                for _ in range(3 if scheduler is NGND else 0):
                    NGND.stop()
                    again.append(NGND.start())
    goals = {"must": Goal(times=3), "aim": Goal(times=10)}
    yield compare("start with 5,000, the first time", "ms", first, median, **goals)
    yield compare("start with 5,000, again", "ms", first | {"ngnd": again}, median, **goals)
    yield compare("list 5,000", "ms", lists, median, must=Goal(times=3), aim=Goal(times=5))


def _rest(scheduler):
    """After a run, since some of a scheduler is only loaded for the first."""
    if scheduler is not APSCHEDULER:
        sh(scheduler.commands("daily0")["run"])
    time.sleep(SETTLE)
    # The run's supervisor is kept for a while, in case another comes.
    wait_for(lambda: "ngn-supervisor" not in map(name_of, scheduler.processes()), "it to go")


def _at_rest(scheduler, number):
    with scheduler.running(sleepers(number)):
        _rest(scheduler)
        return {kind: megabytes(scheduler.processes(), kind) for kind in ("Pss", "Rss")}


def _per_live_run(number=20):
    jobs = [Job(f"live{n}", ["/usr/bin/sleep", "600"]) for n in range(number)]
    with NGND.running([*sleepers(1), *jobs]):
        _rest(NGND)
        before = megabytes(NGND.processes())
        for job in jobs:
            sh(NGND.commands(job.name)["start"])
        wait_for(lambda: count("task_runs WHERE status = 'running'") == number, "the runs")
        time.sleep(1)
        ours = [pid for pid in NGND.processes() if name_of(pid) != "sleep"]
        return (megabytes(ours) - before) / number


def memory():
    """memory with 10 and 5,000 tasks, and for each live run"""
    few = {each.name: _at_rest(each, 10) for each in (*BOTH, APSCHEDULER)}
    more = {each.name: _at_rest(each, MANY)["Pss"] - few[each.name]["Pss"] for each in BOTH}
    ours, theirs = few["ngnd"], few["APScheduler"]
    goals = {"must": Goal(most=40), "aim": Goal(most=25)}
    yield Figure("PSS with 10 tasks", "MB", ours["Pss"], theirs["Pss"], "APScheduler", **goals)
    yield Figure("RSS with 10 tasks", "MB", ours["Rss"], theirs["Rss"], "APScheduler")
    yield compare("PSS, more for 5,000", "MB", more, float, must=Goal(most=20), aim=Goal(most=10))
    yield Figure("PSS per live run", "MB", _per_live_run(), must=Goal(most=4), aim=Goal(most=2))


def idle():
    """wake-ups with nothing due"""
    seconds = rounds(30)
    with NGND.running(sleepers(10)):
        _rest(NGND)
        time.sleep(1)
        pids = NGND.processes()
        before = switches(pids)
        time.sleep(seconds)
        woken = sum(now - before.get(thread, 0) for thread, now in switches(pids).items())
    # The watchdog is fed every 30 s. Its message wakes PID 1, which may take the CPU once.
    allowed = 2 * math.ceil(seconds / 30)
    yield Figure(f"idle: context switches in {seconds} s", "", woken, must=Goal(most=allowed))


def _time_commands(scheduler, number, reloads):
    quick, slow = scheduler.commands("daily0"), scheduler.commands("slow")
    took = {"trigger --wait": [], "pause": [], "resume": [], "kill": []}
    with scheduler.running([*sleepers(number - 1), Job("slow", ["/usr/bin/sleep", "600"])]):
        _rest(scheduler)
        for _ in range(rounds(5)):
            took["trigger --wait"].append(timed(*quick["run"]))
            took["pause"].append(timed(*quick["pause"]))
            took["resume"].append(timed(*quick["resume"]))
            sh(slow["start"])
            time.sleep(0.3)
            took["kill"].append(timed(*slow["kill"]))
        return took | {"reload": [timed(*scheduler.reload) for _ in range(rounds(reloads))]}


def control():
    """trigger --wait, pause, resume, kill and reload, beside systemctl"""
    for number, reloads in ((10, 5), (MANY, 1)):
        took = {each.name: _time_commands(each, number, reloads) for each in BOTH}
        for command in took["ngnd"]:
            samples = {who: theirs[command] for who, theirs in took.items()}
            yield compare(f"{command}, {number:,} tasks", "ms", samples, median)
