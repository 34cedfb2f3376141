"""ngnd and its peers behind one interface. Only one of them is ever up."""

import contextlib
import json
import shlex
import sqlite3
import time
from dataclasses import dataclass, field
from pathlib import Path

from .machine import HOME, WORK, members, sh, timed

STAMPS = WORK / "stamps"
DEFINITIONS = Path("/etc/ngn.d")
SETTINGS = Path("/etc/ngn.yaml")
HISTORY = "/var/lib/ngn/ngn.sqlite"
UNITS = Path("/run/systemd/system")

# One request stops all the timers: a busy PID 1 would take minutes over one for each.
STOP_PEERS = f"""
! test -e {UNITS}/bench-off.target || systemctl start bench-off.target
systemctl list-units --state=active,activating --plain --no-legend 'bench-*' | cut -d' ' -f1 |
    xargs -r systemctl stop
"""
CLEAR = f"""{STOP_PEERS}
systemctl stop ngnd.service && systemctl stop ngn.slice
systemctl reset-failed
find {UNITS} -maxdepth 1 -name 'bench*' -exec rm -r {{}} +
rm -rf {SETTINGS} {DEFINITIONS} /var/lib/ngn /var/lib/ngn-data /etc/cron.d/bench
mkdir -m 755 {DEFINITIONS} && mkdir -p {WORK} && install -m 666 /dev/null {STAMPS}
journalctl -q --rotate && rm -f /*/log/journal/*/*@*
# PID 1 starts afresh too, or the next to be measured would inherit its grown heap.
systemctl daemon-reexec && systemctl is-system-running --wait
sync -f /var/lib
"""


