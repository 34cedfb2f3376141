"""Turning a launch into a supervisor's spec, and into the properties of its scope."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import ngnd
from ngnd.core import policy
from ngnd.core.launch import Launch
from ngnd.core.locations import SERVICE_USER
from ngnd.core.problem import RefusedError
from ngnd.core.requirements import is_path
from ngnd.core.run import Run
from ngnd.core.run_times import iso_time
from ngnd.core.spec import LimitsSpec, RunSpec, SandboxSpec, StepSpec, SyscallsSpec
from ngnd.core.steps import starting_point, steps_digest, steps_of
from ngnd.core.syscalls import SyscallFilter
from ngnd.core.task import (
    PROGRAM_TARGETS,
    ApiTarget,
    FileTarget,
    HandlerTarget,
    PythonTarget,
    Step,
    StepsTarget,
    Task,
)
from ngnd.executor.shares import cpu_weight
from ngnd.system.scope import SLICE, Property, mount_unit_name

_RUNTIME_SCRIPT = os.path.join(os.path.dirname(ngnd.__file__), "runtime", "boot.py")
_DEFAULT_TAIL_CHARS = 2000
TEMPLATE_IDLE_TIMEOUT_S = 16 * 60  # long enough for a task that fires every quarter of an hour
_TEMPLATE_STOP_TIMEOUT_MS = 5000
_SYSTEMD_VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_", "INVOCATION_ID", "JOURNAL_STREAM")
# A scope's limits are its job's, with this much room for the supervisor.
_SUPERVISOR_MEMORY_BYTES = 96 << 20
_SUPERVISOR_TASKS = 3
_SUPERVISOR_CPU_PERCENT = 10
_MEMORY_PER_OUTPUT_BYTE = 24  # what a byte of output can take as JSON, while it is being sent
# How long after the supervisor's own deadlines systemd steps in.
_STOP_MARGIN_MS = 20_000
_TIMEOUT_MARGIN_MS = 300_000


@dataclass(frozen=True, slots=True, kw_only=True)
class ExecutorConfig:
    """What all of one scheduler's runs have in common."""

    spools: str | None = None  # without this folder, runs cannot be adopted
    journal: bool = False
    inherit_env: bool = True
    env_file: str | None = None
    definitions: str | None = None  # the folder whose layout the data folders follow
    project: str | None = None  # its folder, from which task files may import
    data_root: str | None = None  # None: a task's data lies beside its file
    hidden: tuple[str, ...] = ()  # folders that a strict sandbox hides
    handlers: tuple[str, str] | None = None  # module:attribute, and where to import it from
    tail: int = _DEFAULT_TAIL_CHARS  # how many characters of output an outcome carries


def build_spec(
    launch: Launch,
    config: ExecutorConfig,
    *,
    unit: str | None,
    address: str | None,
    spool: str | None,
) -> RunSpec:
    task, run = launch.task, launch.run
    target = task.target
    is_program = isinstance(target, PROGRAM_TARGETS)
    for_time = iso_time(run.for_time, task.timezone)
    # These give way to `env`, where definitions could set them before ngnd did.
    time_variables = {"NGN_DATE": for_time.partition("T")[0], "NGN_TIME": for_time}
    run_variables = {
        **(run.params or {}),
        "NGN_TASK": task.key,
        "NGN_RUN_ID": str(run.id),
        "NGN_SCHEDULED_FOR": str(run.for_time),
        "NGN_ATTEMPT": str(run.attempt),
    }
    if run.request.file:
        run_variables["NGN_FILE"] = run.request.file.path
    spec = RunSpec(
        key=task.key,
        run_id=run.id,
        unit=unit,
        address=address,
        spool=spool,
        journal=config.journal,
        refusal=None,
        argv=_argv(task),
        brief=None if is_program else job_context(launch, config),
        condition=list(task.condition) if task.condition else None,
        success_codes=list(task.success_codes),
        user=task.user,
        group=task.group,
        trusted=task.origin.trusted,
        cwd=task.cwd,
        data_root=config.data_root,
        data_folder=_data_folder(task, config),
        inherit_env=config.inherit_env,
        callers_env=None if run.request.env is None else without_systemd_variables(run.request.env),
        env_files=_env_files(task, config),
        optional_env_files=list(task.optional_env_files),
        env=time_variables | dict(task.env) | run_variables,
        secrets=dict(task.secrets),
        file_secrets=list(task.file_secrets),
        stdin=task.stdin,
        umask=task.umask,
        nice=task.nice,
        ionice=task.ionice,
        timeout=task.timeout,
        kill_after=task.kill_after,
        wait_for_leftovers=task.leftovers == "wait",
        limits=_limits_spec(task),
        sandbox=_sandbox_spec(task, config),
        allow_setuid=task.allow_setuid,
        shared_user=SERVICE_USER if config.data_root else None,
        tail=_tail_chars(task, config),
    )
    if isinstance(target, StepsTarget):
        _add_steps(spec, task, run)
    if task.python and os.path.isabs(task.python):
        spec["python_folder"] = os.path.dirname(task.python)
    if task.preload and _fires_again_soon(launch):
        spec["run_variables"] = [*(time_variables.keys() - dict(task.env).keys()), *run_variables]
    if task.final_step:
        spec["final_step"] = step_spec(task.final_step)
    return spec


