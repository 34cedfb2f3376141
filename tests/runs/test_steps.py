"""Steps, outputs, `finally`, and the retries that resume them."""

import json
import os
import random

import pytest

from ngnd.sources.rows import RowParser
from ngnd.supervisor.output import RunLog
from ngnd.supervisor.step_output import MAX_OUTPUT_BYTES, CapturedStdout
from ngnd.system import control
from tests.support import wait_for

WAIT_FOR_RELEASE = "until test -e release; do sleep 0.02; done"


def step(name, command, **parts):
    return {"name": name, "command": command, **parts}


class Job:
    """The one task of a project, whose scheduler is running."""

    def __init__(self, project):
        self.project = project.start()

    def define(self, **fields):
        self.project.write("tasks/job.yaml", json.dumps({"schedule": "@manual", **fields}))
        assert self.project.ask("reload")["problems"] == []

    def run(self, **fields):
        self.define(**fields)
        return self.details(self.project.trigger("job")["id"])

    def start(self, **fields):
        self.define(**fields)
        return self.project.ask("trigger", task="job")["run"]

    def details(self, run_id):
        (run,) = self.project.rows("SELECT * FROM task_runs WHERE id = ?", run_id)
        steps = self.project.rows(
            "SELECT * FROM steps WHERE task_run_id = ? ORDER BY position", run_id
        )
        statuses = {row["name"]: row["status"] for row in steps}
        return run | {"log": self.project.logs(run_id), "steps": steps, "statuses": statuses}

    def wait_for_line(self, run_id, line):
        wait_for(lambda: line in self.project.logs(run_id), line)

    def wait_for_end(self):
        def last_attempt():
            run = self.project.runs("job")[-1]
            return run["ended_at"] and not run["retried"] and run

        return self.details(wait_for(last_attempt, "the fire's end")["id"])

    def lines_of(self, name):
        return (self.project.root / name).read_text().splitlines()


@pytest.fixture
def job(project):
    return Job(project)


def test_steps_run_in_order_until_one_fails(job):
    steps = [step("a", "echo one"), step("b", "echo two; exit 3"), step("c", "echo three")]
    run = job.run(steps=steps, condition="echo asked")

    assert (run["reason"], run["exit_code"], run["detail"]) == ("exit", 3, "step b: exit code 3")
    assert run["log"] == ["asked", "one", "two"]
    assert [(row["name"], row["status"], row["exit_code"]) for row in run["steps"]] == [
        ("condition", "success", None),
        ("a", "success", 0),
        ("b", "failure", 3),
        ("c", "skipped", None),
    ]
    times = [row[end] for row in run["steps"][:3] for end in ("started_at", "ended_at")]
    assert times == sorted(times) and times[0] == run["started_at"]
    assert job.run(command="true")["steps"] == []


def test_a_step_has_its_own_folder_variables_codes_and_cpu(job):
    steps = [
        step("a", "mkdir made; echo $A $B; exit 4", env={"B": "own"}, success_codes=4),
        step("b", "basename $PWD; echo $A $B; for i in {1..50000}; do :; done", cwd="made"),
        step("c", "basename $PWD; cat"),
    ]
    run = job.run(steps=steps, env={"A": "a", "B": "b"}, stdin="fed")
    assert (run["status"], run["log"]) == ("success", ["a own", "made", "a b", "project", "fed"])
    a, b, c = (row["cpu_ms"] for row in run["steps"])
    assert b > a + c and a + b + c == run["cpu_ms"]


def test_the_processes_of_a_step_end_before_the_next_starts(job):
    steps = [
        step("a", "(sleep 0.1; echo late) & setsid sleep 600 & echo $! > pid"),
        step("b", "test ! -e /proc/$(cat pid)"),
    ]
    run = job.run(steps=steps, kill_after="1s")
    assert (run["status"], run["log"][0]) == ("success", "late")


