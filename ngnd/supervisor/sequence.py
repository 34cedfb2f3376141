"""A run's commands in order: its condition, its target or steps, and `finally`."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from ngnd.core.spec import CONDITION, FINALLY, TARGET, RunSpec, StepSpec
from ngnd.supervisor.monitor import Deadline, JobMonitor
from ngnd.supervisor.outcome import failure
from ngnd.supervisor.output import RunLog
from ngnd.supervisor.runtime_start import WarmSources
from ngnd.supervisor.step_records import StepRecorder
from ngnd.supervisor.step_runner import StepRunner

if TYPE_CHECKING:
    from collections.abc import Callable

    from ngnd.core.messages import Message

# To stop a scope, systemd sends TERM to its processes until it finds no new one. `finally` must
# not start in time to be found.
_OUTSIDE_STOP_SETTLE_S = 0.2
_REASONS_THAT_END_A_RUN = ("killed", "oom")  # even in a step with `allow_failure`


class StepSequence:
    """Decides which of a run's steps start, passes outputs on, and gives the run's outcome."""

    def __init__(
        self,
        spec: RunSpec,
        monitor: JobMonitor,
        log: RunLog,
        emit: Callable[[Message], None],
        sources: WarmSources,
    ) -> None:
        self._runner = StepRunner(spec, monitor, log, sources)
        self._spec = spec
        self._monitor = monitor
        self._log = log
        self._all_steps = _steps_of(spec)
        self._steps = [step for step in self._all_steps if not step.get("done")]
        self._outputs = dict(spec.get("outputs", {}))
        self._has_step_rows = bool(spec.get("steps") or spec.get("final_step"))
        self._recorder = StepRecorder(self._all_steps, emit, monitor, enabled=self._has_step_rows)
        self._run_deadline: Deadline | None = None
        self._started_monotonic = 0.0
        self._finished: set[str] = set()  # the steps that a retry need not repeat

    @property
    def has_one_step(self) -> bool:
        return len(self._steps) == 1

    def prepare(self, gate: int) -> Message | None:
        """Bring the first step to the gate. Returns the outcome if that fails."""
        self._runner.mask_secrets_of(self._all_steps)
        first = self._steps[0]
        if first["name"] == FINALLY:  # a retry of that alone
            first = _with_status(first, {"status": "success"})
        self._name_output(first)
        if spawn_failure := self._runner.spawn(first, self._outputs, gate):
            return self._with_step_name(first, spawn_failure)
        return None

    def run(self, started_at: int, started_monotonic: float) -> Message:
        """Take the run from the start of its first step to its outcome."""
        self._started_monotonic = started_monotonic
        self._run_deadline = Deadline.after(started_monotonic, self._spec["timeout"])
        self._recorder.begin(started_at, started_monotonic, self._outputs)
        outcome: Message = {"status": "success"}
        for step in self._steps:
            if step["name"] == FINALLY:
                outcome = self._run_finally(step, outcome)
            elif outcome["status"] == "success":
                outcome = self._why_not_to_start(step) or self._run_step(step)
                if step["name"] == CONDITION and outcome["status"] == "skipped":
                    break
        self._recorder.skip_the_rest()
        self._name_output(None)
        if self._spec.get("steps") and outcome["status"] == "failure":
            outcome["resume"] = self._resume_point()
        return outcome

    def _why_not_to_start(self, step: StepSpec) -> Message | None:
        """The run's outcome, if it was stopped or timed out as the step before this one ended."""
        if self._is_first(step):
            return None
        if request := self._monitor.stop_request:
            return failure(*request)
        if self._run_deadline and self._run_deadline.has_passed:
            return failure("timeout", self._run_deadline.detail)
        return None

    def _run_step(self, step: StepSpec) -> Message:
        """Returns the outcome of the run so far."""
        outcome = self._execute(step, self._run_deadline)
        output = outcome.pop("output", "")
        is_allowed = outcome["status"] == "failure" and self._may_fail(step, outcome)
        goes_on = outcome["status"] == "success" or is_allowed
        if goes_on:
            self._finished.add(step["name"])
            if variable := step.get("output"):
                self._outputs[variable] = output
        self._recorder.end(step, outcome, self._outputs)
        if is_allowed:
            self._log.warn(f"step {step['name']} failed, which is allowed: {outcome['detail']}")
            return {"status": "success"}
        return self._with_step_name(step, outcome)

    def _may_fail(self, step: StepSpec, outcome: Message) -> bool:
        out_of_time = self._run_deadline is not None and self._run_deadline.has_passed
        ends_run = out_of_time or outcome["reason"] in _REASONS_THAT_END_A_RUN
        return step.get("allow_failure", False) and not ends_run

    def _run_finally(self, step: StepSpec, outcome: Message) -> Message:
        """Returns the run's outcome, given the one that it had before."""
        monitor = self._monitor
        monitor.ignores_stop_requests = True
        if monitor.stopped_from_outside:
            time.sleep(_OUTSIDE_STOP_SETTLE_S)
        own = self._execute(_with_status(step, outcome), None)
        self._recorder.end(step, own, self._outputs)
        if own["status"] != "success":
            own = self._with_step_name(step, own)
            if outcome["status"] == "failure":
                outcome["detail"] = "; ".join(filter(None, [outcome.get("detail"), own["detail"]]))
            else:
                outcome = own | {"result": outcome.get("result")}
        if monitor.stop_request:
            outcome["retry"] = False
        return outcome

    def _execute(self, step: StepSpec, run_deadline: Deadline | None) -> Message:
        """Start a step, unless it was started at the gate, and wait for its own outcome."""
        is_first = self._is_first(step)
        started = self._started_monotonic if is_first else time.monotonic()
        self._recorder.start(step, started)
        if not is_first:
            self._name_output(step)
            if start_failure := self._runner.start(step, self._outputs):
                return start_failure
        deadlines = [run_deadline, Deadline.after(started, step.get("timeout"))]
        self._monitor.wait_for_exit(min(filter(None, deadlines), default=None))
        return self._runner.outcome_of(step)

    def _is_first(self, step: StepSpec) -> bool:
        return step["name"] == self._steps[0]["name"]

    def _name_output(self, step: StepSpec | None) -> None:
        if self._has_step_rows:
            self._log.set_step(step["name"] if step else None)

    def _with_step_name(self, step: StepSpec, outcome: Message) -> Message:
        name = step["name"]
        if outcome["status"] != "failure" or name == TARGET:
            return outcome
        label = name if name in (CONDITION, FINALLY) else f"step {name}"
        return outcome | {"detail": f"{label}: {outcome['detail']}"}

    def _resume_point(self) -> Message:
        """Where a retry could take over. If every step is finished, it is `finally` that failed."""
        names = (step["name"] for step in self._steps if step["name"] != CONDITION)
        first_unfinished = next((name for name in names if name not in self._finished), None)
        digest = self._spec["steps_digest"]
        return {"step": first_unfinished, "outputs": self._outputs, "digest": digest}


def _steps_of(spec: RunSpec) -> list[StepSpec]:
    steps = []
    if spec["condition"]:
        steps.append(StepSpec(name=CONDITION, argv=spec["condition"]))
    target = StepSpec(name=TARGET, argv=spec["argv"], success_codes=spec["success_codes"])
    for step in spec.get("steps") or [target]:
        steps.append({**step, "stdin": spec["stdin"]})
    if final_step := spec.get("final_step"):
        steps.append(final_step)
    return steps


def _with_status(step: StepSpec, outcome: Message) -> StepSpec:
    variables = {"NGN_STATUS": outcome["status"], "NGN_REASON": outcome.get("reason") or ""}
    return {**step, "env": step.get("env", {}) | variables}
