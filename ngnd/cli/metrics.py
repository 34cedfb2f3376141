"""ngn metrics"""

from __future__ import annotations

import argparse
import sys

from ngnd.cli import scheduler
from ngnd.cli.history import Reader
from ngnd.store.metrics import render


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Works with the scheduler stopped: ngn_up is then 0. See man ngn-alerts."


def run(args: argparse.Namespace) -> int:
    reader = Reader(args.root)
    state = scheduler.state(reader)
    db = reader.db if reader.has_history else None
    text = render(db, reader.now, up=not state.fault, troubles=len(state.troubles))
    sys.stdout.buffer.write(text.encode())  # the format is UTF-8, whatever the locale
    return 0