def test_allow_failure_covers_its_own_timeout_but_not_the_tasks(job):
    steps = [
        step("fails", "echo partial; exit 2", allow_failure=True, output="A"),
        step("missing", ["no-such-program"], allow_failure=True),
        step("no folder", "true", allow_failure=True, cwd="/no/such", output="B"),
        step("hangs", "sleep 600", allow_failure=True, timeout="100ms"),
        step("last", 'sleep 0.2; echo "[$A] [${B-unset}]"'),
    ]
    run = job.run(steps=steps, kill_after="50ms")
    assert (run["status"], run["log"][-1]) == ("success", "[partial] []")
    assert [row["reason"] for row in run["steps"]] == ["exit", "spawn", "spawn", "timeout", None], (
        run
    )

    steps = [step("hangs", "sleep 600", allow_failure=True), step("next", "true")]
    run = job.run(steps=steps, timeout="200ms")
    assert (run["reason"], run["statuses"]["next"]) == ("timeout", "skipped")


@pytest.mark.parametrize("sandbox", ["none", "system"])
def test_outputs_arrive_exactly_and_execute_nothing(job, sandbox):
    values = [
        b'it\'s "quoted" \\n $HOME *',
        b"$(touch pwned) `touch pwned`; touch pwned",
        "  café 日本\t\r".encode(),
        b"latin \xe9\xff",
        b"",
        b"x" * MAX_OUTPUT_BYTES,
    ]
    steps = []
    for number, value in enumerate(values):
        (job.project.root / f"in{number}").write_bytes(b"earlier\n" + value + b"\n")
        steps.append(step(f"s{number}", f"cat in{number}; echo noise >&2", output=f"V{number}"))
    write = "; ".join(f'printf %s "$V{number}" > out{number}' for number in range(len(values)))
    # The retry shows that they also come back from the scheduler as they were.
    steps.append(step("use", f"test $NGN_ATTEMPT = 2; {write}"))
    retry = {"attempts": 2, "delay": "0s", "resume": True}
    run = job.run(steps=steps, sandbox=sandbox, retry=retry)

    assert run["status"] == "success", run
    assert [(job.project.root / f"out{n}").read_bytes() for n in range(len(values))] == values
    assert not (job.project.root / "pwned").exists()
    shown = json.loads(job.project.ngn("show", run["id"], "--json").stdout)["steps"]
    assert [os.fsencode(row["output"]) for row in shown[:-1]] == values


def test_an_output_that_cannot_be_passed_on_fails_its_step(job):
    job.project.write("key", "hunter2-swordfish\n")
    for command, why in [
        ("echo a $KEY b", "has a secret"),
        (r"printf 'a\0b'", "has a NUL"),
        (f"printf %0{MAX_OUTPUT_BYTES + 1}d 0", "is over 4K"),
    ]:
        steps = [step("a", command, output="A"), step("b", "true")]
        run = job.run(steps=steps, secrets={"KEY": "key"})
        assert why in run["detail"] and run["statuses"] == {"a": "failure", "b": "skipped"}
        assert "hunter2" not in str(run)

    job.project.write("job.env", "A=1\n")
    run = job.run(steps=[step("a", "echo 2", output="A"), step("b", "true")], env_file="job.env")
    assert "sets A, which is a step's output too" in run["detail"]


@pytest.mark.parametrize("seed", range(20))
def test_the_last_line_does_not_depend_on_how_stdout_arrives(seed):
    rng = random.Random(seed)
    lengths = [0, 1, 100, MAX_OUTPUT_BYTES, MAX_OUTPUT_BYTES + 1, 3 * MAX_OUTPUT_BYTES]
    lines = [rng.choice("abc") * rng.choice(lengths) for _ in range(rng.randint(1, 4))]
    data = "\n".join(lines).encode() + (rng.choice([b"", b"\n"]) if lines[-1] else b"\n")
    stdout = CapturedStdout(RunLog(0, lambda record: None, None))
    while data:
        size = rng.choice([1, 100, 5000])
        stdout.feed(data[:size])
        data = data[size:]

    if len(lines[-1]) > MAX_OUTPUT_BYTES:
        with pytest.raises(ValueError, match="over 4K"):
            stdout.last_line()
    else:
        assert stdout.last_line() == lines[-1]


