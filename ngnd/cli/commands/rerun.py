"""ngn rerun"""

from __future__ import annotations

import argparse

from ngnd.api.messages import RerunRequest
from ngnd.cli import starting
from ngnd.cli.context import CommandContext, parse_run_id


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
    if run_id is None:
        args.misuse(f"RUN is a number; see: {context.command('runs', args.run)}")
    assert run_id is not None
    request = RerunRequest(run_id=run_id, first_step=args.step, alone=args.alone)
    return starting.start_run(context, args, request)
