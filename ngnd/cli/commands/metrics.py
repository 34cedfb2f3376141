"""ngn metrics"""

from __future__ import annotations

import argparse
import sys

from ngnd.api.metrics import collect, render
from ngnd.api.status import scheduler_state
from ngnd.cli.context import CommandContext
from ngnd.cli.terminal import add_json_flag, print_json


def configure(parser: argparse.ArgumentParser) -> None:
    add_json_flag(parser)
    parser.epilog = "Works with the scheduler stopped: ngn_up is then 0. See ngn help alerts."


def run(args: argparse.Namespace) -> int:
    context = CommandContext(args.root)
    state = scheduler_state(context.locations, context.history_or_none)
    history = context.history_or_none()
    up, health_errors = not state.fault, len(state.health_errors)
    if args.json:
        families = collect(history, context.now, up=up, health_errors=health_errors)
        print_json({name: value for name, _, value in families})
    else:
        text = render(history, context.now, up=up, health_errors=health_errors)
        sys.stdout.buffer.write(text.encode())  # the format is UTF-8, whatever the locale
    return 0
