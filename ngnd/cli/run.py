"""ngn run"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ngnd.cli.history import Reader
from ngnd.cli.terminal import remark

if TYPE_CHECKING:
    from ngnd.core.settings import Settings
    from ngnd.core.task import Task
    from ngnd.store.queries import Row

EXECUTORS = {
    "scope": "each run gets a systemd scope",
    "process": "runs are plain processes, with no systemd scope",
}
STOPPING = "Ctrl-C waits for runs to end, and a second one kills them."


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = STOPPING
    parser.add_argument(
        "--match", metavar="GLOB", help="schedule only the tasks whose key or file matches"
    )


def run(args: argparse.Namespace) -> int:
    from ngnd.sources.settings_file import load_settings

    reader = Reader(args.root)
    root = reader.require_project()
    which = f"the tasks that match {args.match}" if args.match else "the tasks"
    return foreground(
        load_settings(reader.place),
        f"Scheduling {which} in {root}",
        schedule=args.match or True,
        ui=reader.command("ui", "--live"),
    )


def foreground(
    settings: Settings,
    headline: str,
    *,
    schedule: str | bool = True,
    extra: Sequence[Task] = (),
    ui: str | None = None,
) -> int:
    """Be the scheduler until stopped. An `extra` task is not recorded, so its output is shown."""
    from ngnd.cli.live_lines import LiveLines
    from ngnd.daemon.serve import serve

    lines = LiveLines(all_output=bool(extra))

    def greet(info: Row) -> None:
        remark(headline)
        remark(f"Executor: {info['executor']} ({EXECUTORS[info['executor']]})")
        if ui and info.get("live_url"):
            remark(f"Dashboard: {ui} {info['live_url']}")
        remark(f"{STOPPING}\n")
        lines.begin()

    try:
        return serve(settings, schedule=schedule, extra=extra, listeners=[lines], on_ready=greet)
    finally:
        lines.close()
