"""Runs that are forked from a template: they behave as fresh ones do, and share nothing."""

import json
import os
import signal
import subprocess
import sys
import textwrap
import zipfile

import psutil
import pytest

from tests.support import wait_for
from tests.support.tasks import trigger, write_task

# A fork has its template's hash seed, and a fresh interpreter a new one.
SEED = "hash('seed')"
NOTE_SEED = """
if "IN_CHILD" not in __import__("os").environ:  # multiprocessing may import the file again
    __import__("os").environ["IN_CHILD"] = "1"
    with open({path!r}, "a") as _file:
        print(hash("seed"), file=_file)
    del _file
"""
PROBE = """
import json, locale, os, resource, signal, subprocess, sys, time

def status(name):
    return next(line for line in open("/proc/self/status") if line.startswith(name)).split()[1:]

def task(ctx):
    per_run = ("NGN_RUN_ID", "NGN_SCHEDULED_FOR", "NGN_TIME", "NGN_DATE", "NGN_TASK")
    assert os.environ["NGN_RUN_ID"] == str(ctx.run.id)
    assert f"NGN_RUN_ID={ctx.run.id}" in open("/proc/self/environ").read().split("\\0")
    assert os.getpgrp() == os.getpid() and os.getsid(0) == os.getppid()
    streams = sys.stdin, sys.stdout, sys.stderr
    return {
        "variables": {k: v for k, v in os.environ.items() if k not in per_run},
        "in_a_child": subprocess.getoutput("echo $COLOUR $TOKEN | wc -c; ls /proc/self/fd"),
        "folder": os.getcwd(),
        "stdin": sys.stdin.read(),
        "descriptors": sorted(os.listdir("/proc/self/fd")),
        "streams": [(s.name, s.mode, s.encoding, s.errors, s.line_buffering, s.seekable())
                    for s in streams],
        "limits": open("/proc/self/limits").read(),
        "status": [status(name) for name in
                   ("Name", "Umask", "Uid", "Gid", "Groups", "SigBlk", "SigCgt", "NoNewPrivs")],
        "signals": [repr(signal.getsignal(n))[:30] for n in range(1, 32)],
        "nice": os.nice(0),
        "oom": open("/proc/self/oom_score_adj").read(),
        "zone": time.tzname,
        "locale": locale.setlocale(locale.LC_CTYPE),
        "python": [sys.executable, sys.path, len(sys.argv), repr(sys.flags)],
        "gc": __import__("gc").isenabled(),
    }
"""


class Starts:
    """Runs a task file in one of the three ways, and checks that it did start in that way."""

    def __init__(self, project, key, way):
        self.project, self.key, self.way = project, f"{key}_{way}", way

    def __call__(self, code, **fields):
        if self.way == "fresh":
            fields["condition"] = "true"  # the target of such a run is never forked
        elif self.way == "preload":
            fields["preload"] = ["colorsys"]
        seeds = self.project.root / f"{self.key}.seeds"
        seeds.unlink(missing_ok=True)
        note = NOTE_SEED.format(path=str(seeds))
        write_task(self.project, f"ngn = {fields!r}\n{note}\n{textwrap.dedent(code)}", self.key)

        def has_run_as_asked():
            self.row = trigger(self.project, self.key)
            found = seeds.read_text().split()
            return len(found) > 1 and (found[-1] == found[-2]) == (self.way != "fresh")

        assert any(has_run_as_asked() for _ in range(6)), self.row
        return self.row


@pytest.fixture(params=["fresh", "shared", "preload"])
def start(shared, key, request):
    return Starts(shared, key, request.param)


