"""Steps, chains, `watch` and backfills, small and large, through the commands and the dashboard."""

import contextlib
import datetime
import http.cookiejar
import subprocess
import time
import urllib.request
from statistics import median

from .figures import BrokenError, Figure
from .machine import megabytes, rounds, sh, since, timed, wait_for
from .pressure import NEIGHBOUR, ON_TIME, disturbed, neighbour_figures
from .schedulers import NGND, Job, count, query, stamp
from .ticks import stamps
from .workflows import INBOX, WATCHER, empty_inbox, job_with_steps, spans_ms

TRUE = ["/usr/bin/true"]
MANY_FILES = 100_000


@contextlib.contextmanager
def _dashboard():
    """A function that fetches a page, and gives the milliseconds that took."""
    with subprocess.Popen(["ngn", "ui", "--port", "0"], stdout=subprocess.PIPE, text=True) as ui:
        try:
            cookies = urllib.request.HTTPCookieProcessor(http.cookiejar.CookieJar())
            browser = urllib.request.build_opener(cookies)
            with browser.open(ui.stdout.readline().strip()) as welcome:
                root = welcome.url

            def fetch(page):
                began = time.perf_counter()
                with browser.open(root + page) as response:
                    response.read()
                return since(began)

            yield fetch
        finally:
            ui.terminate()


def _time_readers(task):
    """Milliseconds for each command and page that shows the task or its latest run."""
    [[run]] = query("SELECT max(id) FROM task_runs WHERE task = ? AND status = 'success'", task)
    took = {}
    for command in ("show {task}", "show {run}", "logs {run}", "runs", "list", "status", "check"):
        argv = command.format(task=task, run=run).split()
        name = command.format(task="TASK", run="RUN")
        took[f"ngn {name}"] = median(timed("ngn", *argv) for _ in range(rounds(3)))
    with _dashboard() as fetch:
        for page in ("", "tasks", "task?key={task}", "runs", "runs/{run}"):
            times = [fetch(page.format(task=task, run=run)) for _ in range(1 + rounds(3))]
            took[f"page /{page.format(task='TASK', run='RUN')}"] = median(times[1:])
    return took


def _large_beside_small(measure, noun, small, large):
    """`measure` takes a size, and gives milliseconds by name."""
    few, many = measure(small), measure(large)
    for name, took in many.items():
        yield Figure(f"{large:,} {noun}: {name}", "ms", took, few[name], f"with {small:,}")


def _expect_successes(number):
    if (found := count("task_runs WHERE status = 'success'")) != number:
        raise BrokenError(f"{found} of {number} runs succeeded")


def _time_steps(number):
    with NGND.running([job_with_steps([["/usr/bin/echo", f"line {n}"] for n in range(number)])]):
        took = timed("ngn", "trigger", "--wait", "job")
        return {"trigger --wait, per step": took / number} | _time_readers("job")


def big_steps():
    """commands and pages for a task of 1,000 steps, beside one of ten"""
    return _large_beside_small(_time_steps, "steps", 10, 1000)


def _time_chain(length):
    argvs = [*[TRUE] * (length - 2), stamp("last")]
    followers = [
        Job(f"link{n + 1}", argv, trigger={"after": f"link{n}"}) for n, argv in enumerate(argvs)
    ]
    with NGND.running([Job("link0", stamp("first")), *followers]):
        took = timed("ngn", "trigger", "--chain", "link0")
        _expect_successes(length)
        return {
            "start to start, per task": spans_ms()[0] / (length - 1),
            "trigger --chain, per task": took / length,
        } | _time_readers(f"link{length // 2}")


def _time_fan(size):
    """One task leads to all of the others but the last, which comes after those."""
    middle = [Job(f"part{n}", TRUE, trigger={"after": "split"}) for n in range(size - 2)]
    join = Job("join", stamp("last"), trigger={"after": [job.name for job in middle]})
    with NGND.running([Job("split", stamp("first")), *middle, join]):
        took = timed("ngn", "trigger", "--chain", "split")
        _expect_successes(size)
        return {
            "first to last, per task": spans_ms()[0] / size,
            "trigger --chain, per task": took / size,
        } | _time_readers(join.name)


