"""ngn rerun"""

from __future__ import annotations

import argparse
import json

from ngnd.api.history import Row
from ngnd.api.messages import RerunRequest
from ngnd.cli import starting
from ngnd.cli.context import CommandContext, is_remote, parse_run_id
from ngnd.core.dates import as_datetime
from ngnd.core.problem import RefusedError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It runs the current definition, for that run's time and with its parameters."
    parser.add_argument("run", metavar="RUN", help="a run's id")
    parser.add_argument(
        "--from", dest="step", metavar="STEP", help="start at this step, with that run's outputs"
    )
    starting.add_run_options(parser)


def run(args: argparse.Namespace) -> int:
    context = CommandContext(args.root)
    run_id = parse_run_id(args.run)
    if named := context.find_host_run(args.run):
        if is_remote(named):
            raise RefusedError(_how_to_repeat(context, named))
        run_id = named["id"]
    if run_id is None:
        args.misuse(f"RUN is a number; see: {context.command('runs', args.run)}")
    assert run_id is not None
    request = RerunRequest(run_id=run_id, first_step=args.step, alone=args.alone)
    return starting.start_run(context, args, request)


def _how_to_repeat(context: CommandContext, remote: Row) -> str:
    """A re-run is made from a run's row and its steps' outputs, which only its own host has."""
    params = json.loads(remote["params"] or "{}")
    options = [word for name, value in params.items() for word in ("-p", f"{name}={value}")]
    for_time = as_datetime(remote["for_time"]).isoformat(timespec="seconds")
    here = context.command("trigger", remote["task"], "--for", for_time, *options)
    return (
        f"run {remote['ref']} is another host's; use `ngn rerun {remote['id']}` on"
        f" {remote['host']}, or here: {here}"
    )