@pytest.mark.parametrize("way", ["shared", "preload"])
def test_a_forked_run_has_the_surroundings_of_a_fresh_one(shared, key, way, tmp_path):
    (tmp_path / "token").write_text("hunter2-swordfish\n")
    fields = {
        "env": {"COLOUR": "é\nblue", "TZ": "Asia/Tokyo"},
        "secrets": {"TOKEN": str(tmp_path / "token")},
        "cwd": str(tmp_path),
        "umask": "027",
        "nice": 5,
        "stdin": "typed",
        "limits": {"open_files": 200},
    }
    fresh = Starts(shared, key, "fresh")(PROBE, **fields)
    assert fresh["status"] == "success" and fresh["result"]["stdin"] == "typed", fresh
    assert Starts(shared, key, way)(PROBE, **fields)["result"] == fresh["result"]


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("sys.exit(3)", ("exit", 3, None)),
        ("os._exit(4)", ("exit", 4, None)),
        ("os.kill(os.getpid(), 9)", ("exit", None, 9)),
    ],
)
def test_exit_codes_and_signals(start, statement, expected):
    row = start(f"import os, sys\ndef task(): {statement}")
    assert (row["reason"], row["exit_code"], row["signal"]) == expected


def test_a_traceback_shows_only_the_tasks_code(start):
    row = start("def task():\n    return 1 / 0")
    assert (row["reason"], row["exit_code"]) == ("throw", 1)
    assert "return 1 / 0" in row["log"] and "ngnd/" not in row["log"]


def test_a_timeout_sets_the_abort_signal(start, tmp_path):
    code = """
        import os, time
        def task(ctx):
            while os.path.exists("slow") and not ctx.run.signal.aborted: time.sleep(0.01)
            print("wound down")
    """
    start(code, timeout="2s", cwd=str(tmp_path))
    (tmp_path / "slow").touch()
    row = trigger(start.project, start.key)
    assert "wound down" in row["log"] and "timed out" in f"{row['detail']} {row['log']}"


def test_threads_atexit_and_buffers_are_finished(start):
    row = start("""
        import atexit, ctypes, logging, threading, time
        def task():
            atexit.register(print, "at exit", end="")
            threading.Thread(target=lambda: (time.sleep(0.05), print("thread"))).start()
            ctypes.CDLL(None).printf(b", from C")
            logging.warning("logged")
    """)
    for text in ("at exit", "from C", "logged", "thread"):
        assert row["log"].count(text) == 1


def test_open_files_are_closed_and_finalizers_run(start, tmp_path):
    path = str(tmp_path / "out")
    start(f"out = open({path!r}, 'w')\ndef task(): out.write('kept')")
    assert (tmp_path / "out").read_text() == "kept"
    code = "import os\nclass Last:\n def __del__(self, write=os.write): write(1, b'freed')\n"
    assert start(f"{code}last = Last()\ndef task(): pass")["log"] == "freed"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing_asyncio_and_the_context_work(start, method):
    row = start(f"""
        import asyncio, multiprocessing
        def square(n): return n * n
        async def task(ctx):
            await asyncio.sleep(0)
            ctx.kv.set("id", str(ctx.run.id))
            with multiprocessing.get_context({method!r}).Pool(1) as pool:
                return pool.map(square, [2, 3]), ctx.kv.get("id")
    """)
    assert row["result"] == [[4, 9], str(row["id"])], row


def test_cpu_and_memory_are_counted_and_leftovers_killed(start):
    code = """
        import subprocess, time
        def task():
            data = b"x" * (40 << 20)
            until = time.process_time() + 0.05
            while time.process_time() < until: pass
            return subprocess.Popen(["sleep", "60"]).pid
    """
    row = start(code, kill_after="50ms")
    assert row["cpu_ms"] >= 50 and row["memory_peak"] >= 40 << 20
    assert "killed what was left running: sleep" in row["log"] and "python" not in row["log"]
    assert not psutil.pid_exists(row["result"])


def test_nothing_passes_from_one_run_to_the_next(start):
    code = """
        import colorsys, os, random
        def task():
            found = [hasattr(colorsys, "mark"), os.environ.get("MARK"), random.random()]
            colorsys.mark = os.environ["MARK"] = "left"
            return found
    """
    first = start(code)["result"]
    second = trigger(start.project, start.key)["result"]
    assert first[:2] == second[:2] == [False, None] and first[2] != second[2]


