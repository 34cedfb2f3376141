"""One contract for both executors: a project without scopes, and the service on real systemd."""

import json
import subprocess

import pytest

from tests.support import wait_for


class ProcessHost:
    """Runs one job at a time in a project, under the process executor."""

    def __init__(self, project):
        self._project = project.start()
        self.folder = project.root

    def run(self, files=(), **fields):
        for name, text in dict(files).items():
            self._project.write(name, text)
        self._project.write("tasks/job.yaml", json.dumps({"schedule": "@manual", **fields}))
        run = self._project.trigger("job")
        return run | {"log": self._project.logs(run["id"])}

    def sh(self, script):
        return subprocess.run(script, shell=True, capture_output=True, text=True).stdout


class ScopeHost:
    """Runs one job at a time under the installed service, in systemd scopes."""

    folder = "/srv/test"

    def __init__(self, service):
        self._service = service

    def run(self, files=(), **fields):
        for name, text in dict(files).items():
            self._service.write(f"{self.folder}/{name}", text)
        self._service.define("job", **{"cwd": self.folder, **fields})
        run = self._service.trigger("job")
        return run | {"log": self._service.logs(run)}

    def sh(self, script):
        return self._service.run(script).stdout


def outcome(run):
    return run["status"], run["reason"], run["exit_code"]


def alive(host, pids):
    return host.sh(f"ps -o stat=,pid= -p {','.join(pids)} | grep -v ^Z").strip()


class ExecutorContract:
    """The tests that both executors must pass."""

    def test_exit_codes(self, host):
        assert outcome(host.run(command="true")) == ("success", None, 0)
        assert outcome(host.run(command="false | true")) == ("failure", "exit", 1)
        assert outcome(host.run(command="exit 127")) == ("failure", "exit", 127)
        assert outcome(host.run(command="exit 24", success_codes=[0, 24])) == ("success", None, 24)
        crashed = host.run(command="kill -SEGV $$")
        assert (crashed["reason"], crashed["signal"], crashed["exit_code"]) == ("exit", 11, None)

    def test_what_cannot_start_says_why(self, host):
        for fields, why in [
            ({"command": ["no-such-program"]}, "no-such-program: not found"),
            ({"command": "true", "cwd": "/no/such/folder"}, "cwd: /no/such/folder"),
            ({"command": "true", "env_file": "/no/such.env"}, "env_file: /no/such.env"),
            ({"command": "true", "secrets": {"KEY": "/dev/zero"}}, "not a regular file"),
        ]:
            run = host.run(**fields)
            assert run["reason"] == "spawn" and why in run["detail"]

    def test_a_list_is_run_as_it_is(self, host):
        words = ["$HOME", "a b", "*", "", "é\n'"]
        run = host.run(command=["printf", "[%s]\\n", *words])
        assert "\n".join(run["log"]) == "\n".join(f"[{word}]" for word in words)

    def test_the_job_gets_its_stdin_umask_limits_and_variables(self, host):
        script = "cat; umask; nice; ulimit -n; pwd; echo $A $B $NGN_TASK $NGN_ATTEMPT >/dev/stdout"
        run = host.run(
            files={"job.env": "\ufeff# note\r\n\r\nexport A='é $x'\r\nB=file"},
            command=script + "; ls /proc/$$/fd | xargs; grep NoNewPrivs /proc/$$/status",
            stdin="fed\n",
            umask="027",
            nice=19,
            limits={"open_files": 50},
            env_file=f"{host.folder}/job.env",
            env={"B": "own"},
            allow_setuid=False,
        )
        assert run["log"][:6] == ["fed", "0027", "19", "50", str(host.folder), "é $x own job 1"]
        assert set(run["log"][6].split()) <= {"0", "1", "2", "3", "4"}  # bash's pipe is 3 and 4
        assert run["log"][7] == "NoNewPrivs:\t1"

    @pytest.mark.parametrize("sandbox", [{}, {"sandbox": "system"}], ids=["plain", "sandboxed"])
    def test_variables_affect_the_job_but_not_its_launcher(self, host, sandbox):
        special = {"IFS": "x", "PPID": "y", "LD_PRELOAD": "/no/such.so", "A": "$(false) 'b'"}
        log = host.run(command=["printenv", *special], env=special, **sandbox)["log"]
        loader_errors = [line for line in log if "ld.so" in line]
        assert len(loader_errors) == 1
        assert [line for line in log if line not in loader_errors] == [*special.values()]

    def test_a_bad_env_file_names_its_line_but_not_its_value(self, host):
        files = {"job.env": "A=1\n\nB hunter2\n"}
        run = host.run(files=files, command="true", env_file=f"{host.folder}/job.env")
        assert "job.env:3:" in run["detail"] and "hunter2" not in run["detail"]

    def test_a_timeout_ends_the_shell_and_its_child(self, host):
        run = host.run(command="sleep 600 & echo $!; wait; true", timeout="1s")
        assert (run["reason"], run["signal"]) == ("timeout", 15)
        assert not alive(host, run["log"])

    def test_a_timeout_kills_processes_that_ignore_term_or_leave_the_session(self, host):
        script = "trap '' TERM; (setsid bash -c 'echo $$; sleep 600' &); echo $$; sleep 600"
        run = host.run(command=script, timeout="1s", kill_after="500ms")
        assert (run["reason"], run["signal"]) == ("timeout", 9)
        assert len(run["log"]) == 2 and not alive(host, run["log"])

    def test_a_timeout_is_a_failure_even_if_the_job_then_exits_0(self, host):
        run = host.run(command="trap 'exit 0' TERM; sleep 600 & wait", timeout="1s")
        assert outcome(run) == ("failure", "timeout", 0)

    def test_leftovers_get_time_to_finish(self, host):
        run = host.run(command="(setsid bash -c 'sleep 0.3; echo mail sent' &)")
        assert (run["status"], run["log"]) == ("success", ["mail sent"])

    def test_leftovers_that_stay_are_killed_and_named(self, host):
        run = host.run(command="setsid sleep 600 & echo $!", kill_after="1s")
        assert run["status"] == "success" and f"sleep ({run['log'][0]})" in run["log"][1]
        assert not alive(host, run["log"][:1])

    def test_leftovers_can_be_waited_for(self, host):
        run = host.run(command="(sleep 1; echo late) &", leftovers="wait", kill_after="100ms")
        assert run["log"] == ["late"] and run["ended_at"] - run["started_at"] >= 1000

    def test_conditions(self, host):
        assert host.run(condition="true", command="echo ran")["log"] == ["ran"]
        skipped = host.run(condition="exit 1", command="echo ran")
        assert (skipped["status"], skipped["log"]) == ("skipped", [])
        failed = host.run(condition="exit 2", command="echo ran")
        assert (outcome(failed), failed["log"]) == (("failure", "exit", 2), [])

    def test_memory_is_limited_and_measured(self, host):
        hog = "python3 -c 'import time; held = b\"x\" * (150 << 20); time.sleep({})'; true"
        assert host.run(command=hog.format(60), limits={"memory": "50M"})["reason"] == "oom"
        run = host.run(command=hog.format(0))
        assert 150 << 20 < run["memory_peak"] < 200 << 20 and run["cpu_ms"] > 0

    def test_one_huge_line_keeps_its_head_and_tail(self, host):
        run = host.run(command="printf head; head -c 200M /dev/zero | tr '\\0' x; printf tail")
        (gap,) = [line for line in run["log"] if "left out" in line]
        kept = "".join(line for line in run["log"] if line != gap)
        assert kept.startswith("headx") and kept.endswith("xtail")
        assert 0 <= (1 << 20) - len(kept) < 100
        assert int(gap.split()[0]) + len(kept) == (200 << 20) + 8

    def test_many_lines_within_the_limit_are_all_kept(self, host):
        assert host.run(command="seq 100000")["log"] == [str(n) for n in range(1, 100_001)]

    def test_secrets_are_masked_even_across_writes(self, host):
        script = 'echo "a $KEY b"; printf %s "${KEY:0:4}"; sleep 0.2; echo "${KEY:4}"'
        secrets = {"KEY": f"{host.folder}/key"}
        run = host.run(files={"key": "hunter2-swordfish\n"}, command=script, secrets=secrets)
        assert run["log"] == ["a *** b", "***"]