@dataclass(frozen=True)
class Job:
    """A job that any of the compared schedulers can be given."""

    name: str
    argv: list[str]
    period: int | None = None  # seconds that divide a minute; None: daily, and hours from now
    offset: int = 0
    fields: dict | None = None  # ngnd's, in place of `command: argv`
    source: str | None = None  # or a whole Python task file
    unit: str = ""  # more lines for the timer's service
    trigger: dict | None = field(default=None, kw_only=True)  # ngnd's, in place of `schedule`
    minute: int = field(default=0, kw_only=True)  # of the 600 that a daily job may have

    @property
    def clock(self):
        """Second, minute and hour, in words that all the schedulers read alike."""
        if self.period is None:
            return "0", str(self.minute % 60), str((_HOUR + 6 + self.minute // 60 % 10) % 24)
        seconds = ",".join(map(str, range(self.offset, 60, self.period)))
        return "*" if self.period == 1 else seconds, "*", "*"

    @property
    def cron(self):
        return " ".join(self.clock[self.period is None :]) + " * * *"


_HOUR = time.gmtime().tm_hour


def stamp(name):
    return [str(HOME / "stamp"), str(STAMPS), name]


def stampers(count, period, offset=0):
    return [Job(f"job{n}", stamp(f"job{n}"), period, offset) for n in range(count)]


def sleepers(count, shift=0):
    """Daily jobs that are not due while we measure, no two with the same command."""
    argv = ["/usr/bin/env", "true", "--customer"]
    return [Job(f"daily{n}", [*argv, str(n)], minute=n + shift) for n in range(count)]


def clear():
    sh(CLEAR)


class Scheduler:
    """A scheduler under measurement: how to install, start and stop it."""

    @contextlib.contextmanager
    def running(self, jobs, settings=None):
        """From a clean guest. `start_ms` is how long it took to come up."""
        self.install(jobs, settings)
        self.start_ms = self.start()
        yield self
        self.stop()

    def install(self, jobs, settings=None):
        clear()
        self.configure(jobs, settings)
        self.write(jobs)
        sh("sync -f /var/lib")

    def configure(self, jobs, settings):
        pass

    def write(self, jobs):
        for job in jobs:
            for path, text in self.files(job).items():
                path.write_text(text)

    def stop(self):
        sh(STOP_PEERS)


class Ngnd(Scheduler):
    """The ngnd service, as a scheduler under measurement."""

    name = "ngnd"
    listing = ("ngn", "list")
    reload = ("ngn", "reload")

    def configure(self, jobs, settings):
        if settings:
            SETTINGS.write_text(json.dumps(settings))

    def files(self, job):
        if job.source:
            return {DEFINITIONS / f"{job.name}.py": job.source}
        fields = (job.trigger or {"schedule": job.cron}) | (job.fields or {"command": job.argv})
        lines = (f"{name}: {json.dumps(value)}\n" for name, value in fields.items())
        return {DEFINITIONS / f"{job.name}.yaml": "".join(lines)}

    def start(self):
        return timed("systemctl", "start", "ngnd")

    def stop(self):
        sh("systemctl stop ngnd")

    def processes(self):
        return members("ngnd.service", "system.slice/ngnd.service", "ngn.slice")

    def commands(self, name):
        return {
            "start": ("ngn", "trigger", name),
            "run": ("ngn", "trigger", "--wait", name),
            "kill": ("ngn", "kill", name),
            "pause": ("ngn", "pause", name),
            "resume": ("ngn", "resume", name),
        }


class Timers(Scheduler):
    """At their fastest: no slack, no start limit, no change of user, and units on a tmpfs."""

    name = "timers"
    listing = ("systemctl", "list-timers", "--no-pager")
    reload = ("systemctl", "daemon-reload")

    def configure(self, jobs, settings):
        wants = "".join(f"Wants=bench-{job.name}.timer\n" for job in jobs)
        (UNITS / "bench.target").write_text(f"[Unit]\n{wants}")
        units = ("bench.target", *(f"bench-{job.name}.timer" for job in jobs))
        conflicts = "".join(f"Conflicts={unit}\nAfter={unit}\n" for unit in units)
        (UNITS / "bench-off.target").write_text(f"[Unit]\n{conflicts}")

    def files(self, job):
        when = ":".join(reversed(job.clock))
        unit = "[Unit]\nStartLimitIntervalSec=0\n"
        timer = f"{unit}[Timer]\nOnCalendar=*-*-* {when}\nAccuracySec=1us\n"
        service = f"{unit}[Service]\nExecStart={shlex.join(job.argv)}\n"
        return {
            UNITS / f"bench-{job.name}.timer": timer,
            UNITS / f"bench-{job.name}.service": service + job.unit,
        }

    def start(self):
        return timed("systemctl", "start", "bench.target")  # which loads them, as a boot would

    def processes(self):
        return [1, *members("system.slice/systemd-journald.service")]

    def commands(self, name):
        service, timer = f"bench-{name}.service", f"bench-{name}.timer"
        return {
            "start": ("systemctl", "start", service),
            "run": ("systemctl", "start", "--wait", service),
            "kill": ("systemctl", "stop", service),
            "pause": ("systemctl", "stop", timer),
            "resume": ("systemctl", "start", timer),
        }


class Program(Scheduler):
    """A Python program beside this file, as a service."""

    def __init__(self, name):
        self.name, self._stem = name, name.lower()

    def write(self, jobs):
        (WORK / "jobs.json").write_text(json.dumps([[job.argv, job.clock] for job in jobs]))

    def start(self):
        program = ("/usr/bin/python3", "-P", HOME / f"guest/{self._stem}_peer.py")
        unit = (f"--unit=bench-{self._stem}", "-pType=notify")
        return timed("systemd-run", *unit, *program, WORK / "jobs.json")

    def processes(self):
        return members(f"system.slice/bench-{self._stem}.service")


NGND, TIMERS, APSCHEDULER, FLOOR = Ngnd(), Timers(), Program("APScheduler"), Program("floor")
BOTH = (NGND, TIMERS)


def history(mode="ro"):
    return contextlib.closing(sqlite3.connect(f"file:{HISTORY}?mode={mode}", 30, uri=True))


def query(sql, *values):
    with history() as db:
        return db.execute(sql, values).fetchall()


def count(rows, *values):
    return query(f"SELECT count(*) FROM {rows}", *values)[0][0]