SEARCH_MEMORY = """
def task():
    head, tail = b"hunter2-", b"swordfish"
    with open("/proc/self/maps") as maps, open("/proc/self/mem", "rb", 0) as memory:
        for span, mode, *_ in [line.split() for line in maps]:
            if mode == "rw-p":
                low, high = (int(each, 16) for each in span.split("-"))
                memory.seek(low)
                if any(part.startswith(tail) for part in memory.read(high - low).split(head)):
                    return True
    return False
"""


def test_a_run_has_no_secret_of_another_task_in_its_memory(start, shared, key, tmp_path):
    (tmp_path / "token").write_text("hunter2-swordfish")
    owner = Starts(shared, f"{key[:60]}_owner", start.way)
    assert owner(SEARCH_MEMORY, secrets={"TOKEN": str(tmp_path / "token")})["result"] is True
    assert start(SEARCH_MEMORY)["result"] is False


def test_a_variable_that_acts_at_start_up_is_obeyed(shared, key):
    shared.write(f"{key}.env", "PYTHONOPTIMIZE=2")
    fields = {"env_file": str(shared.root / f"{key}.env")}
    write_task(shared, f"import sys\nngn = {fields}\ndef task(): return sys.flags.optimize", key)
    assert [trigger(shared, key)["result"] for _ in range(3)] == [2, 2, 2]


def test_api_calls_share_a_template_but_not_their_secrets(shared, key, site, tmp_path):
    target = {"type": "api", "url": site.url + "/${TOKEN}"}
    fields = {"schedule": "@manual", "target": target, "secrets": {"TOKEN": f"{tmp_path}/token"}}
    shared.write(f"tasks/{key}.yaml", json.dumps(fields))
    for token in ("first", "second", "third"):
        (tmp_path / "token").write_text(token)
        assert trigger(shared, key)["result"] == "hello"
    assert [request.path for request in site.seen] == ["/first", "/second", "/third"]
    assert any("api" in each.cmdline() for each in shared_templates(shared))


def shared_templates(project):
    children = psutil.Process(project.daemon.pid).children()
    return [each for each in children if each.name() == "ngn-template"]


def test_a_killed_shared_template_costs_no_run(shared, key):
    start = Starts(shared, key, "shared")
    start(f"def task(): return {SEED}")
    for template in shared_templates(shared):
        template.kill()
    row = trigger(shared, start.key)
    assert row["status"] == "success" and row["result"] != start.row["result"]


def test_the_shared_template_is_replaced_when_its_code_changes(project, tmp_path):
    custom = tmp_path / "lib/sitecustomize.py"
    custom.parent.mkdir()
    custom.write_text("VERSION = 1")
    project.start(PYTHONPATH=f"{custom.parent}:{os.environ.get('PYTHONPATH', '/')}")
    start = Starts(project, "job", "shared")
    code = "import sitecustomize\ndef task(): return sitecustomize.VERSION"
    assert start(code)["result"] == 1
    custom.write_text("VERSION = 22")
    assert trigger(project, start.key)["result"] == 22
    assert start(code)["result"] == 22


class Preloading:
    """A task that preloads the module `shop`, and returns its VALUE."""

    def __init__(self, project, key, folder):
        self.project, self.key, self.folder = project, key, folder

    def define(self, **fields):
        env = {"PYTHONPATH": str(self.folder), **fields.pop("env", {})}
        fields = {"preload": "shop", "env": env, **fields}
        code = f"import shop\nngn = {fields}\ndef task(): return shop.VALUE, {SEED}"
        write_task(self.project, code, self.key)

    def run(self):
        return trigger(self.project, self.key)

    def warm_value(self):
        """The value in a run that has been forked from the same template as the one before."""
        seeds = []
        for _ in range(6):
            row = self.run()
            assert row["status"] == "success", row
            seeds.append(row["result"][1])
            if seeds[-2:] == [seeds[-1]] * 2:
                return row["result"][0]
        raise AssertionError("no run was forked")


