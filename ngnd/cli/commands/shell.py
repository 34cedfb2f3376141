"""ngn shell"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import os
import resource
import signal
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

_SHELL = ["bash", "--noprofile", "--norc"]  # a job reads no start-up file either
_SHELL_KILL_AFTER_MS = 1000  # for what is left in the background at `exit`
_SIGNAL_EXIT_BASE = 128


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--root DIR] [--step NAME] TASK [-- COMMAND ...]"
    parser.epilog = (
        "It has the job's user, variables, secrets, folder, sandbox and limits, but no timeout.\n"
        "It is no run: it takes no lock, and nothing is recorded or masked.\n"
        "A COMMAND after -- is run in place of the shell. Exits with the status of either."
    )
    parser.add_argument("task", metavar="TASK", help="the task's key")
    parser.add_argument("--step", metavar="NAME", help="as this step, rather than as the task")
    parser.set_defaults(after_dashes=[])


def run(args: argparse.Namespace) -> int:
    context = CommandContext(args.root)
    setup = send_or_start(context, JobSetupRequest(task=args.task, step=args.step))
    # This process does as the reply says, so it must not have more rights than its sender.
    if os.stat(context.locations.socket).st_uid != os.getuid():
        raise RefusedError("that scheduler is another user's; run this as that user")
    spec = cast(RunSpec, setup.spec)
    spec["argv"] = args.after_dashes or _SHELL
    spec["own_terminal"] = os.isatty(0) and os.isatty(1)
    if spec["own_terminal"] and not args.after_dashes:
        spec["env"] = _interactive_variables() | spec["env"]
        spec["kill_after"] = min(spec["kill_after"], _SHELL_KILL_AFTER_MS)
        spec["wait_for_leftovers"] = False
    _become_like_scheduler(setup)
    return _exit_status(asyncio.run(_run_attached(spec, setup)))


def _interactive_variables() -> dict[str, str]:
    """All that an interactive shell has and the job has not."""
    return {
        "TERM": os.environ.get("TERM", "dumb"),
        "PS1": r"(ngn $NGN_TASK) \u:\w\$ ",
        "HISTFILE": "",  # what is typed must not be left in the job's home
    }


def _become_like_scheduler(setup: JobSetupReply) -> None:
    """A supervisor inherits these from the process that starts it."""
    if setup.env is not None:
        os.environ.clear()
        os.environ.update(setup.env)
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(setup.open_files, hard_limit), hard_limit))


async def _run_attached(spec: RunSpec, setup: JobSetupReply) -> Outcome:
    with contextlib.ExitStack() as cleanup:
        job = AttachedJob(spec, setup.scope_properties)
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


def _exit_status(outcome: Outcome) -> int:
    if outcome.reason not in (None, "exit"):
        print_stderr(f"ngn: {outcome.detail}")
    if outcome.signal:
        return _SIGNAL_EXIT_BASE + outcome.signal
    return 1 if outcome.exit_code is None else outcome.exit_code
