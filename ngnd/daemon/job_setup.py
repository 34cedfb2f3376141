"""Describing a task's job to `ngn shell`, which starts a command in the same way."""

from __future__ import annotations

import os

from ngnd.api.messages import JobSetupReply
from ngnd.core.launch import Launch
from ngnd.core.params import default_values
from ngnd.core.run import MANUAL_REQUEST, Run
from ngnd.core.spec import spec_for_step
from ngnd.core.steps import require_step
from ngnd.core.task import Task
from ngnd.executor.host import HostCapabilities
from ngnd.executor.shares import choose_slice
from ngnd.executor.specs import ExecutorConfig, build_spec, scope_properties, step_spec
from ngnd.system import clock

_NO_RUN_ID = 0


def describe_job(
    task: Task,
    step: str | None,
    config: ExecutorConfig,
    host: HostCapabilities,
    *,
    open_files: int,
    on_demand: bool,
) -> JobSetupReply:
    """The set-up of a run that was triggered now, less its commands, timeout and records.

    A scheduler that was started `on_demand` has the variables of some earlier caller.
    """
    run = Run(_NO_RUN_ID, task.key, clock.now(), MANUAL_REQUEST)
    run.params = default_values(task.params)
    launch = Launch(task, run, None, None)
    spec = build_spec(launch, config, unit=None, address=None, spool=None)
    if step is not None:
        spec = spec_for_step(spec, step_spec(require_step(task, step)))
    spec.pop("steps", None)
    spec.pop("final_step", None)
    spec["condition"] = spec["timeout"] = None
    spec["journal"] = False
    properties = None
    if host.manager:
        properties = scope_properties(launch, 0, choose_slice(task, host.controllers))
        properties.pop("RuntimeMaxUSec", None)
    return JobSetupReply(
        spec=dict(spec),
        scope_properties=properties,
        env=None if on_demand else dict(os.environ),
        open_files=open_files,
    )
