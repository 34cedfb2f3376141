"""Start delays, from the times that the jobs wrote down themselves."""

import math
import time
from dataclasses import dataclass

from .figures import BrokenError
from .machine import cpu_ms, idle_cpu, members, sleep_until
from .schedulers import NGND, STAMPS, clear, count, query

QUIET = 0.4  # how far into a period one tick's work is over, and the next one's has not begun


def stamps():
    """(name, time, tick or None) of each start, in seconds."""
    for line in STAMPS.read_text().splitlines():
        name, nanoseconds, *tick = line.split()
        yield name, int(nanoseconds) / 1e9, int(tick[0]) / 1000 if tick else None


def coming(period, number):
    """The next ticks, less those of a warm-up: one, and at least two seconds."""
    first = math.ceil((time.time() + max(2, 1.6 * period)) / period) * period
    return range(first, first + number * period, period)


def starts(jobs, ticks):
    """The delay in ms of each (name, tick) that started. A peer's tick is the last one passed."""
    names, found = {job.name for job in jobs}, {}
    for name, at, told in stamps():
        tick = told or at - (at - ticks.start) % ticks.step
        if name in names and (tick := round(tick)) in ticks:
            if at < tick or (told and (name, tick) in found):
                raise BrokenError(f"{name} started early or twice for the tick at {tick}")
            found.setdefault((name, tick), (at - tick) * 1000)
    return found


def delays(scheduler, jobs, ticks):
    """Every fire's delay, tick by tick."""
    found, due = starts(jobs, ticks), len(jobs) * len(ticks)
    if len(found) < due:
        why = f"; its history has {outcomes()}" if scheduler is NGND else ""
        raise BrokenError(f"{scheduler.name} missed {due - len(found)} of {due} fires{why}")
    return [found[job.name, tick] for tick in ticks for job in jobs]


def outcomes():
    kinds = "status, skip_reason, reason"
    return query(f"SELECT {kinds}, max(detail), sum(fires) FROM task_runs GROUP BY {kinds}")


def settle(scheduler, jobs, ticks, seconds=5):
    """Give stragglers time, and make sure that ngnd paid for a scope and a row each."""
    due, deadline = len(jobs) * len(ticks), time.monotonic() + seconds
    rows = """task_runs WHERE status = 'success' AND executor = 'scope'
        AND scheduled_for BETWEEN ? AND ?"""
    while len(starts(jobs, ticks)) < due or (
        scheduler is NGND and count(rows, ticks[0] * 1000, ticks[-1] * 1000) < due
    ):
        if time.monotonic() > deadline:
            delays(scheduler, jobs, ticks)
            raise BrokenError(f"not all of {due} runs are recorded as successes: {outcomes()}")
        time.sleep(0.25)


@dataclass(frozen=True)
class Watched:
    """The start delays and CPU time of the runs that were watched."""

    delays: list[float]
    cpu: dict[str, float]  # ms a run, by process; `all` is the whole guest, less idle


def watch(scheduler, jobs, number, settings=None):
    """Whole periods of a steady state, so that work done ahead of a tick or after it counts."""
    clear()
    period, idle = jobs[0].period, idle_cpu()
    with scheduler.running(jobs, settings):
        ticks = coming(period, number)
        lasting = members("init.scope", "system.slice", "ngnd.service")
        sleep_until(ticks[0] - period + QUIET * period)
        before = cpu_ms(lasting)
        sleep_until(ticks[-1] + QUIET * period)
        spent = {name: ms - before.get(name, 0) for name, ms in cpu_ms(lasting).items()}
        settle(scheduler, jobs, ticks)
    spent["all"] -= idle * period * number
    spent["jobs and supervisors"] = 2 * spent["all"] - sum(spent.values())
    runs = len(jobs) * number
    return Watched(delays(scheduler, jobs, ticks), {name: ms / runs for name, ms in spent.items()})
