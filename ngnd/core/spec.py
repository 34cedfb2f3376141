"""What the daemon and a supervisor say to each other. A later release must still understand it.

The daemon sends a Spec, along with the reading end of a pipe, and the supervisor answers `ready`.
The daemon starts the job by writing GO to that pipe, its gate: the job takes the first byte, so the
second shows afterwards that it did.

    daemon      started (at) | drop | kill (detail) | answer (id, value) | stored (seq or null)
    supervisor  ready | unstarted | hello (started_at), to a daemon that adopts it |
                records (items, each with a seq) | lock, unlock, kv_get (as from the job) |
                end (the fields of an Outcome) | idle, once it can take another run
"""

from __future__ import annotations

from typing import Any, TypedDict

GO = b"\n."


class LimitsSpec(TypedDict):
    memory: int | None
    cpu: int | None
    tasks: int | None
    io_weight: int | None
    open_files: int | None
    output: int


class SandboxSpec(TypedDict):
    strict: bool
    writable: list[str]
    readable: list[str]
    network: bool
    hidden: list[str]  # the scheduler's own folders


class Spec(TypedDict):
    key: str
    run_id: int
    unit: str | None  # the scope that the supervisor now sits in
    address: str | None  # where it listens for a later daemon
    spool: str | None
    journal: bool
    refusal: dict[str, Any] | None  # the outcome, if the run cannot be had
    argv: list[str]
    brief: dict[str, Any] | None  # for a job that is our runtime
    condition: list[str] | None
    success_codes: list[int]
    user: str | None
    group: str | None
    trusted: bool
    cwd: str | None
    data_root: str | None  # holds a folder for each user; else `data_folder` is absolute
    data_folder: str
    inherit_env: bool
    callers_env: dict[str, str] | None  # to inherit, in place of the scheduler's own
    env_files: list[tuple[str, bool]]  # path, and whether it must exist
    env: dict[str, str]
    secrets: dict[str, str]
    stdin: str | None
    umask: int
    nice: int | None
    timeout: int | None
    kill_after: int
    wait_for_leftovers: bool
    limits: LimitsSpec
    sandbox: SandboxSpec | None
    allow_setuid: bool
    tail: int  # how many characters of output the outcome carries