def _fires_again_soon(launch: Launch) -> bool:
    """Whether a template would still be there for the next fire. One without a time may be."""
    next_at = launch.next_at
    return next_at is None or next_at - launch.run.due_at < TEMPLATE_IDLE_TIMEOUT_S * 1000


def refusal(detail: str, *, retry: bool = True) -> dict[str, Any]:
    """The outcome for a supervisor to report at the tick, in place of running the job."""
    return {"status": "failure", "reason": "spawn", "detail": detail, "retry": retry}


def _tail_chars(task: Task, config: ExecutorConfig) -> int:
    if task.notify and task.notify.output:
        # Its alert has all that the log keeps, which with ngnd's own notices is over the limit.
        return 2 * task.limits.output
    return config.tail


def _limits_spec(task: Task) -> LimitsSpec:
    limits = task.limits
    return LimitsSpec(
        memory=limits.memory,
        cpu=limits.cpu,
        tasks=limits.tasks,
        io_weight=limits.io_weight,
        open_files=limits.open_files,
        output=limits.output,
    )


def _sandbox_spec(task: Task, config: ExecutorConfig) -> SandboxSpec | None:
    if (sandbox := task.sandbox) is None:
        return None
    return SandboxSpec(
        strict=sandbox.strict,
        writable=list(sandbox.writable),
        readable=list(sandbox.readable),
        network=sandbox.network,
        hidden=list(config.hidden),
        protect=None if sandbox.protect is None else list(sandbox.protect),
        syscalls=_syscalls_spec(sandbox.syscall_filter),
    )


def _syscalls_spec(found: SyscallFilter | None) -> SyscallsSpec | None:
    if found is None:
        return None
    return SyscallsSpec(is_allow_list=found.is_allow_list, calls=list(found.calls))


def _add_steps(spec: RunSpec, task: Task, run: Run) -> None:
    spec["steps"] = [step_spec(step) for step in steps_of(task)]
    spec["steps_digest"] = steps_digest(task)
    try:
        start = starting_point(task, run)
    except RefusedError as error:
        spec["refusal"] = refusal(str(error), retry=False)
        return
    if start:
        spec["outputs"] = dict(start.outputs)
        for step in spec["steps"]:
            if step["name"] == start.step:
                break
            step["done"] = True


def step_spec(step: Step) -> StepSpec:
    return StepSpec(
        name=step.name,
        argv=list(step.argv),
        user=step.user,
        cwd=step.cwd,
        env=dict(step.env),
        secrets=dict(step.secrets),
        file_secrets=list(step.file_secrets),
        timeout=step.timeout,
        success_codes=list(step.success_codes),
        allow_failure=step.allow_failure,
        output=step.output,
    )


def _env_files(task: Task, config: ExecutorConfig) -> list[tuple[str, bool]]:
    """Each file to read, and whether it must exist. A project's `.env` need not."""
    files = []
    if config.env_file:
        files.append((config.env_file, os.path.basename(config.env_file) != ".env"))
    return files + [(path, True) for path in task.env_file]


def _argv(task: Task) -> list[str]:
    if isinstance(task.target, FileTarget):
        return list(task.target.argv)
    if isinstance(task.target, StepsTarget):
        return []
    return runtime_argv(task.python or sys.executable, is_api=isinstance(task.target, ApiTarget))


def runtime_argv(python: str, *, is_api: bool) -> list[str]:
    options = ["-S"] if is_api else []  # it needs no site-packages
    return [python, *options, _RUNTIME_SCRIPT]


def without_systemd_variables(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if not name.startswith(_SYSTEMD_VARIABLES)}


def _data_folder(task: Task, config: ExecutorConfig) -> str:
    """Tasks defined in one folder share a data folder, so that they can share a database."""
    file = task.target.path if isinstance(task.target, PythonTarget) else task.origin.file
    folder, definitions = os.path.dirname(file), config.definitions
    inside = definitions is not None and f"{folder}/".startswith(f"{definitions}/")
    if config.data_root:
        return os.path.relpath(folder, definitions) if inside else "."
    if not (inside or isinstance(task.target, PythonTarget)):
        folder = task.cwd or os.getcwd()
    # A confined job must not be able to write definitions, or the code of its neighbours.
    return os.path.join(folder, "_data") if task.sandbox and task.sandbox.strict else folder


