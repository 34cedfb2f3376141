"""Python and api tasks that fire once a minute, as real ones do, and so start from a template."""

import math
import ssl
import time
from operator import itemgetter
from pathlib import Path
from statistics import median

from .figures import Figure, Goal, compare
from .machine import WORK, cpu_ms, idle_cpu, megabytes, members, rounds, sh, sleep_until, web_server
from .schedulers import BOTH, NGND, STAMPS, Job, clear
from .starting import PYTHON
from .ticks import delays, settle

TASKS = 20
# Each kind of task has a part of the minute to itself, which begins this long before its tick.
SLOT_S, LEAD_S = 12, 3
CERTIFICATE = Path("/usr/local/share/ca-certificates/bench.crt")

TASK_FILE = """import time
{imports}
timing = "{second} * * * * *"
ngn = {fields!r}

def task():
    {work}
    with open("{stamps}", "a") as file:
        file.write(f"{name} {{time.time_ns()}}\\n")

if __name__ == "__main__":
    task()
"""
DJANGO_SETUP = f"""import django
from django.conf import settings

settings.configure(
    INSTALLED_APPS=["django.contrib.contenttypes", "django.contrib.auth"],
    DATABASES={{"default": {{"ENGINE": "django.db.backends.sqlite3", "NAME": "{WORK}/shop.db"}}}},
)
django.setup()
from django.contrib.auth.models import User
from django.db import connection
"""
CREATE_TABLES = "import bench_shop, django.core.management as m; m.call_command('migrate')"


def python_jobs(kind, second, imports="", work="pass", count=TASKS, **fields):
    jobs = []
    for name in (f"{kind}{number}" for number in range(count)):
        values = {"imports": imports, "work": work, "fields": fields, "second": second}
        source = TASK_FILE.format(name=name, stamps=STAMPS, **values)
        script = WORK / f"{name}.py"
        script.write_text(source)
        jobs.append(Job(name, [PYTHON, str(script)], 60, second, source=source))
    return jobs


def api_jobs(kind, second, url):
    jobs = []
    for name in (f"{kind}{number}" for number in range(TASKS)):
        fields = {"target": {"type": "api", "url": url + name}}
        jobs.append(Job(name, ["/usr/bin/curl", "-fsS", "-XPOST", url + name], 60, second, fields))
    return jobs


def stamp_request(path):
    with STAMPS.open("a") as file:
        file.write(f"{path.lstrip('/')} {time.time_ns()}\n")


def trusted_server_context():
    key = WORK / "bench.key"
    CERTIFICATE.parent.mkdir(parents=True, exist_ok=True)
    sh(f"""openssl req -x509 -newkey rsa:2048 -nodes -days 2 -keyout {key} -out {CERTIFICATE} \\
        -subj /CN=bench -addext subjectAltName=IP:127.0.0.1 && update-ca-certificates --fresh""")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(CERTIFICATE, key)
    return context


def install_django_project():
    site = Path(sh([PYTHON, "-c", "import site; print(site.getsitepackages()[0])"]))
    site.mkdir(parents=True, exist_ok=True)
    (site / "bench_shop.py").write_text(DJANGO_SETUP)
    sh([PYTHON, "-c", CREATE_TABLES])


def watch_kinds(scheduler, makers):
    """The CPU per run and the start delays of each kind, after a minute to warm up."""
    clear()
    idle, first_tick = idle_cpu(), math.ceil(time.time()) + 15
    ticks = {kind: first_tick + SLOT_S * index for index, kind in enumerate(makers)}
    jobs = {kind: make(kind, ticks[kind] % 60) for kind, make in makers.items()}
    minutes = rounds(1)
    cpu = {kind: {} for kind in makers}
    with scheduler.running([job for each in jobs.values() for job in each]):
        lasting = members("init.scope", "system.slice", "ngnd.service")
        for minute in range(1, minutes + 1):
            for kind, spent in cpu.items():
                sleep_until(ticks[kind] + 60 * minute - LEAD_S)
                before = cpu_ms(lasting)
                sleep_until(ticks[kind] + 60 * minute - LEAD_S + SLOT_S)
                before["all"] += idle * SLOT_S
                for name, ms in cpu_ms(lasting).items():
                    share = (ms - before.get(name, 0)) / (TASKS * minutes)
                    spent[name] = spent.get(name, 0) + share
        watched = {kind: range(at + 60, at + 60 * minutes + 1, 60) for kind, at in ticks.items()}
        for kind in makers:
            settle(scheduler, jobs[kind], watched[kind])
    return cpu, {kind: delays(scheduler, jobs[kind], watched[kind]) for kind in makers}


def warm():
    """20 tasks each minute: plain Python, HTTP, HTTPS, and requests and Django with preload"""
    install_django_project()
    query = "bench_shop.User.objects.count(); bench_shop.connection.close()"
    with (
        web_server(bytes, on_request=stamp_request) as http,
        web_server(bytes, on_request=stamp_request, tls=trusted_server_context()) as https,
    ):
        makers = {
            "plain": python_jobs,
            "http": lambda *when: api_jobs(*when, http),
            "https": lambda *when: api_jobs(*when, https),
            "requests": lambda *when: python_jobs(*when, "import requests", preload="requests"),
            "django": lambda *when: python_jobs(
                *when, "import bench_shop", query, preload="bench_shop"
            ),
        }
        seen = {each.name: watch_kinds(each, makers) for each in BOTH}
    for kind, label, must, aim in (
        ("plain", "Python task", 1, 1 / 0.7),
        ("http", "api call over HTTP", 1, 2),
        ("https", "api call over HTTPS", 1, 2),
        ("requests", "requests, preloaded", 5, 8),
        ("django", "Django, preloaded", 10, 20),
    ):
        shares = {who: cpu[kind] for who, (cpu, _) in seen.items()}
        goals = {"must": Goal(times=must), "aim": Goal(times=aim)}
        name = f"{label}, each minute: CPU per run"
        yield compare(name, "ms", shares, itemgetter("all"), breakdown=shares, **goals)
    samples = {who: started["django"] for who, (_, started) in seen.items()}
    goals = {"must": Goal(times=20), "aim": Goal(times=100)}
    yield compare("Django, preloaded: tick to first query, median", "ms", samples, median, **goals)


def warm_memory():
    """memory at rest, with 100 Python tasks that fire each minute"""
    tick = math.ceil(time.time()) + 15
    jobs = python_jobs("plain", tick % 60, count=100)
    with NGND.running(jobs):
        sleep_until(tick + 20)
        settle(NGND, jobs, range(tick, tick + 60, 60))
        pss = megabytes(NGND.processes())
    goals = {"must": Goal(most=60), "aim": Goal(most=40)}
    yield Figure("PSS with 100 Python tasks each minute", "MB", pss, **goals)