@pytest.fixture
def shop(shared, key, tmp_path):
    return Preloading(shared, key, tmp_path)


def test_an_edited_module_is_imported_again(shop):
    module = shop.folder / "shop.py"
    module.write_text("from shop_prices import VALUE")
    (shop.folder / "shop_prices.py").write_text("VALUE = 1")
    shop.define()
    assert shop.warm_value() == 1
    (shop.folder / "shop_prices.py").write_text("VALUE = 22")
    assert shop.run()["result"][0] == 22 == shop.warm_value()


def test_a_swapped_link_is_followed(shop, tmp_path):
    for release in ("old", "new"):
        (tmp_path / release).mkdir()
        (tmp_path / release / "shop.py").write_text(f"VALUE = {release!r}")
    shop.folder = tmp_path / "current"
    shop.folder.symlink_to("old")
    shop.define()
    assert shop.warm_value() == "old"
    (tmp_path / "next").symlink_to("new")
    (tmp_path / "next").rename(shop.folder)
    assert shop.run()["result"][0] == "new"


def test_an_upgrade_by_pip_is_used_in_another_interpreter(shop, tmp_path):
    python = str(tmp_path / "venv/bin/python")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)

    def install(version):
        wheel, info = tmp_path / f"shop-{version}-py3-none-any.whl", f"shop-{version}.dist-info"
        with zipfile.ZipFile(wheel, "w") as archive:
            archive.writestr("shop.py", f"VALUE = {version}")
            metadata = f"Metadata-Version: 2.1\nName: shop\nVersion: {version}\n"
            archive.writestr(f"{info}/METADATA", metadata)
            archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            archive.writestr(f"{info}/RECORD", "shop.py,,\n")
        packages = next((tmp_path / "venv/lib").glob("*/site-packages"))
        pip = [sys.executable, "-m", "pip", "install", "-qU", "--no-index", "-t", packages, wheel]
        subprocess.run(pip, check=True)

    install(1)
    shop.define(python=python)
    assert shop.warm_value() == 1
    install(2)
    assert shop.run()["result"][0] == 2


def test_a_new_definition_secret_or_env_file_makes_a_new_template(shop):
    secret, env_file = shop.folder / "secret", shop.folder / "env"
    secret.write_text("four")
    env_file.write_text("B=1")
    code = "import os\nVALUE = [len(os.environ[name]) for name in 'ABC']"
    (shop.folder / "shop.py").write_text(code)
    fields = {"secrets": {"A": str(secret)}, "env_file": str(env_file)}
    shop.define(env={"C": "1"}, **fields)
    assert shop.warm_value() == [4, 1, 1]
    secret.write_text("seven!!")
    assert shop.run()["result"][0] == [7, 1, 1]
    env_file.write_text("B=22")
    assert shop.run()["result"][0] == [7, 2, 1]
    shop.define(env={"C": "333"}, **fields)
    assert shop.run()["result"][0] == [7, 2, 3]


def test_a_template_has_no_parameters_or_variables_of_a_run(shop):
    code = "import os\nVALUE = [name for name in os.environ if name.startswith(('NGN_', 'DAY'))]"
    (shop.folder / "shop.py").write_text(code)
    shop.define(params={"DAY": "monday"})
    assert shop.warm_value() == []


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("import socket; kept = socket.socketpair()", "a socket open"),
        (
            "import _thread, time; _thread.start_new_thread(time.sleep, (9,)); time.sleep(.2)",
            "a thread",
        ),
        ("kept = open(__file__)", "shop.py open"),
        ("import mmap; kept = mmap.mmap(-1, 10)", "shared memory"),
    ],
)
def test_what_cannot_be_shared_is_used_for_one_run(shop, code, reason):
    (shop.folder / "shop.py").write_text(f"{code}\nVALUE = 1")
    shop.define()
    first, second = shop.run(), shop.run()
    assert first["result"][1] != second["result"][1]
    assert "preload: every run imports" in second["log"] and reason in second["log"]


