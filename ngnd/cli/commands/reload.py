"""ngn reload"""

from __future__ import annotations

import argparse

from ngnd.cli import scheduler
from ngnd.cli.history import Reader
from ngnd.cli.terminal import add_json_flag, print_json, remark
from ngnd.core import words
from ngnd.core.problem import Problem


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Returns once all is applied, and exits 1 if anything was rejected."
    parser.add_argument(
        "--allow-empty", action="store_true", help="confirm that a source is meant to be empty"
    )
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    reply = scheduler.ask(Reader(args.root), "reload", allow_empty=args.allow_empty)
    problems = [Problem(*fields) for fields in reply["problems"]]
    if args.json:
        print_json({"tasks": reply["tasks"], "errors": [each._asdict() for each in problems]})
    else:
        for problem in problems:
            remark(str(problem))
        errors = f", {words.count(len(problems), 'error')}" if problems else ""
        print(f"reloaded: {words.count(reply['tasks'], 'task')}{errors}")
    return 1 if problems else 0
