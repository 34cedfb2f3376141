"""What might make a tick late, and more work than the host can do."""

import itertools
import shlex
import time
from statistics import median

from .figures import BrokenError, Figure, Goal, compare, p99
from .machine import WORK, megabytes, rounds, sampling, sh, sleep_until, wait_for
from .schedulers import BOTH, NGND, Job, count, history, query, sleepers, stamp, stampers
from .ticks import coming, outcomes, stamps, starts

NEIGHBOUR = Job("neighbour", stamp("neighbour"), 1)
ON_TIME = Goal(most=100)  # ms
FLAT = Goal(most=20)  # MB: a few supervisors, and a tenth of what is printed
NONE = Goal(most=0)
TOO_MANY = 800  # jobs a second

FILL = """
WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {runs})
INSERT INTO task_runs (id, task, status, scheduled_for, started_at, ended_at, exit_code)
SELECT i, 'old' || (i % 50), 'success', {at} + i, {at} + i, {at} + i + 9, 0 FROM n;
INSERT INTO logs (task_run_id, seq, status, stream, value, created_at)
SELECT id, seq, 'info', 'stdout', hex(randomblob(40)), started_at
FROM task_runs, (SELECT 0 AS seq UNION SELECT 1) ORDER BY id;
"""
HEAVY = """SELECT task, count(DISTINCT value) FROM task_runs
    JOIN logs ON task_run_id = task_runs.id GROUP BY task"""


def disturbed(disturb):
    """The neighbour's delays while `disturb` is called over and over, and the fires it missed.

    A missed fire counts as late until the next start.
    """
    first = coming(1, 1)[0]
    sleep_until(first - 0.5)
    while time.time() < first + rounds(7) and disturb() is not False:
        pass
    ticks = range(first, int(time.time()) + 1)
    if not ticks:
        raise BrokenError("the disturbance was over before the first tick")

    def times():
        return [at for name, at, _ in stamps() if name == NEIGHBOUR.name]

    wait_for(lambda: max(times(), default=0) > ticks.stop, "the neighbour to start again")
    found, later = starts([NEIGHBOUR], ticks), times()
    late = [
        found.get((NEIGHBOUR.name, tick)) or (min(at for at in later if at > tick) - tick) * 1000
        for tick in ticks
    ]
    return late, len(ticks) - len(found)


def neighbour_figures(label, seen, **goals):
    late = {who: delays for who, (delays, _) in seen.items()}
    missed = {who: number for who, (_, number) in seen.items()}
    yield compare(f"{label}: neighbour's delay, median", "ms", late, median)
    yield compare(f"{label}: neighbour's delay, worst", "ms", late, max, **goals)
    yield compare(f"{label}: neighbour's missed fires", "", missed, int, must=NONE)


def _flood(scheduler, job):
    with scheduler.running([NEIGHBOUR, job]):
        # Not `ngn trigger --wait`, which would read the output back as well.
        start = scheduler.commands(job.name)["start"]

        def marks(name):
            return [at for mark, at, _ in stamps() if mark == name]

        def print_it():
            done = len(marks("ended"))
            sh(start)
            wait_for(lambda: len(marks("ended")) > done, "the flood to end", 180, pause=0.02)
            if scheduler is NGND:
                rows = "task_runs WHERE task = 'flood' AND status = 'success'"
                wait_for(lambda: count(rows) > done, "the flood's row", pause=0.02)

        with sampling(lambda: megabytes(scheduler.processes(), "Pss_Anon"), 0.1) as held:
            seen = disturbed(print_it)
    took = [(end - begin) * 1000 for begin, end in zip(marks("began"), marks("ended"), strict=True)]
    return took, [each - held[0] for each in held], seen


def flood():
    """a job that prints 200 MB: its time, a neighbour's delay, and memory"""
    return _flood_figures("200 MB", {}, must=Goal(times=1), aim=Goal(times=2))


def flood_secrets():
    """the same job with three secrets, one of which it prints in every thousandth line"""
    secrets = {
        "PASSWORD": 'p@ss/w0rd "é"',
        "TOKEN": "tok_" + "a1B" * 12,
        "LOGIN": "backup\nhunter2",
    }
    files = {name: WORK / f"secret-{name}" for name in secrets}
    for name, path in files.items():
        path.write_text(secrets[name])
    try:
        paths = {name: str(path) for name, path in files.items()}
        yield from _flood_figures(
            "200 MB with secrets", {"secrets": paths}, secrets["TOKEN"], must=Goal(times=20)
        )
    finally:
        for path in files.values():
            path.unlink()


def _flood_figures(label, fields, secret=None, **time_goals):
    def words(number):
        return f"{secret:89}" if secret and number % 1000 == 0 else usual

    usual = f"{'copied one more record; ' * 4:.89}"
    text = WORK / "flood.txt"
    with text.open("w") as file:
        file.writelines(f"{n:09} {words(n)}\n" for n in range(2_000_000))
    line = f"{shlex.join(stamp('began'))} && cat {text} && {shlex.join(stamp('ended'))}"
    argv = ["/bin/sh", "-c", line]
    job = Job("flood", argv, fields={"command": argv} | fields)
    try:
        results = {each.name: _flood(each, job) for each in BOTH}
    finally:
        text.unlink()
    took, held, seen = ({who: parts[n] for who, parts in results.items()} for n in range(3))
    yield compare(f"{label}: time", "ms", took, median, **time_goals)
    yield compare(f"{label}: most memory added", "MB", held, max, must=FLAT)
    yield from neighbour_figures(label, seen, must=ON_TIME)


