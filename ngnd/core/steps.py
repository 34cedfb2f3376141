"""At which step a run starts, and with which outputs."""

from __future__ import annotations

import zlib
from collections.abc import Mapping

from ngnd.core.problem import RefusedError
from ngnd.core.run import ResumePoint, Run
from ngnd.core.spec import FINALLY
from ngnd.core.suggest import did_you_mean
from ngnd.core.task import Step, StepsTarget, Task


def steps_of(task: Task) -> tuple[Step, ...]:
    """The task's `steps`, which are none if it has another target."""
    return task.target.steps if isinstance(task.target, StepsTarget) else ()


def steps_and_finally(task: Task) -> tuple[Step, ...]:
    return (*steps_of(task), task.final_step) if task.final_step else steps_of(task)


def steps_digest(task: Task) -> str:
    """Changes with any edit to `steps`. It covers their `env`, so the history must not hold it."""
    text = ascii(steps_of(task)).encode()
    return f"{zlib.crc32(text):08x}{zlib.adler32(text):08x}"


def require_step(task: Task, name: str) -> Step:
    """One of the task's steps, or its `finally`. Raises RefusedError if there is none such."""
    steps = {step.name: step for step in steps_and_finally(task)}
    if not steps:
        raise RefusedError(f"{task.key} has no steps")
    if name not in steps:
        raise RefusedError(f"{task.key} has no step {name}{did_you_mean(name, steps)}")
    return steps[name]


def resume_point(task: Task, step: str, outputs: Mapping[str, str]) -> ResumePoint:
    """The start of a run at `step`, with those of `outputs` that the steps before it give.

    Raises RefusedError if there is no such step, or one of those outputs is missing.
    """
    if not steps_of(task):
        raise RefusedError(f"{task.key} has no steps")
    require_step(task, step)
    needed = []
    for earlier in steps_of(task):
        if earlier.name == step:
            break
        if earlier.output is None:
            continue
        if earlier.output not in outputs:
            raise RefusedError(
                f"that run has no {earlier.output} from step {earlier.name};"
                f" start from {earlier.name}, or from an earlier step"
            )
        needed.append((earlier.output, outputs[earlier.output]))
    return ResumePoint(step, tuple(needed))


def starting_point(task: Task, run: Run) -> ResumePoint | None:
    """Where this attempt starts; None is the first step.

    Raises RefusedError if the step that it was asked to start from has since been edited away.
    """
    failed_at = run.resume
    if failed_at and _retries_resume(task) and _is_still_valid(failed_at, task):
        return failed_at
    asked = run.request.resume
    return asked and resume_point(task, asked.step, dict(asked.outputs))


def _is_still_valid(point: ResumePoint, task: Task) -> bool:
    step_is_gone = point.step == FINALLY and task.final_step is None
    return point.digest == steps_digest(task) and not step_is_gone


def _retries_resume(task: Task) -> bool:
    """By default they do not if `finally` or a sandbox may have undone the earlier steps."""
    if task.retry.resume is not None:
        return task.retry.resume
    return task.final_step is None and task.sandbox is None
