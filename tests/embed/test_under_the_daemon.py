"""The same registry, named by the daemon's `handlers`."""

import json

import psutil
import pytest

from tests.support import wait_for

JOBS = """
    import os, pathlib, time
    from ngnd import Registry

    class Database:
        name = "shop"

    async def count(ctx):
        return {"of": ctx.db.name}

    def hang():
        pathlib.Path("pid").write_text(str(os.getpid()))
        time.sleep(600)

    registry = Registry.add(Registry("count", {"db": Database}, count)).add(Registry("hang", hang))
"""


@pytest.fixture
def daemon(project):
    project.configure("handlers: jobs:registry")
    project.write("jobs.py", JOBS)
    for key in ("count", "hang", "missing"):
        target = f"target: {{type: handler, key: {key}}}"
        project.write(f"tasks/{key}.yaml", f"schedule: '@manual'\ntimeout: 5m\n{target}")
    return project.start()


def test_handlers_run_in_processes_of_their_own_and_can_be_killed(daemon):
    assert daemon.trigger("count")["result"] == '{"of": "shop"}'
    assert '"missing"' in daemon.trigger("missing")["detail"]
    daemon.ask("trigger", task="hang")
    pid = wait_for(lambda: (daemon.root / "pid").exists() and (daemon.root / "pid").read_text())
    assert int(pid) != daemon.daemon.pid
    assert daemon.ngn("kill", "hang").returncode == 0
    assert daemon.runs("hang")[0]["reason"] == "killed" and not psutil.pid_exists(int(pid))


def test_a_handler_gets_its_args_the_facts_of_its_run_and_entered_tokens(project):
    project.configure("handlers: jobs:registry")
    project.write(
        "jobs.py",
        """
        import pathlib
        from ngnd import Registry

        async def session():
            yield "open"
            pathlib.Path("closed").touch()

        async def show(ctx):
            return [ctx.args, ctx.params, ctx.meta.key, ctx.run.id, ctx.session]

        registry = Registry("show", {"session": session}, show)
        """,
    )
    for key, args in (("text", "{user: 42}"), ("typed", """'{"user": 42}'""")):
        target = f"target: {{type: handler, key: show, args: {args}}}"
        project.write(f"tasks/{key}.yaml", f"schedule: '@manual'\nparams: {{DAY: x}}\n{target}")
    daemon = project.start()
    for key, user in (("text", "42"), ("typed", 42)):
        run = daemon.trigger(key)
        assert json.loads(run["result"]) == [{"user": user}, {"DAY": "x"}, key, run["id"], "open"]
    assert (daemon.root / "closed").exists()
