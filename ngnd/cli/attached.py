"""Running a task's job on this terminal, for `ngn shell` and `ngn run:once --inline`."""

from __future__ import annotations

import asyncio
import contextlib
import os
import resource
import signal
from collections.abc import Callable
from typing import cast

from ngnd.api.messages import JobSetupReply, JobSetupRequest
from ngnd.cli.context import CommandContext
from ngnd.cli.on_demand import send_or_start
from ngnd.cli.terminal import print_stderr
from ngnd.cli.terminal_relay import relayed_terminal
from ngnd.core.problem import RefusedError
from ngnd.core.run import Outcome
from ngnd.core.spec import RunSpec
from ngnd.executor.attached import AttachedJob

KeyReader = Callable[[str], str | None]


def job_setup(context: CommandContext, key: str, step: str | None) -> tuple[RunSpec, JobSetupReply]:
    """Ask the scheduler how the job is set up. The spec may be changed before `run_attached`."""
    setup = send_or_start(context, JobSetupRequest(task=key, step=step))
    # This process does as the reply says, so it must not have more rights than its sender.
    if os.stat(context.locations.socket).st_uid != os.getuid():
        raise RefusedError("that scheduler is another user's; run this as that user")
    spec = cast(RunSpec, setup.spec)
    spec["own_terminal"] = os.isatty(0) and os.isatty(1)
    return spec, setup


def run_attached(
    spec: RunSpec, setup: JobSetupReply, read_key: KeyReader = lambda key: None
) -> Outcome:
    _become_like_scheduler(setup)
    return asyncio.run(_run_attached(spec, setup, read_key))


def run_inline(context: CommandContext, key: str) -> Outcome:
    """Run a Python task. It reads its `ctx.kv` from the history, and nothing is recorded."""
    spec, setup = job_setup(context, key, None)
    if spec["brief"] is None or spec["brief"]["target"]["type"] == "api":
        shell = context.command("shell", key)
        raise RefusedError(f"--inline is for Python tasks, and {key} is not one; try: {shell}")
    spec["brief"]["inline"] = True
    if spec["own_terminal"]:
        spec["env"] = {"TERM": os.environ.get("TERM", "dumb")} | spec["env"]
    if context.locations.root:
        spec["callers_env"] = dict(os.environ)
    history = context.history_or_none()

    def read_key(name: str) -> str | None:
        row = history.stored_value(key, name) if history else None
        return row["value"] if row else None

    return run_attached(spec, setup, read_key)


def _become_like_scheduler(setup: JobSetupReply) -> None:
    """A supervisor inherits these from the process that starts it."""
    if setup.env is not None:
        os.environ.clear()
        os.environ.update(setup.env)
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(setup.open_files, hard_limit), hard_limit))


async def _run_attached(spec: RunSpec, setup: JobSetupReply, read_key: KeyReader) -> Outcome:
    with contextlib.ExitStack() as cleanup:
        job = AttachedJob(spec, setup.scope_properties, read_key)
        cleanup.callback(job.close)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, job.kill, "interrupted")
        stdio = [0, 1, 2]
        if spec["own_terminal"]:
            terminal = cleanup.enter_context(relayed_terminal())
            stdio = [terminal if os.isatty(descriptor) else descriptor for descriptor in stdio]
        outcome = await job.run(stdio)
    for warning in job.warnings:
        print_stderr(f"ngn: {warning}")
    return outcome