def job_context(launch: Launch, config: ExecutorConfig) -> dict[str, Any]:
    """The JobContext of core/messages.py. The supervisor adds `data_folder`."""
    task, run = launch.task, launch.run
    name = task.key.replace("/", "_")
    target: dict[str, Any]
    match task.target:
        case PythonTarget(path, code):
            target = {"type": "python", "path": path, "code": code}
            # Only the system service has a data root.
            target["root_only"] = (
                bool(config.data_root and task.origin.source) and not task.origin.owner
            )
            target |= _import_folders(task, path, config)
            name = os.path.splitext(os.path.basename(path))[0]
        case ApiTarget(url, method, headers, body):
            target = {"type": "api", "url": url, "method": method, "headers": headers, "body": body}
        case HandlerTarget(key, args):
            registry, path = config.handlers or ("", "/")
            target = {"type": "handler", "key": key, "registry": registry, "path": path}
            target["args"] = args
            target["root_only"] = bool(config.data_root and config.handlers)
    return {
        "target": target,
        "task": task.key,
        "description": task.description,
        "run_id": run.id,
        "attempt": run.attempt,
        "trigger": run.trigger,
        "scheduled_for": run.for_time,
        "params": run.params or {},
        "next_at": launch.next_at,
        "slot_end": policy.slot_end(
            run.scheduled_for if run.trigger == "schedule" else run.due_at, launch.next_at
        ),
        "budget": task.budget,
        "success_codes": list(task.success_codes),
        "retry_until": launch.retry_until,
        "is_shared": launch.is_shared,
        "secrets": [name for name, _ in task.secrets],
        "file_secrets": list(task.file_secrets),
        "database": f"{name}.db",
        "reports_queues": True,
        "preload": list(task.preload),
    }


def _import_folders(task: Task, path: str, config: ExecutorConfig) -> dict[str, str | None]:
    """Where a task file may import from, besides its own folder, unless it is confined to that."""
    if task.sandbox and task.sandbox.strict:
        return {}
    is_inside = config.definitions is not None and path.startswith(f"{config.definitions}/")
    return {"top": config.definitions if is_inside else None, "project": config.project}


def scope_properties(launch: Launch, pid: int, slice_name: str) -> dict[str, Property]:
    task, limits = launch.task, launch.task.limits
    controllers = ["memory", "pids", "cpu"]
    if limits.io_weight:
        controllers.append("io")
    stop_ms = policy.longest_stop(task)
    # At shutdown, these outlast the job.
    required = (mount_unit_name(name) if is_path(name) else name for name in task.requires)
    after = ["network.target", *filter(None, required)]
    properties: dict[str, Property] = {
        "Description": f"{task.key}, run {launch.run.id}",
        "PIDs": [pid],
        "Slice": slice_name,
        "CPUWeight": cpu_weight(task),  # so a job's share does not grow with its processes
        "DelegateControllers": controllers,
        "CollectMode": "inactive-or-failed",  # or failed scopes pile up
        "After": after,
        "TimeoutStopUSec": (stop_ms + _STOP_MARGIN_MS) * 1000,
    }
    if slice_name != SLICE:  # it still stops with the others
        properties["Requires"] = [SLICE]
        properties["After"] = [*after, SLICE]
    if task.timeout is not None:
        properties["RuntimeMaxUSec"] = (task.timeout + stop_ms + _TIMEOUT_MARGIN_MS) * 1000
    if limits.memory:
        supervisor_bytes = _SUPERVISOR_MEMORY_BYTES + _MEMORY_PER_OUTPUT_BYTE * limits.output
        properties["MemoryMax"] = limits.memory + supervisor_bytes
    if limits.tasks:
        properties["TasksMax"] = limits.tasks + _SUPERVISOR_TASKS
    if limits.cpu:
        properties["CPUQuotaPerSecUSec"] = (limits.cpu + _SUPERVISOR_CPU_PERCENT) * 10_000
    if limits.io_weight:
        properties["IOWeight"] = limits.io_weight
    return properties


def template_scope_properties(
    launch: Launch, pids: list[int], slice_name: str
) -> dict[str, Property]:
    """A task's template has the limits of its runs, but no timeout."""
    properties = scope_properties(launch, pids[0], slice_name)
    properties.pop("RuntimeMaxUSec", None)
    return properties | {
        "Description": f"{launch.task.key}, template",
        "PIDs": pids,
        "TimeoutStopUSec": _TEMPLATE_STOP_TIMEOUT_MS * 1000,
    }
