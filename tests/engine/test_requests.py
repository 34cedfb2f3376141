"""A run's request: shared by its retries, kept in the ledger, and kept out of the history."""

import json
import os

from ngnd.core.run import Run, RunRequest
from ngnd.store.records import decode_run, encode_ledger_run, encode_run
from tests.support import wait_for

SECRET = "hunter2-from-the-caller"
REQUEST = RunRequest("once", requester_uid=1000, for_time=86_400_000, env={"TOKEN": SECRET})


def test_the_ledger_keeps_the_whole_request():
    run = Run(1, "job", 5, REQUEST)
    assert decode_run(json.loads(json.dumps(encode_ledger_run(run)))) == run


def test_an_empty_environment_differs_from_none():
    for env in ({}, None):
        run = Run(1, "job", 5, RunRequest("once", env=env))
        assert decode_run(encode_ledger_run(run)).request.env == env


def test_variables_are_only_in_the_ledger_and_only_while_the_run_is_open():
    run = Run(1, "job", 5, REQUEST)
    assert SECRET not in repr(run) + json.dumps(encode_run(run))
    run.status = "success"
    assert SECRET not in json.dumps(encode_ledger_run(run))


def test_a_retry_under_a_new_scheduler_has_its_callers_variables(project):
    project.write(
        "tasks/job.yaml",
        """
        schedule: "@manual"
        command: echo $TARGET; test -e restarted
        retry: {attempts: 100, delay: 1s}
        """,
    )
    project.start(TARGET="production")
    env = {**os.environ, "TARGET": "staging", "TOKEN": SECRET}
    project.ask("trigger", task="job", trigger="once", env=env)
    wait_for(lambda: project.runs("job", "failure"), "the first attempt")
    project.kill()
    project.start(TARGET="production")
    failures = len(project.runs("job", "failure"))
    wait_for(lambda: len(project.runs("job", "failure")) > failures, "another attempt")
    project.write("restarted", "")
    wait_for(lambda: project.runs("job", "success"), "the last attempt")
    project.stop()

    runs = project.runs("job")
    assert [project.logs(run["id"]) for run in runs] == [["staging"]] * len(runs)
    assert {run["trigger"] for run in runs} == {"once"}
    for path in project.root.rglob("*"):
        if path.is_file() and SECRET.encode() in path.read_bytes():
            assert path.name.startswith("ledger.sqlite")
            assert path.stat().st_mode & 0o077 == 0