def test_a_steps_secret_is_its_own_and_is_masked_in_every_step(job):
    job.project.write("key", "hunter2-swordfish\n")
    steps = [
        step("before", "cat key; echo ${KEY-unset}; printf %s-%s made later > token"),
        step("own", "echo ${#KEY} $TOKEN", secrets={"KEY": "key", "TOKEN": "token"}),
        step("after", "cat key token", env={"PRIVATE": "not-for-the-history"}),
    ]
    assert job.run(steps=steps)["log"] == ["***", "unset", "17 ***", "***", "***"]
    assert "not-for-the" not in str(job.project.rows("SELECT definition FROM task_versions"))


HOLDS_80M = ["python3", "-c", "import time; held = b'x' * (80 << 20); time.sleep(60)"]
REPORT = {"finally": 'echo "$NGN_STATUS $NGN_REASON"'}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"command": "true"}, "success "),
        ({"command": "exit 3"}, "failure exit"),
        ({"command": ["no-such-program"]}, "failure spawn"),
        ({"command": "sleep 600", "timeout": "100ms"}, "failure timeout"),
        ({"command": "true", "condition": "exit 2"}, "failure exit"),
        ({"command": HOLDS_80M, "limits": {"memory": "50M"}}, "failure oom"),
    ],
    ids=["success", "failure", "missing", "timeout", "condition", "memory"],
)
def test_finally_ends_every_attempt_that_started(job, fields, expected):
    run = job.run(**fields, **REPORT)
    assert (run["log"][-1], run["statuses"]["finally"]) == (expected, "success")
    assert f"{run['status']} {run['reason'] or ''}" == expected


def test_finally_does_not_follow_a_condition_that_skips(job):
    run = job.run(command="true", condition="exit 1", **REPORT)
    assert (run["status"], run["log"], run["statuses"]["finally"]) == ("skipped", [], "skipped")


def test_a_failure_of_finally_fails_a_success_and_keeps_another_failure(job):
    run = job.run(command="true", **{"finally": {"command": "sleep 600", "timeout": "100ms"}})
    assert run["reason"] == "timeout" and run["detail"].startswith("finally: ")
    run = job.run(command="exit 3", **{"finally": "exit 4"})
    assert (run["exit_code"], run["detail"]) == (3, "exit code 3; finally: exit code 4")


def test_finally_follows_a_python_task_and_leaves_its_result(job):
    fields = {"finally": {"command": "echo $NGN_STATUS $A", "env": {"A": "not-for-the-history"}}}
    code = f'timing = "@manual"\nngn = {fields}\ndef task(ctx):\n    return 42\n'
    job.project.write("tasks/job.py", code)
    run = job.details(job.project.trigger("job")["id"])
    assert (run["result"], run["log"]) == ("42", ["success not-for-the-history"])
    assert "not-for-the" not in str(job.project.rows("SELECT * FROM task_versions"))


def test_a_kill_ends_the_steps_and_lets_finally_finish(job):
    steps = [step("a", "echo up; sleep 600", allow_failure=True), step("b", "echo no")]
    final = f"echo $NGN_REASON; {WAIT_FOR_RELEASE}; echo done"
    run_id = job.start(steps=steps, kill_after="10ms", retry=2, **{"finally": final})
    job.wait_for_line(run_id, "up")
    for _ in range(2):
        with pytest.raises(
            control.DaemonDownError, match="does not answer"
        ):  # it waits for the run's end
            control.ask(job.project.locations.socket, {"op": "kill", "task": "job"}, timeout=0.3)
        job.wait_for_line(run_id, "killed")
    job.project.write("release", "")

    run = job.wait_for_end()
    assert (run["id"], run["reason"], run["log"]) == (run_id, "killed", ["up", "killed", "done"])


