"""Starting one of a run's commands, and working out its outcome."""

from __future__ import annotations

import os
import signal
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ngnd.core.spec import CONDITION, GO, TARGET, RunSpec, StepSpec, spec_for_step
from ngnd.supervisor.environment import JobEnvironment, SetupError, readable_secrets
from ngnd.supervisor.failed_line import ERR_TRAP, ScriptStderr, script_to_trace
from ngnd.supervisor.monitor import JobMonitor, StopCause
from ngnd.supervisor.outcome import (
    command_outcome,
    condition_outcome,
    exit_fields,
    failure,
)
from ngnd.supervisor.output import OutputStream, RunLog
from ngnd.supervisor.runtime_start import RuntimeStarter, WarmSources
from ngnd.supervisor.spawn import JobCommand, launch_error, spawn
from ngnd.supervisor.step_output import CapturedStdout

if TYPE_CHECKING:
    from ngnd.core.messages import Message

_REFUSED_CALLS_IN_DETAIL = 3  # the log names them all
_SIGTERM_WAIT_S = 0.05  # systemd may signal the job a moment before the supervisor


class StepRunner:
    """Runs one step at a time. To it, a condition, a target and `finally` are steps too."""

    def __init__(
        self, spec: RunSpec, monitor: JobMonitor, log: RunLog, sources: WarmSources
    ) -> None:
        self._sources = sources
        self._spec = spec
        self._monitor = monitor
        self._log = log
        # The cgroup counts these for the whole run, so each is blamed on one step only.
        self._ran_out_of_memory = self._hit_task_limit = False

    def mask_secrets_of(self, steps: list[StepSpec]) -> None:
        """A step's secrets are masked from the run's start, as any other step may print them."""
        self._log.masker.add(
            secret
            for step in steps
            if step.get("secrets")
            for secret in readable_secrets(spec_for_step(self._spec, step))
        )

    def spawn(self, step: StepSpec, outputs: Mapping[str, str], gate: int) -> Message | None:
        """Start a step that waits at `gate`. Returns the outcome if that fails."""
        spec, monitor, log = spec_for_step(self._spec, step), self._monitor, self._log
        context = self._context_of(step)
        # `ngn shell` runs a command just as it is.
        script = None if spec.get("stdio") else script_to_trace(step["argv"])
        command = JobCommand(step["argv"], step.get("stdin"), context, ERR_TRAP if script else None)
        try:
            environment = JobEnvironment(spec, outputs)
            log.masker.add(environment.secrets.values())
            if context is None:
                process = spawn(command, spec, environment, monitor.tree, gate)
            else:
                starter = RuntimeStarter(spec, environment, monitor, self._sources)
                process = starter.spawn(command, gate)
        except (SetupError, OSError) as error:
            monitor.had_spawn_failure = True
            return failure("spawn", str(error))
        monitor.attach(
            process,
            CapturedStdout(log) if step.get("output") else OutputStream("stdout", "info", log),
            ScriptStderr(script, log) if script else OutputStream("stderr", "warning", log),
        )
        if context is None or starter.load(context, process.pid) or monitor.discarded:
            return None
        return self._why_runtime_failed(step)

    def _context_of(self, step: StepSpec) -> Message | None:
        """The JobContext, if the step's program is ngnd's job runtime."""
        context = self._spec["brief"]
        if self._spec.get("stdio"):  # `ngn shell` runs its own command, unless it is `inline`
            return context if context and context.get("inline") else None
        return context if step["name"] == TARGET else None

    def _why_runtime_failed(self, step: StepSpec) -> Message:
        monitor = self._monitor
        monitor.kill_and_wait()
        outcome = self.outcome_of(step)
        if outcome.get("reason") not in ("exit", None):
            return outcome
        stderr = monitor.stderr.first_bytes.decode(errors="replace")
        last_line = stderr.strip().rpartition("\n")[2]
        return failure("spawn", f"Python did not start: {last_line or outcome.get('detail')}")

    def start(self, step: StepSpec, outputs: Mapping[str, str]) -> Message | None:
        """Spawn a step and start it at once. Returns the outcome if it does not start."""
        monitor = self._monitor
        gate, gate_writer = os.pipe()
        try:
            if spawn_failure := self.spawn(step, outputs, gate):
                return spawn_failure
            # systemd's TERM may have come before there was a process to get it.
            monitor.poll(0)
            if cause := monitor.stop_cause:
                monitor.kill_and_wait()
                return failure(*cause)
            os.write(gate_writer, GO)
            return None
        finally:
            os.close(gate)
            os.close(gate_writer)

    def outcome_of(self, step: StepSpec) -> Message:
        """The outcome of the step that has just ended. It has `output`, if the step has one."""
        outcome = self._outcome_of_process(step)
        refuser = self._monitor.refuser
        if refuser and refuser.refused and outcome["status"] == "failure":
            calls = ", ".join(refuser.refused[-_REFUSED_CALLS_IN_DETAIL:])
            outcome["detail"] = f"{outcome.get('detail')}; sandbox.syscalls refused {calls}"
        stdout = self._monitor.stdout
        if not isinstance(stdout, CapturedStdout):
            return outcome
        try:
            return outcome | {"output": stdout.last_line()}
        except ValueError as error:
            if outcome["status"] != "success":
                return outcome
            return outcome | failure("unknown", f"output {step['output']}: its last line {error}")

    def _outcome_of_process(self, step: StepSpec) -> Message:
        spec, monitor = self._spec, self._monitor
        returncode, stderr = monitor.returncode, monitor.stderr
        assert returncode is not None
        if outcome := self._outcome_if_stopped(returncode):
            return outcome
        sandboxed = spec["sandbox"] is not None
        if error := launch_error(stderr.first_bytes, returncode, sandboxed=sandboxed):
            return failure("spawn", error)
        if monitor.channel and monitor.channel.outcome:
            return monitor.channel.outcome | exit_fields(returncode)
        if step["name"] == CONDITION:
            outcome = condition_outcome(returncode)
        else:
            outcome = command_outcome(returncode, step.get("success_codes", [0]))
        place = stderr.where_it_failed(returncode) if isinstance(stderr, ScriptStderr) else None
        if place and outcome["status"] == "failure":
            outcome["detail"] += f" at {place}"
        return outcome

    def _outcome_if_stopped(self, returncode: int) -> Message | None:
        """The failure, if a timeout, a limit or a signal from outside ended the command."""
        monitor = self._monitor
        if monitor.stop_cause is None and returncode in (-signal.SIGTERM, 128 + signal.SIGTERM):
            monitor.poll(_SIGTERM_WAIT_S)
        if not self._hit_task_limit and (held_back := monitor.tree.why_forks_failed()):
            self._hit_task_limit = True
            self._log.warn(held_back)
        if not self._ran_out_of_memory and (out_of_memory := monitor.tree.why_out_of_memory()):
            self._ran_out_of_memory = True
            monitor.stop_cause = StopCause("oom", out_of_memory)
        if monitor.stop_cause is None:
            return None
        reason, detail = monitor.stop_cause
        if monitor.succeeded_before_stop and reason == "timeout":
            self._log.warn(f"the work was done, but a hook or thread was {detail}")
            return None
        retry = not monitor.reported_success
        return failure(reason, detail) | exit_fields(returncode) | {"retry": retry}
