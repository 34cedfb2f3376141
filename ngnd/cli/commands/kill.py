"""ngn kill"""

from __future__ import annotations

import argparse
import contextlib
import os

from ngnd.cli import scheduler
from ngnd.cli.history import Reader, run_id
from ngnd.cli.terminal import add_json_flag, clean, print_json
from ngnd.core.problem import RefusedError
from ngnd.store import queries
from ngnd.system import control


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Its processes get TERM, then KILL after kill_after. Returns once they are gone."
    )
    parser.add_argument("which", metavar="TASK|RUN", help="a run's id, or a task for all its runs")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    reader = Reader(args.root)
    number = run_id(args.which)
    if number is None:
        killed, elsewhere = _kill_task(reader, args.which)
    else:
        killed, elsewhere = scheduler.ask(reader, "kill", run=number)["killed"], []
    if args.json:
        print_json({"killed": killed, "elsewhere": elsewhere})
    else:
        for line in [*(_told(reader, each) for each in killed), *elsewhere]:
            print(clean(line))
    if killed or elsewhere:
        return 0
    if number is not None:
        raise RefusedError(f"run {number} is already over: {reader.run(number)['status']}")
    raise RefusedError(f"{args.which} is not running")


def _told(reader: Reader, number: int) -> str:
    with contextlib.suppress(RefusedError):  # the history may be in trouble; the kill still counts
        if run := queries.run(reader.db, number):
            return f"ended run {number} of {run['task']}"
    return f"ended run {number}"


def _kill_task(reader: Reader, task: str) -> tuple[list[int], list[str]]:
    """The runs that were ended here, and a sentence for each on another host."""
    settings = None
    if os.path.exists(reader.locations.settings):
        from ngnd.sources.settings_file import load_settings

        with contextlib.suppress(RefusedError):  # a bad edit must not stand in the way of a kill
            settings = load_settings(reader.locations, only="coordinator")
    if not (settings and settings.coordinator):
        return scheduler.ask(reader, "kill", task=task)["killed"], []
    from ngnd.cli import fleet

    killed = []
    with contextlib.suppress(control.DaemonDownError):
        killed = control.ask(reader.locations.socket, {"op": "kill", "task": task})["killed"]
    return killed, fleet.kill(settings, task)
