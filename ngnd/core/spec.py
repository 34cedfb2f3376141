"""The protocol between the daemon and a supervisor: one JSON object a line.

Every key and `op` here is a released name. Supervisors outlive an upgrade, so a later daemon must
still understand them; tests/fixtures has examples. Unknown keys and ops are ignored.

The daemon sends a RunSpec, along with the reading end of a pipe called the gate. It starts the job
by writing GO to the gate. The job reads only the first byte, so finding just the second in the pipe
tells the supervisor that the job has started.

From the daemon:

    started    at                  the job was started then
    drop                           the run will not be started
    kill       detail
    probe                          nothing to do: the daemon checks that it gets read
    answer     id, value           to a `lock` or a `kv_get`
    refuse     id, error           to a `kv_get`
    kept                           the ledger has the outcome and the keys; the history does not
    stored     seq                 the history has the records up to it; null: and the outcome

From the supervisor:

    born       pid                 sent once it has been forked
    ready                          the job is waiting at the gate
    unstarted                      the job was lost before its start
    hello      started_at, timeout, run
                                   the first message to a daemon that adopts the run
    records    items               `log`, `timing`, `step`, `queue` and `kv_set`, each with a `seq`
    lock, unlock, kv_get           as from the job; a lock replayed after `hello` may be `held`
    end        status, and the other keys that executor/wire.py reads
    idle       template            it can take another run. With a `template` (pid, memory_bytes),
                                   only one of the same task
"""

from __future__ import annotations

from typing import Any, NotRequired, Required, TypedDict

GO = b"\n."
DEFAULT_SHELL = ("bash", "-e", "-o", "pipefail", "-c")

# The names of the steps that a task has besides those of `steps`.
CONDITION = "condition"
TARGET = "command"
FINALLY = "finally"


class LimitsSpec(TypedDict):
    """A task's `limits`. Sizes are in bytes, and `cpu` is a percentage of one processor."""

    memory: int | None
    cpu: int | None
    tasks: int | None
    io_weight: int | None
    open_files: int | None
    output: int


class SyscallsSpec(TypedDict):
    """A task's `sandbox.syscalls`, with its groups written out."""

    is_allow_list: bool
    calls: list[str]


class SandboxSpec(TypedDict):
    """A task's `sandbox`."""

    strict: bool
    writable: list[str]
    readable: list[str]
    network: bool
    hidden: list[str]  # the scheduler's own folders
    protect: NotRequired[list[str] | None]
    syscalls: NotRequired[SyscallsSpec | None]


class StepSpec(TypedDict, total=False):
    """One of a run's commands. Where it has no `user` or `cwd`, it has the run's."""

    name: Required[str]
    argv: Required[list[str]]
    user: str | None
    cwd: str | None
    env: dict[str, str]  # on top of the run's, as are `secrets`
    secrets: dict[str, str]
    file_secrets: list[str]
    stdin: str | None
    timeout: int | None
    success_codes: list[int]
    allow_failure: bool
    output: str | None  # the variable in which later steps get its last line of stdout
    done: bool  # by an earlier run, so this one leaves it out


class RunSpec(TypedDict):
    """All that a supervisor needs for one run. Durations are in milliseconds."""

    key: str
    run_id: int
    unit: str | None  # the scope that the supervisor now sits in
    address: str | None  # where it listens for a later daemon
    spool: str | None
    run: NotRequired[dict[str, Any]]  # to repeat in `hello`, for a daemon that has lost its ledger
    journal: bool
    refusal: dict[str, Any] | None  # an outcome to report at the tick, in place of running
    argv: list[str]
    brief: dict[str, Any] | None  # the JobContext, if `argv` is ngnd's job runtime
    condition: list[str] | None
    steps: NotRequired[list[StepSpec]]  # in place of `argv`
    steps_digest: NotRequired[str]  # returned with the step at which a retry could start
    outputs: NotRequired[dict[str, str]]  # of the steps that are `done`
    final_step: NotRequired[StepSpec]
    success_codes: list[int]
    user: str | None
    group: str | None
    trusted: bool  # only root can change the definition
    cwd: str | None
    data_root: str | None  # holds a folder for each user; else `data_folder` is absolute
    data_folder: str
    inherit_env: bool
    callers_env: dict[str, str] | None  # of whoever asked for the run, in place of the daemon's
    env_files: list[tuple[str, bool]]  # path, and whether it must exist
    optional_env_files: NotRequired[list[str]]  # read as if they must, but only if they do
    env: dict[str, str]
    run_variables: NotRequired[list[str]]  # those that are this run's own; only to use a template
    python_folder: NotRequired[str]  # of the task's `python`, for its PATH
    secrets: dict[str, str]
    file_secrets: NotRequired[list[str]]  # those of `secrets` that the job gets as files
    stdin: str | None
    umask: int
    nice: int | None
    ionice: NotRequired[int | str | None]
    timeout: int | None
    kill_after: int
    wait_for_leftovers: bool
    limits: LimitsSpec
    sandbox: SandboxSpec | None
    allow_setuid: bool
    shared_user: str | None  # the account whose jobs are kept apart from each other
    tail: int  # how many characters of output the outcome carries
    # For `ngn shell`, which sends its stdin, stdout and stderr after the gate.
    stdio: NotRequired[list[int]]  # filled in on arrival
    own_terminal: NotRequired[bool]  # that stdin is a terminal that was made for the job


def spec_for_step(spec: RunSpec, step: StepSpec) -> RunSpec:
    """The run's spec, with the step's own user, folder, variables and secrets."""
    own = spec.copy()
    if (user := step.get("user")) and user != spec["user"]:
        own["user"], own["group"] = user, None  # the task's group was granted to the task's user
    own["cwd"] = step.get("cwd") or spec["cwd"]
    own["env"] = spec["env"] | step.get("env", {})
    own["secrets"] = spec["secrets"] | step.get("secrets", {})
    inherited = set(spec.get("file_secrets", ())) - step.get("secrets", {}).keys()
    own["file_secrets"] = [*inherited, *step.get("file_secrets", ())]
    return own
