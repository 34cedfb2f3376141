"""ngn metrics"""

from __future__ import annotations

import argparse
import sys

from ngnd.cli import scheduler
from ngnd.cli.history import Reader
from ngnd.cli.terminal import add_json_flag, print_json
from ngnd.store.metrics import collect, render


def configure(parser: argparse.ArgumentParser) -> None:
    add_json_flag(parser)
    parser.epilog = "Works with the scheduler stopped: ngn_up is then 0. See man ngn-alerts."


def run(args: argparse.Namespace) -> int:
    reader = Reader(args.root)
    state = scheduler.state(reader)
    db = reader.db if reader.has_history else None
    up, health_errors = not state.fault, len(state.health_errors)
    if args.json:
        families = collect(db, reader.now, up=up, health_errors=health_errors)
        print_json({name: value for name, _, value in families})
    else:
        text = render(db, reader.now, up=up, health_errors=health_errors)
        sys.stdout.buffer.write(text.encode())  # the format is UTF-8, whatever the locale
    return 0
