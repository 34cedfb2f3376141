"""The list of commands, and their argument parsers."""

from __future__ import annotations

import argparse
from importlib import import_module
from types import ModuleType
from typing import NoReturn

from ngnd import __version__
from ngnd.cli.terminal import columns, escape_controls

# Heading, then command: (module, summary). A module has configure(parser) and run(args).
GROUPS = {
    "See what happened": {
        "status": ("status", "show the scheduler's health, and the cause of each fault"),
        "runs": ("runs", "list runs, newest first"),
        "show": ("show", "show the details of one run"),
        "logs": ("logs", "print the output of a run, or of a task's latest run"),
        "events": ("events", "list who did what, and each change to a definition"),
        "sql": ("sql", "query the history, or any SQLite file"),
        "ui": ("ui", "serve the dashboard"),
        "metrics": ("metrics", "print metrics for Prometheus"),
    },
    "Look at tasks": {
        "list": ("list_tasks", "list tasks"),
        "explain": ("explain", "show a task's values, and where each comes from"),
        "next": ("next_fires", "list the next fires"),
        "shell": ("shell", "open a shell, or run a command, as a task's job would run"),
        "check": ("check", "validate definitions without running anything"),
    },
    "Control the scheduler": {
        "trigger": ("trigger", "run a task now"),
        "rerun": ("rerun", "repeat a run, for its time and with its parameters"),
        "backfill": ("backfill", "run a task for each of its fires in a past period"),
        "kill": ("kill", "end a run, or all runs of a task"),
        "pause": ("pause", "skip the fires of a task, or of all tasks"),
        "resume": ("resume", "end a pause"),
        "ack": ("ack", "acknowledge a task's fault, so that status ignores it"),
        "queue": ("queue", "list job queues, and show, retry or prune their jobs"),
        "reload": ("reload", "read the settings and all sources again"),
    },
    "Work in a project": {
        "init": ("init", "create a project: ngn.yaml and tasks/"),
        "add": ("add", "write a new task from a template"),
        "run": ("run", "schedule the project's tasks until Ctrl-C"),
        "run:once": ("run_once", "run the matching tasks once, now"),
        "run:single": ("run_single", "schedule one file, and record nothing"),
    },
    "Set up": {
        "import-crontab": ("import_crontab", "turn a crontab into definitions"),
        "import-timer": ("import_timer", "turn systemd timers into definitions"),
        "backup": ("backup", "copy the history and the scheduler's state to a folder"),
        "doctor": ("doctor", "check what this host can enforce, and suggest fixes"),
        "notify-test": ("notify_test", "send a test alert to a channel"),
        "schema": ("schema", "print the JSON Schema of definitions, for editors"),
        "completion": ("completion", "print a completion script for bash, zsh or fish"),
    },
}
COMMANDS = {name: entry for group in GROUPS.values() for name, entry in group.items()}
ROOT_HELP = (
    "the project's folder (default: the current folder if it has an ngn.yaml, or else the service)"
)


class CommandParser(argparse.ArgumentParser):
    """An argument parser with `--root`, and with short errors that point to `--help`."""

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
        text = super().format_help()
        # A command may set `more_help` to a function, for help that is slow to work out.
        if more_help := self.get_default("more_help"):
            text += f"\n{more_help()}\n"
        return text

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {escape_controls(message)}\nSee: {self.prog} --help\n")


def load_command(name: str) -> tuple[ModuleType, CommandParser]:
    """Import a command's module, and return it with its parser."""
    module_name, summary = COMMANDS[name]
    module = import_module(f"ngnd.cli.commands.{module_name}")
    parser = CommandParser(f"ngn {name}", f"{summary[0].upper()}{summary[1:]}.")
    module.configure(parser)
    parser.set_defaults(misuse=parser.error)
    return module, parser


def top_parser() -> CommandParser:
    """Parses the options before the command, and leaves the rest in `words`."""
    lines = ["Run scheduled jobs, each in its own scope, and see what they did."]
    for heading, group in GROUPS.items():
        lines += ["", f"{heading}:"]
        lines += [f"  {name:<16}{summary}" for name, (_, summary) in group.items()]
    parser = CommandParser("ngn", "\n".join(lines), "ngn [--root DIR] COMMAND [ARGUMENT ...]")
    parser.epilog = "For more: ngn COMMAND --help, ngn help ngn, ngn help TOPIC (such as tasks)"
    parser.add_argument("--version", action="version", version=f"ngn {__version__}")
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser
