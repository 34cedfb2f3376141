"""ngn shell"""

from __future__ import annotations

import argparse
import os

from ngnd.cli.attached import job_setup, run_attached
from ngnd.cli.context import CommandContext
from ngnd.cli.terminal import print_stderr
from ngnd.core.run import Outcome

_SHELL = ["bash", "--noprofile", "--norc"]  # a job reads no start-up file either
_SHELL_KILL_AFTER_MS = 1000  # for what is left in the background at `exit`
_SIGNAL_EXIT_BASE = 128


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--root DIR] [--step NAME] TASK [-- COMMAND ...]"
    parser.epilog = (
        "It has the job's user, variables, secrets, folder, sandbox and limits, but no timeout.\n"
        "This does not count as a run: it takes no lock, and nothing is recorded or masked.\n"
        "A COMMAND after -- is run in place of the shell. Exits with the status of either."
    )
    parser.add_argument("task", metavar="TASK", help="the task's key")
    parser.add_argument(
        "--step",
        metavar="NAME",
        help="also use this step's own user, folder, variables and secrets",
    )
    parser.set_defaults(after_dashes=[])


def run(args: argparse.Namespace) -> int:
    spec, setup = job_setup(CommandContext(args.root), args.task, args.step)
    spec["argv"] = args.after_dashes or _SHELL
    if spec["own_terminal"] and not args.after_dashes:
        spec["env"] = _interactive_variables() | spec["env"]
        spec["kill_after"] = min(spec["kill_after"], _SHELL_KILL_AFTER_MS)
        spec["wait_for_leftovers"] = False
    return _exit_status(run_attached(spec, setup))


def _interactive_variables() -> dict[str, str]:
    """All that an interactive shell has and the job has not."""
    return {
        "TERM": os.environ.get("TERM", "dumb"),
        "PS1": r"(ngn $NGN_TASK) \u:\w\$ ",
        "HISTFILE": "",  # what is typed must not be left in the job's home
    }


def _exit_status(outcome: Outcome) -> int:
    if outcome.reason not in (None, "exit"):
        print_stderr(f"ngn: {outcome.detail}")
    if outcome.signal:
        return _SIGNAL_EXIT_BASE + outcome.signal
    return 1 if outcome.exit_code is None else outcome.exit_code
