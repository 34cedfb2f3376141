"""ngn backup"""

from __future__ import annotations

import argparse

from ngnd.api.backup import back_up
from ngnd.cli.context import CommandContext
from ngnd.cli.terminal import add_json_flag, escape_controls, print_json


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = 'The scheduler may be running. To restore, see "Backing up" in ngnd(8).'
    parser.add_argument("folder", metavar="DIR", help="a new or empty folder")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    context = CommandContext(args.root)
    names = back_up(context.locations, context.history_path, args.folder)
    if args.json:
        print_json({"folder": args.folder, "files": names})
    else:
        print(escape_controls(f"copied to {args.folder}: {', '.join(names)}"))
    return 0