DUMP_AND_UPLOAD = [
    step("dump", "echo dump >> trace; echo file$NGN_ATTEMPT", output="FILE"),
    step("upload", "echo upload $FILE >> trace; test $NGN_ATTEMPT = 2"),
]
RESUMED = ["dump", "upload file1", "upload file1"]
RESTARTED = ["dump", "upload file1", "dump", "upload file2"]


@pytest.mark.parametrize(
    ("fields", "resume", "expected"),
    [
        ({}, {}, RESUMED),
        ({}, {"resume": False}, RESTARTED),
        ({"finally": "true"}, {}, RESTARTED),
        ({"sandbox": "system"}, {}, RESTARTED),
        ({"finally": "true"}, {"resume": True}, RESUMED),
    ],
    ids=["default", "off", "finally", "sandbox", "on"],
)
def test_where_a_retry_starts(job, fields, resume, expected):
    run = job.run(steps=DUMP_AND_UPLOAD, retry={"attempts": 2, "delay": "0s", **resume}, **fields)
    assert (run["status"], job.lines_of("trace")) == ("success", expected)
    assert run["statuses"]["dump"] == ("skipped" if expected == RESUMED else "success")


def test_a_retry_repeats_only_finally_if_only_that_failed(job):
    final = "echo finally $NGN_STATUS $FILE >> trace; test $NGN_ATTEMPT = 2"
    retry = {"attempts": 2, "delay": "0s", "resume": True}
    run = job.run(steps=DUMP_AND_UPLOAD[:1], retry=retry, **{"finally": final})
    assert run["status"] == "success"
    assert job.lines_of("trace") == ["dump", *["finally success file1"] * 2]


@pytest.mark.parametrize("edited", [False, True], ids=["unchanged", "edited"])
def test_a_retry_resumes_under_a_new_scheduler_unless_the_steps_were_edited(job, edited):
    dump, upload = DUMP_AND_UPLOAD
    wait = step("wait", f"echo up; {WAIT_FOR_RELEASE}")
    fields = {"schedule": "@manual", "retry": {"attempts": 2, "delay": "0s"}}
    job.wait_for_line(job.start(steps=[dump, wait, upload], **fields), "up")
    job.project.kill()
    if edited:
        steps = [dump | {"env": {"NEW": "1"}}, wait, upload]
        job.project.write("tasks/job.yaml", json.dumps({"steps": steps, **fields}))
    job.project.write("release", "")
    job.project.start()

    assert job.wait_for_end()["status"] == "success"
    assert job.lines_of("trace") == (RESTARTED if edited else RESUMED)


def test_a_waiting_retry_keeps_its_step_over_a_restart(job):
    job.start(steps=DUMP_AND_UPLOAD, retry={"attempts": 2, "delay": "2s"})
    wait_for(lambda: len(job.project.runs("job")) == 2, "the retry")
    job.project.kill()
    job.project.start()
    assert (job.wait_for_end()["status"], job.lines_of("trace")) == ("success", RESUMED)


def test_no_step_of_a_lost_run_stays_running(job):
    steps = [step("a", "true"), step("b", "echo $PPID; sleep 600")]
    run_id = job.start(steps=steps)
    (supervisor,) = wait_for(lambda: job.project.logs(run_id), "the supervisor's pid")
    assert job.details(run_id)["statuses"] == {"a": "success", "b": "running"}
    os.kill(int(supervisor), 9)
    run = job.wait_for_end()
    assert [row["reason"] for row in (run, *run["steps"])] == ["lost", None, "lost"]