def test_a_preloaded_modules_handler_of_term_is_kept(shared, key):
    shared.write("tasks/_term.py", "import signal\nsignal.signal(15, lambda *_: print('handled'))")
    code = "import signal\nngn = {'preload': '_term'}\ndef task(): signal.raise_signal(15)"
    write_task(shared, code, key)
    assert [trigger(shared, key)["log"] for _ in range(3)] == ["handled"] * 3


def test_a_preloaded_modules_fork_hook_is_called_in_the_run(shared, key):
    hook = "os.register_at_fork(after_in_child=lambda: pids.append(os.getpid()))"
    shared.write("tasks/_hook.py", f"import os\npids = []\n{hook}")
    code = "import os, _hook\ndef task(): return _hook.pids[1:], os.getpid()"
    write_task(shared, f"ngn = {{'preload': '_hook'}}\n{code}", key)
    trigger(shared, key)
    pids, own_pid = trigger(shared, key)["result"]
    assert pids == [own_pid]


def test_what_a_library_imports_at_its_first_use_is_preloaded_too(shared, key):
    code = "import sys\nngn = {'preload': 'http.client'}\ndef task(): return list(sys.modules)"
    write_task(shared, code, key)
    assert "encodings.idna" in trigger(shared, key)["result"]


def test_a_log_file_is_shared_until_it_is_rotated(shop):
    log = shop.folder / "shop.log"
    code = f"import atexit\nlog = open({str(log)!r}, 'a')\natexit.register(log.write, 'x')"
    (shop.folder / "shop.py").write_text(f"{code}\nVALUE = 1")
    shop.define()
    shop.warm_value()
    assert log.read_text() == "x" * len(shop.project.runs(shop.key))
    log.rename(shop.folder / "shop.log.1")
    shop.run()
    assert log.read_text() == "x"


def test_an_import_that_fails_or_hangs_fails_its_run_with_a_traceback(shop):
    module = shop.folder / "shop.py"
    module.write_text("print('loading')\nraise KeyError('no price')")
    shop.define()
    row = shop.run()
    assert (row["reason"], row["detail"]) == ("throw", "KeyError: 'no price'")
    assert 'shop.py", line 2' in row["log"] and row["log"].count("loading") == 1
    module.write_text("import time\n\ntime.sleep(100)")
    shop.define(timeout="3s")
    row = shop.run()
    assert (row["reason"], row["detail"]) == ("timeout", "preload: the imports timed out after 3s")
    assert 'shop.py", line 3' in row["log"]
    module.write_text("VALUE = 1")
    shop.define()
    assert shop.warm_value() == 1


def test_a_killed_template_costs_no_run_and_none_outlives_the_scheduler(project):
    project.write("tasks/_shop.py", "VALUE = 1")
    write_task(project, "import os\nngn = {'preload': '_shop'}\ndef task(): return os.getppid()")
    project.start()

    def template():
        (found,) = psutil.Process(trigger(project, "job")["result"]).children()
        return found

    template().send_signal(signal.SIGKILL)
    last = template()
    assert [run["status"] for run in project.runs("job")] == ["success"] * 2
    project.kill()
    wait_for(lambda: not last.is_running(), "the template to end")


def test_a_handler_is_forked_from_its_template(project):
    project.configure("handlers: shop:registry")
    project.write(
        "shop.py",
        f"""
        from ngnd import Registry
        registry = Registry("seed", lambda: {SEED})
        """,
    )
    fields = {
        "schedule": "@manual",
        "target": {"type": "handler", "key": "seed"},
        "preload": "shop",
    }
    project.write("tasks/job.yaml", json.dumps(fields))
    project.start()
    rows = [trigger(project, "job") for _ in range(5)]
    assert {row["status"] for row in rows} == {"success"}, rows
    assert len({row["result"] for row in rows}) < len(rows)
