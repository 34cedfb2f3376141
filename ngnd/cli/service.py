"""The ngnd command, which runs the scheduler as a service."""

from __future__ import annotations

import argparse
import gc
import sys

import ngnd
from ngnd.core.problem import RefusedError
from ngnd.core.text import escape_controls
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


def _import_asyncio_without_tls() -> None:
    """Import asyncio without OpenSSL, which it loads if it can.

    That saves 4 MB, a tenth of the benchmark's `memory` row. The daemon's loop must then never be
    asked for TLS. Threads that make HTTPS requests import `ssl` as usual.
    """
    if "ssl" not in sys.modules:
        sys.modules["ssl"] = None  # type: ignore[assignment]  # makes `import ssl` fail
        __import__("asyncio")
        del sys.modules["ssl"]


def main() -> int:
    args = make_parser().parse_args()
    gc.disable()  # until `serve` has tuned it: imports make no garbage
    _import_asyncio_without_tls()
    from ngnd.daemon.serve import serve
    from ngnd.sources.last_good_settings import usable_settings
    from ngnd.sources.settings_file import SettingsError

    try:
        locations = locate(args.root)
        return serve(usable_settings(locations), schedule=not args.on_demand)
    except (RefusedError, OSError) as error:
        print(escape_controls(f"ngnd: {error}"), file=sys.stderr)
        if isinstance(error, SettingsError) and not args.on_demand:
            from ngnd.daemon.start_alert import alert_cannot_start

            alert_cannot_start(locations, error)
        return 1


if __name__ == "__main__":
    sys.exit(main())