def test_show_has_a_table_of_steps_and_logs_picks_one(job):
    steps = [
        step("first", "seq 1000; echo value", output="V"),
        step("second", "echo own; exit 3"),
        step("third", "true"),
    ]
    run = job.run(steps=steps, limits={"output": "1K"})  # so its lines come from the kept tail
    ngn = job.project.ngn

    table = ngn("show", "job").stdout.partition("Steps\n")[2].splitlines()[:4]
    header, first, second, third = (line.split() for line in table)
    assert header == ["STEP", "STATUS", "TOOK", "CPU", "EXIT"]
    assert (first[:2], first[-2:]) == (["first", "success"], ["0", "V=value"])
    assert (second[:3], second[5]) == (["second", "failure", "(exit)"], "3")
    assert third == ["third", "skipped", "-", "-", "-"]
    assert ngn("logs", "job", "--step", "second").stdout == "own\n"
    assert ngn("logs", run["id"], "--step", "second", "-f").stdout == "own\n"
    assert ngn("logs", "job", "--step", "first", "-n", 1).stdout == "value\n"
    wrong = ngn("logs", "job", "--step", "secnod")
    assert wrong.returncode == 1 and "did you mean second?" in wrong.stderr


def test_show_explains_a_broken_pipe_in_a_step(job):
    job.run(steps=[step("a", "yes | head -n 1")])
    assert "left a pipe early" in job.project.ngn("show", "job").stderr


def test_a_column_holds_steps_as_json_and_finally_as_json_or_shell_text():
    def parse(**columns):
        return RowParser().parse(columns).fields

    assert parse(steps='[{"name": "a"}]') == {"steps": [{"name": "a"}]}
    assert parse(**{"finally": '{"command": "a"}'}) == {"finally": {"command": "a"}}
    assert parse(**{"finally": "{ a; }"}) == {"finally": "{ a; }"}


def test_a_thousand_steps_run(job):
    run = job.run(steps=[step(f"s{number}", ["true"]) for number in range(1000)])
    assert list(run["statuses"].values()) == ["success"] * 1000


def test_a_script_that_stops_names_the_line_and_the_command(job):
    job.project.write("key", "hunter2-swordfish\n")
    fields = {"secrets": {"KEY": "key"}, "env": {"PRIVATE": "not-for-the-history"}}
    for script, detail in [
        ("n=$(grep -c ERROR /dev/null)", "1 at line 1: n=$(grep -c ERROR /dev/null)"),
        ("true\n\n  true; test -e x >/dev/null; true", "1 at line 3: test -e x > /dev/null"),
        ("true\n(exit 4) | cat\ntrue", "4 at line 2: (exit 4) | cat"),
        ('true; false "$KEY"', '1 at line 1: false "$KEY"'),
        ('true\neval "false $KEY $PRIVATE"', '1 at line 2: eval "false $KEY $PRIVATE"'),
        ("true; false hunter2-swordfish", "1 at line 1: false ***"),
        ("true; false https://me:pw@host/", "1 at line 1: false https://me:(hidden)@host/"),
        ("set +e; false; exit 1", "1"),
        ("false || true; exit 1", "1"),
    ]:
        run = job.run(command=script, **fields)
        assert (run["detail"], run["log"]) == (f"exit code {detail}", [])


def test_a_script_sees_no_sign_of_how_its_failed_line_is_found(job):
    script = "echo ${BASH_ENV-unset}; test ! -e /proc/$$/fd/7; set -x; false"
    run = job.run(command=script, sandbox="system")
    assert (run["log"], run["detail"]) == (["unset", "+ false"], "exit code 1 at line 1: false")
    job.project.write("init.sh", "echo own")
    assert job.run(command="true; true", env={"BASH_ENV": "init.sh"})["log"] == ["own"]


def test_a_rerun_from_a_step_has_the_earlier_outputs(job):
    run = job.run(steps=DUMP_AND_UPLOAD)
    job.define(steps=DUMP_AND_UPLOAD, retry={"attempts": 2, "delay": "0s", "resume": False})
    assert job.project.ngn("rerun", run["id"], "--from", "upload", "--wait").returncode == 0
    assert job.lines_of("trace") == [*RESUMED, "upload file1"]
