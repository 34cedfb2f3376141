"""ngn shell, in a project. tests/e2e/test_steps.py has it under the service."""

import json
import os

import psutil

from tests.support import wait_for
from tests.support.project import BIN
from tests.support.terminals import Running

PROMPT = "(ngn job)"


def define(project, **fields):
    project.write("tasks/job.yaml", json.dumps({"schedule": "@manual", **fields}))


def shell(project, *args, **options):
    return Running([BIN / "ngn", "--root", project.root, "shell", "job", *args], **options)


def test_a_command_gets_what_the_job_gets_and_is_no_run(project):
    project.write("work/key", "hunter2")
    report = "env -u NGN_RUN_ID -u NGN_SCHEDULED_FOR -u NGN_TIME -u NGN_DATE -u KEY | sort"
    report += "; echo ${#KEY}; umask; nice; ulimit -Sn; pwd; grep NoNewPrivs /proc/$$/status"
    fields = {"env": {"A": "é $b"}, "secrets": {"KEY": "work/key"}, "cwd": "work", "nice": 19}
    fields["params"] = {"DB": "shop"}
    define(project, command=["sh", "-c", report], umask="027", limits={"open_files": 50}, **fields)
    project.start(OF_THE_SCHEDULER="1")
    expected = project.logs(project.trigger("job")["id"])

    done = project.ngn("shell", "job", "--", "sh", "-c", report, env=os.environ | {"MINE": "1"})
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == expected and "OF_THE_SCHEDULER=1" in expected
    assert len(project.runs("job")) == 1


def test_a_command_has_the_callers_stdin_and_gives_its_status(project):
    steps = [{"name": "upload", "command": "touch ran", "env": {"A": "own"}}]
    define(project, steps=steps, condition="false", timeout="1ms", **{"finally": "touch ran"})
    project.start()
    script = "cat; sleep 0.1; echo $A >&2; exit 7"
    done = project.ngn("shell", "job", "--step", "upload", "--", "sh", "-c", script, input="fed")
    assert (done.returncode, done.stdout, done.stderr) == (7, "fed", "own\n")
    assert project.ngn("shell", "job", "--", "echo", "--", "--step").stdout == "-- --step\n"
    assert not (project.root / "ran").exists()
    assert project.ngn("shell", "job", input="kill -KILL $$").returncode == 137


def test_what_cannot_start_says_why(project):
    define(project, steps=[{"name": "upload", "command": "true", "cwd": "/no/such"}])
    project.start()
    for args, why in [
        (["jobb"], "did you mean job?"),
        (["job", "--step", "uplaod"], "did you mean upload?"),
        (["job", "--step", "upload"], "cwd: /no/such: No such file"),
        (["job", "--", "no-such-program"], "no-such-program: not found"),
    ]:
        done = project.ngn("shell", *args, input="")
        assert done.returncode and why in done.stderr, done


def test_a_python_task_with_no_scheduler_running(project):
    project.write("tasks/job.py", 'timing = "@manual"\nngn = {"env": {"A": "b"}}\ndef task(ctx): 0')
    assert project.ngn("shell", "job", "--", "printenv", "A").stdout == "b\n"
    project.ask("stop")


def test_a_shell_has_a_terminal_with_job_control(project):
    define(project, command="true")
    project.start()
    with shell(project, columns=91) as terminal:
        terminal.expect(PROMPT)
        terminal.type("stty size; sh -c 'echo as$((1))leep; exec sleep 600'\n")
        terminal.expect("as1leep")
        terminal.type("\x03")
        terminal.expect("^C")
        terminal.type("echo status=$?; exit 5\n")
        assert terminal.finish() == 5
    assert "50 91" in terminal.text and "status=130" in terminal.text
    assert "no job control" not in terminal.text


def test_nothing_outlives_the_caller(project):
    define(project, command="true", kill_after="100ms")
    project.start()
    with shell(project, columns=80) as terminal:
        terminal.expect(PROMPT)
        terminal.type("setsid -f sh -c 'echo $$ > pid; echo st$((1))rted; exec sleep 600'\n")
        terminal.expect("st1rted")
        terminal.process.kill()
        left = int((project.root / "pid").read_text())
        wait_for(lambda: not psutil.pid_exists(left), "the process to be ended")
