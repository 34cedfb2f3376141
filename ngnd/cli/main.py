"""The ngn command: finds the one module that a command needs, and imports only that."""

from __future__ import annotations

import argparse
import io
import os
import sqlite3
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import NoReturn

from ngnd import __version__
from ngnd.cli.terminal import clean, columns, remark
from ngnd.core.problem import InvalidError, RefusedError
from ngnd.core.suggest import did_you_mean

# Heading, then command: (module, summary). A module has configure(parser) and run(args).
GROUPS = {
    "See what happened": {
        "status": ("status", "say whether all is well, and if not, why"),
        "runs": ("runs", "list runs, newest first"),
        "show": ("show", "show all that is known about one run"),
        "logs": ("logs", "print the output of a run, or of a task's latest run"),
        "sql": ("sql", "query the history, or any SQLite file"),
        "ui": ("ui", "serve the dashboard"),
        "metrics": ("metrics", "print metrics for Prometheus"),
    },
    "Look at tasks": {
        "list": ("list_tasks", "list tasks"),
        "explain": ("explain", "show a task's values, and where each comes from"),
        "next": ("next_fires", "list coming fires"),
        "check": ("check", "validate definitions without running anything"),
    },
    "Steer the scheduler": {
        "trigger": ("trigger", "run a task now"),
        "kill": ("kill", "end a run, or all runs of a task"),
        "pause": ("pause", "hold back the fires of a task, or of all"),
        "resume": ("resume", "end a pause"),
        "reload": ("reload", "read the settings and all sources again"),
    },
    "Work in a project": {
        "init": ("init", "make a project: ngn.yaml and tasks/"),
        "add": ("add", "write a new task from a template"),
        "run": ("run", "schedule the project's tasks until Ctrl-C"),
        "run:once": ("run_once", "run the matching tasks once, now"),
        "run:single": ("run_single", "schedule one file, and record nothing"),
    },
    "Set up": {
        "import-crontab": ("import_crontab", "turn a crontab into definitions"),
        "doctor": ("doctor", "say what this host can enforce, and how to mend it"),
        "notify-test": ("notify_test", "send a trial alert to a channel"),
        "schema": ("schema", "print the JSON Schema of definitions, for editors"),
        "completion": ("completion", "print a completion script for bash, zsh or fish"),
    },
}
COMMANDS = {name: entry for group in GROUPS.values() for name, entry in group.items()}
ROOT_HELP = "the project's folder (default: here if it has an ngn.yaml, else the service)"

INTERRUPTED, PIPE_CLOSED = 130, 141  # what a shell reports for SIGINT and SIGPIPE


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str, usage: str | None = None) -> None:
        super().__init__(
            prog,
            usage,
            description,
            allow_abbrev=False,
            # Given a width, argparse does not import shutil and the compressors with it.
            formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(
                prog, width=min(columns() or 80, 100) - 1
            ),
        )
        self.add_argument("--root", metavar="DIR", help=ROOT_HELP)

    def format_help(self) -> str:
        more = self.get_default("more_help")  # for what is too costly to work out at each start
        return super().format_help() + (f"\n{more()}\n" if more else "")

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {clean(message)}\nSee: {self.prog} --help\n")


def load(name: str) -> tuple[ModuleType, Parser]:
    """A command's module, and its parser."""
    module_name, summary = COMMANDS[name]
    module = import_module(f"ngnd.cli.commands.{module_name}")
    parser = Parser(f"ngn {name}", f"{summary[0].upper()}{summary[1:]}.")
    module.configure(parser)
    parser.set_defaults(misuse=parser.error)
    return module, parser


def top_parser() -> Parser:
    lines = ["Run scheduled jobs, each in its own scope, and see what they did."]
    for heading, group in GROUPS.items():
        lines += ["", f"{heading}:", *(f"  {name:<16}{text}" for name, (_, text) in group.items())]
    parser = Parser("ngn", "\n".join(lines), "ngn [--root DIR] COMMAND [ARGUMENT ...]")
    parser.epilog = "For more: ngn COMMAND --help, man ngn"
    parser.add_argument("--version", action="version", version=f"ngn {__version__}")
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def dispatch(argv: Sequence[str]) -> int:
    top = top_parser()
    outer = top.parse_args(argv)
    if not outer.words:
        top.print_help(sys.stderr)
        return 2
    name, *rest = outer.words
    if name == "help":
        return dispatch([*rest[:1], "--help"])
    if name not in COMMANDS:
        top.error(f"there is no command {name}{did_you_mean(name, COMMANDS)}")
    module, parser = load(name)
    args, extra = parser.parse_known_args(rest, argparse.Namespace(root=outer.root))
    if extra:
        flags = [flag for action in parser._actions for flag in action.option_strings]
        hint = did_you_mean(extra[0].partition("=")[0], flags) if extra[0][:1] == "-" else ""
        parser.error(f"did not expect {' '.join(extra)}{hint}")
    return int(module.run(args))


def report(argv: Sequence[str]) -> int:
    """Run a command, and turn its refusal into a message."""
    try:
        try:
            return dispatch(argv)
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        raise
    except UnicodeEncodeError:
        remark("ngn: an argument is not valid UTF-8")
    except (RefusedError, InvalidError) as error:
        remark(f"ngn: {error}")
    except sqlite3.Error as error:
        remark(f"ngn: cannot read the database: {error}")
    except OSError as error:
        _drop_output()
        where = f"{error.filename}: " if error.filename else ""
        remark(f"ngn: {where}{error.strerror or error}")
    return 1


def _drop_output() -> None:
    """If stdout is what failed, the interpreter must not try it again as it exits."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return report(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        _drop_output()
        return PIPE_CLOSED
