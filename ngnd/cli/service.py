"""The ngnd command, which runs the scheduler as a service."""

from __future__ import annotations

import argparse
import gc
import sys

import ngnd
from ngnd.core.problem import RefusedError
from ngnd.sources.locate import locate


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ngnd",
        description="The scheduler. Use `ngn` to check definitions and to see what has run.",
    )
    parser.add_argument("--root", metavar="DIR", help="schedule a project, not the system's tasks")
    parser.add_argument(
        "--on-demand", action="store_true", help="schedule nothing, and exit when idle"
    )
    parser.add_argument("--version", action="version", version=f"ngnd {ngnd.__version__}")
    return parser


def main() -> int:
    args = make_parser().parse_args()
    gc.disable()  # until `serve` has tuned it: imports make no garbage
    from ngnd.daemon.serve import serve
    from ngnd.sources.settings_file import load_settings

    try:
        return serve(load_settings(locate(args.root)), schedule=not args.on_demand)
    except (RefusedError, OSError) as error:
        print(f"ngnd: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