def _reloading(scheduler):
    shifts = itertools.count(1)

    def change_all():
        scheduler.write(sleepers(5000, next(shifts)))
        sh(scheduler.reload)

    with scheduler.running([NEIGHBOUR, *sleepers(5000)]):
        return disturbed(change_all)


def reload():
    """a neighbour's delay while 5,000 tasks all change"""
    return neighbour_figures("big reload", {each.name: _reloading(each) for each in BOTH})


def _start_with_history(runs, days_old):
    with NGND.running([]):
        pass
    with history("rw") as db:
        db.executescript(FILL.format(runs=runs, at=int(time.time() - days_old * 86400) * 1000))
    sh("rm -r /var/lib/ngn/state; sync -f /var/lib")
    NGND.write([NEIGHBOUR])
    NGND.start()


def retention():
    """a neighbour's delay while 500,000 old runs are pruned"""
    runs = 500_000
    _start_with_history(runs, days_old=60)

    def oldest():
        return query("SELECT min(id) FROM task_runs")[0][0]

    wait_for(lambda: oldest() > 1, "pruning to begin")
    began, first = time.time(), oldest()

    def still_pruning():
        time.sleep(0.25)
        return oldest() < runs * 0.99

    seen = disturbed(still_pruning)
    rate = (oldest() - first) / (time.time() - began)
    yield from neighbour_figures("retention", {"ngnd": seen})
    yield Figure("retention: runs pruned", "/s", rate, more_is_better=True)


def reader():
    """a neighbour's delay during heavy queries of 300,000 runs"""
    _start_with_history(300_000, days_old=1)
    return neighbour_figures("heavy query", {"ngnd": disturbed(lambda: sh(["ngn", "sql", HEAVY]))})


def _sustains(scheduler, number):
    jobs = stampers(number, 1)
    with scheduler.running(jobs):
        ticks = coming(1, rounds(4))
        sleep_until(ticks.stop)
        found = starts(jobs, ticks)
    return len(found) == number * len(ticks) and max(found.values()) < 1000


def _highest(scheduler):
    """Double until it fails, then halve the gap until it is within a tenth."""
    good, bad, tried = 0, None, {}
    while bad is None or bad - good > max(10, bad // 10):
        number = (good + bad) // 2 if bad else 2 * good or 200
        tried[number] = _sustains(scheduler, number)
        good, bad = (number, bad) if tried[number] else (good, number)
    return tried


def rate():
    """the most jobs a second that all start within their second; takes a minute or two"""

    def best(tried):
        return max((number for number, held in tried.items() if held), default=0)

    tried = {each.name: _highest(each) for each in BOTH}
    yield compare("most runs sustained", "/s", tried, best, more_is_better=True)


def _unaccounted(jobs, ticks):
    """Fires with no row. One row may stand for several, so count from each task's first."""
    sql = """SELECT min(scheduled_for) / 1000, sum(fires) FROM task_runs
        WHERE task = ? AND scheduled_for <= ?"""
    tallies = [query(sql, job.name, ticks[-1] * 1000)[0] for job in jobs]
    due = ((ticks.stop - min(first or ticks[0], ticks[0]), fires or 0) for first, fires in tallies)
    return sum(max(0, expected - fires) for expected, fires in due)


def overload():
    """800 jobs a second: runs done, memory, and rows for the rest"""
    jobs, done, held = stampers(TOO_MANY, 1), {}, {}
    for scheduler in BOTH:
        with scheduler.running(jobs):
            ticks = coming(1, rounds(12))
            with sampling(lambda s=scheduler: megabytes(s.processes()), 3) as held[scheduler.name]:
                sleep_until(ticks.stop)
            if scheduler is NGND:
                sh("ngn pause --all")
                rows = "task_runs WHERE status IN ('pending', 'running')"
                time.sleep(2)
                wait_for(lambda rows=rows: not count(rows), "the backlog to end")
                missing, kinds = _unaccounted(jobs, ticks), outcomes()
                late = list(starts(jobs, ticks).values())
        done[scheduler.name] = sum(ticks[0] <= at < ticks.stop for _, at, _ in stamps()) / len(
            ticks
        )
    yield compare("overload: runs started", "/s", done, float, more_is_better=True)
    yield compare("overload: most PSS", "MB", held, max)
    if late:
        yield Figure("overload: start delay, p99", "ms", p99(late))
    fires = {}
    for status, skip_reason, reason, _, number in kinds:
        fires[" ".join(filter(None, (status, skip_reason, reason)))] = number
    name = "overload: fires with no row"
    yield Figure(name, "", missing, must=NONE, breakdown={"ngnd": fires})