def big_chain():
    """commands and pages for a chain of 500 tasks, in a line and in a fan, beside one of five"""
    yield from _large_beside_small(_time_chain, "in a line", 5, 500)
    yield from _large_beside_small(_time_fan, "in a fan", 5, 500)


def _time_backfill(days):
    first = datetime.date(2020, 1, 1)
    span = ("--from", str(first), "--to", str(first + datetime.timedelta(days - 1)))
    with NGND.running([Job("job", TRUE)]):
        listing = timed("ngn", "backfill", "job", *span, "--dry-run")
        took = timed("ngn", "backfill", "job", *span, "--yes", "--wait")
        _expect_successes(days)
        return {"--dry-run": listing, "--wait, per fire": took / days} | _time_readers("job")


def big_backfill():
    """backfills of 1,000 days and of 60, and a neighbour's delay during one of 100,000 fires"""
    yield from _large_beside_small(_time_backfill, "days", 60, 1000)
    weekdays = {"schedule": "0 * * * *", "timezone": "Europe/Berlin", "except": ["sat", "sun"]}
    backfill = ("ngn", "backfill", "job", "--from", "2005-01-01", "--to", "2020-12-20")
    took = []
    with NGND.running([NEIGHBOUR, Job("job", TRUE, trigger=weekdays)]):
        seen = _neighbour_after(
            lambda: took.extend(timed(*backfill, option) for option in ("--dry-run", "--yes"))
        )
        yield Figure("100,000 fires: --dry-run", "ms", took[0])
        yield Figure("100,000 fires: asking for them", "ms", took[1])
        yield Figure("100,000 fires: per fire", "ms", _ms_per_run("job"))
    yield from neighbour_figures("100,000 fires", {"ngnd": seen}, must=ON_TIME)


def _neighbour_after(action):
    """What the neighbour sees during an action, and for the next few seconds."""
    actions = iter([action])
    return disturbed(lambda: next(actions, lambda: time.sleep(0.1))())


def _ms_per_run(task):
    sql = """SELECT 1.0 * (max(started_at) - min(started_at)) / (count(*) - 1)
        FROM task_runs WHERE task = ? AND status = 'success'"""
    return query(sql, task)[0][0]


def _fill_inbox(number):
    for n in range(number):
        (INBOX / f"order{n}.csv").touch()


def _time_inbox(number):
    """The files are there before the task is. Also gives what a neighbour saw meanwhile."""
    empty_inbox()
    _fill_inbox(number)

    def starts():
        return [at for name, at, _ in stamps() if name == WATCHER.name]

    defined_at = []

    def define():
        defined_at.append(time.time())
        NGND.write([WATCHER])

    with NGND.running([NEIGHBOUR]):
        seen = _neighbour_after(define)
        wait_for(lambda: len(starts()) >= 100, "the first files")
        memory = megabytes(NGND.processes())
        sh("ngn pause job")
        took = {
            "first run, with 5 s to settle": (starts()[0] - defined_at[0]) * 1000,
            "per file": _ms_per_run(WATCHER.name),
        } | _time_readers(WATCHER.name)
    empty_inbox()
    return took, memory, seen


def big_inbox():
    """a watched folder of 100,000 files, beside one of 100, and a neighbour's delay"""
    memory, seen = {}, {}

    def measure(number):
        took, memory[number], seen[number] = _time_inbox(number)
        return took

    yield from _large_beside_small(measure, "files", 100, MANY_FILES)
    label = f"{MANY_FILES:,} files"
    yield Figure(f"{label}: PSS", "MB", memory[MANY_FILES], memory[100], "with 100")
    yield from neighbour_figures(label, {"ngnd": seen[MANY_FILES]}, must=ON_TIME)
    with NGND.running([NEIGHBOUR, WATCHER]):
        arriving = _neighbour_after(lambda: _fill_inbox(MANY_FILES))
    empty_inbox()
    yield from neighbour_figures(f"{label} arrive", {"ngnd": arriving}, must=ON_TIME)


ROWS = (big_steps, big_chain, big_backfill, big_inbox)
