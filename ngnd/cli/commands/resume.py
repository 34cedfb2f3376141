"""ngn resume"""

from __future__ import annotations

import argparse

from ngnd.cli import scheduler
from ngnd.cli.commands.pause import add_target
from ngnd.cli.history import Reader
from ngnd.cli.terminal import add_json_flag, clean, print_json, remark
from ngnd.core.problem import RefusedError
from ngnd.store import queries


def configure(parser: argparse.ArgumentParser) -> None:
    add_target(parser, "end every pause")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    reader = Reader(args.root)
    resumed = scheduler.ask(reader, "resume", task="*" if args.all else args.task)["resumed"]
    if args.json:
        print_json({"resumed": resumed})
    else:
        for key in resumed:
            print(clean(f"resumed {'all tasks' if key == '*' else key}"))
    if not resumed:
        remark("nothing was paused" if args.all else f"{args.task} was not paused")
    elif reader.has_history and "*" in [
        row["task"] for row in queries.pauses(reader.db, reader.now)
    ]:
        everything = reader.command("resume", "--all")
        raise RefusedError(f"{args.task} stays paused, as all tasks are; see: {everything}")
    return 0