class TestProcess(ExecutorContract):
    """The contract, and what is particular to the process executor."""

    @pytest.fixture
    def host(self, project):
        return ProcessHost(project)

    def test_too_many_processes_are_stopped_by_sampling(self, host):
        run = host.run(command="for n in {1..8}; do sleep 600 & done; wait", limits={"tasks": 5})
        assert run["detail"] == "went over 5 tasks"

    def test_a_virtualenv_called_dot_env_is_no_env_file(self, project):
        project.write(".env/pyvenv.cfg", "home = /usr/bin")
        project.write("tasks/job.yaml", "{schedule: '@manual', command: 'true'}")
        assert project.start().trigger("job")["status"] == "success"

    def test_no_job_runs_without_the_env_file_that_the_settings_name(self, project):
        project.configure("env_file: live.env")
        project.write("tasks/job.yaml", "{schedule: '@manual', command: 'true'}")
        assert "live.env: No such file" in project.start().trigger("job")["detail"]

    def test_a_limit_that_needs_a_controller_is_refused(self, project):
        project.write("tasks/busy.yaml", "every: 1s\ncommand: 'true'\nlimits: {cpu: 50%}")
        project.start()
        (problem,) = wait_for(lambda: project.rows("SELECT * FROM problems"))
        assert problem["field"].startswith("limits") and "cannot be enforced" in problem["message"]


class TestScope(ExecutorContract):
    """The contract, under the scope executor."""

    @pytest.fixture
    def host(self, box):
        return ScopeHost(box)
