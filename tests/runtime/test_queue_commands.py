"""Dead jobs and undone work, as `ngn status`, `ngn queue`, the metrics and alerts show them."""

import contextlib
import json
import threading
from urllib.request import urlopen
from wsgiref.simple_server import make_server

import pytest

import ngnd
from tests.notify.receivers import Web
from tests.support import wait_for
from tests.support.project import BIN
from tests.support.tasks import run_task, trigger, write_task
from tests.support.terminals import Running

WORKER = """
    import os
    ngn = {"notify": {"to": ["chat"]}}

    def send(job):
        if not os.path.exists("fixed"):
            raise ConnectionError(f"no route to {job.payload['to']}")

    def task(ctx):
        queue = ctx.queue("mail", db=ctx.sqlite.init_db("app.db"), max_attempts=2)
        return queue.work(send)["dead"]
"""
KILLER = """
    def task(ctx):
        queue = ctx.queue("mail", db=ctx.sqlite.init_db("app.db"))
        queue.add({})
        queue.work(lambda job, handle: handle.give_up())
"""


@pytest.fixture
def web(project):
    with contextlib.closing(Web()) as server:
        project.configure(f'channels: {{chat: {{webhook: "{server.up().url}"}}}}')
        yield server


def ngn(project, *arguments):
    done = project.ngn(*arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def faults(project):
    done = project.ngn("status", "--json")
    found = [
        (each["task"], each["kind"], each["detail"]) for each in json.loads(done.stdout)["faults"]
    ]
    assert done.returncode == (1 if found else 0)
    return found


def test_a_web_requests_job_dies_is_shown_and_is_retried(project, web):
    mail = ngnd.open_queue(project.root / "tasks/app.db", "mail")

    def application(environ, start_response):
        mail.add({"key": "welcome/7", "payload": {"to": "é\x1b[2J@example.org"}})
        start_response("202 Accepted", [])
        return []

    with make_server("127.0.0.1", 0, application) as server:
        threading.Thread(target=server.handle_request).start()
        urlopen(f"http://127.0.0.1:{server.server_port}", timeout=60).close()
    write_task(project, WORKER)
    project.start()
    assert (trigger(project, "job")["result"], faults(project)) == (0, [])
    assert trigger(project, "job")["result"] == 1
    wait_for(lambda: web.events == ["dead"], "the alert")

    project.kill()
    assert trigger(project.start(), "job")["status"] == "success"
    assert faults(project) == [("job", "dead", "1 dead job in queue mail")]
    assert 'ngn_task_fault{task="job",fault="dead"} 1' in ngn(project, "metrics")
    (listed,) = json.loads(ngn(project, "queue", "list", "--json"))
    assert (listed["name"], listed["dead"], listed["tasks"]) == ("mail", 1, ["job"])
    shown = ngn(project, "queue", "show", "mail")
    assert "ConnectionError: no route to é" in shown
    assert "welcome/7" in shown
    assert "\x1b" not in shown

    project.write("fixed", "")
    assert ngn(project, "queue", "retry", "mail") == "retried 1 dead job\n"
    assert faults(project) == []
    trigger(project, "job")
    assert mail.get("welcome/7").status == "done"
    wait_for(lambda: web.events == ["dead", "recovery"], "the recovery")


def test_one_task_answers_for_a_shared_queue_until_it_is_acknowledged_or_pruned(project):
    run_task(project.start(), KILLER, "first")
    run_task(project, KILLER, "second")
    assert faults(project) == [("first", "dead", "2 dead jobs in queue mail")]
    project.ask("ack", tasks=["first"])
    assert (
        ngn(project, "queue", "prune", "mail", "--status=dead", "--id=1") == "pruned 1 dead job\n"
    )
    assert faults(project) == []
    trigger(project, "second")
    assert faults(project) == [("first", "dead", "2 dead jobs in queue mail")]
    pruner = f"{KILLER}        queue.prune(0, ['dead'])"
    assert run_task(project, pruner, "second")["status"] == "success"
    assert faults(project) == []


def test_a_run_that_deals_with_its_dead_jobs_sends_no_alert(project, web):
    code = KILLER + '        queue.prune(0, ["dead"])\n    ngn = {"notify": {"to": ["chat"]}}'
    assert run_task(project.start(), code)["status"] == "success"
    run_task(project, 'ngn = {"notify": {"to": ["chat"]}}\ndef task(): 1 / 0', "last")
    assert wait_for(lambda: web.events, "the later alert") == ["failure"]


def test_a_task_may_use_open_queue_and_mistakes_are_named(project, tmp_path):
    code = f"""
        import ngnd
        def task(ctx):
            ctx.queue("mail")
            queue = ngnd.open_queue("{tmp_path}/app.db", "mail", max_attempts=1)
            queue.add({{}})
            queue.fail(*queue.claim())
    """
    run_task(project.start(), code)
    assert faults(project) == [("job", "dead", "1 dead job in queue mail")]
    in_app = ["--db", tmp_path / "app.db"]
    for arguments, message in [
        (["show", "mial"], "did you mean mail?"),
        (["retry", "mail"], "give --task or --db"),
        (["prune", "mail"], "needs --status"),
        (["prune", "mail", "--status", "leased", *in_app], "done, dead or parked"),
    ]:
        assert message in project.ngn("queue", *arguments).stderr
    with pytest.raises(ngnd.RefusedError, match="has opened no queue"):
        project.ask(
            "queue", task="job", name="mail", path=project.locations.history, action="stats"
        )
    (tmp_path / "app.db").unlink()
    assert "is gone" in project.ngn("queue", "show", "mail", *in_app).stderr
    assert (faults(project), (tmp_path / "app.db").exists()) == ([], False)


@pytest.mark.parametrize(
    ("body", "detail"),
    [
        ("raise OSError('no upload')", "on_success failed: OSError: no upload"),
        ("os._exit(0)", "on_success did not finish"),
        ("ctx.sqlite.execute('BEGIN')", "was never committed"),
    ],
    ids=["raise", "exit", "transaction"],
)
def test_a_success_that_leaves_work_undone_is_a_fault(project, web, body, detail):
    code = 'import os\nngn = {"notify": {"to": ["chat"]}}\ndef task(): pass\ndef on_success(ctx): '
    row = run_task(project.start(), code + body)
    assert (row["status"], detail in row["detail"]) == ("success", True)
    trigger(project, "job")
    ((_, kind, words),) = faults(project)
    assert (kind, detail in words) == ("incomplete", True)
    assert run_task(project, code + "pass")["detail"] is None
    assert faults(project) == []
    wait_for(lambda: web.events == ["incomplete", "recovery"], "one alert, and its recovery")


def test_run_once_prints_the_result(shared, key):
    write_task(shared, "def task(): print('working'); return {'é': [1]}", key)
    done = shared.ngn("run:once", key)
    assert (done.stdout, done.stderr.splitlines()[-1]) == ("working\n", 'result: {"é": [1]}')


def test_breakpoint_works_inline_on_a_terminal(shared, key):
    run_task(shared, "def task(ctx): ctx.kv.set('seen', '41')", key)
    code = """
        def task(ctx):
            answer = int(ctx.kv.get("seen")) + 1
            ctx.log.info("about to %s", "stop")
            breakpoint()
            with ctx.lock("any"):
                ctx.kv.set("seen", "0")
            return [answer, ctx.kv.get("seen")]
    """
    write_task(shared, code, key)
    argv = [BIN / "ngn", "--root", shared.root, "run:once", key, "--inline"]
    with Running(argv, columns=100) as terminal:
        terminal.expect("(Pdb)")
        assert "about to stop" in terminal.text
        terminal.type("p answer * 1000\n")
        terminal.expect("42000")
        terminal.type("continue\n")
        assert terminal.finish() == 0
        assert f'{key}: success\nresult: [42, "0"]' in terminal.text
    assert len(shared.runs(key)) == 1
    assert shared.rows("SELECT value FROM kvs WHERE task = ?", key) == [{"value": "41"}]


def test_inline_reports_a_failure_and_takes_only_python(shared, key):
    write_task(shared, "def task(): 1 / 0", key)
    done = shared.ngn("run:once", key, "--inline")
    assert (done.returncode, "def task(): 1 / 0" in done.stderr) == (1, True)
    shared.write("tasks/plain.yaml", '{schedule: "@manual", command: "true"}')
    assert "is for Python tasks" in shared.ngn("run:once", "plain", "--inline").stderr
