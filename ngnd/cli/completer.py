"""Answers a shell's request for completions, through argcomplete and the commands' own parsers."""

from __future__ import annotations

import argparse
import glob
import os
import sqlite3
from typing import Any
from zoneinfo import available_timezones

import argcomplete

from ngnd.cli import parsers
from ngnd.cli.context import CommandContext
from ngnd.core.problem import RefusedError


def complete() -> None:
    """Write the completions for the line in the environment, and exit the process."""
    line = os.environ["COMP_LINE"]
    words = argcomplete.split_line(line, int(os.environ["COMP_POINT"]))[3]
    root = _root_option(words)

    def values(prefix: str, action: argparse.Action, **_: Any) -> list[str]:
        """The choices for an argument, going by its metavar."""
        kinds = set(str(action.metavar).split("|"))
        if kinds & {"TASK", "PATTERN"}:
            choices = _task_keys(root)
        elif "ZONE" in kinds:
            choices = sorted(available_timezones())
        elif kinds & {"FILE", "PATH", "DIR"}:
            choices = _paths(prefix, folders_only="DIR" in kinds)
        else:
            choices = []
        return [choice for choice in choices if choice.isprintable()]

    argcomplete.autocomplete(
        _parser_for(words), always_complete_options=False, default_completer=values
    )


def _parser_for(words: list[str]) -> argparse.ArgumentParser:
    """A parser with every command, and with the arguments of those that are on the line."""
    parser = argparse.ArgumentParser("ngn")
    parser.add_argument("--root", metavar="DIR", help=parsers.ROOT_HELP)
    parser.add_argument("--version", action="store_true", help="print the version")
    subparsers = parser.add_subparsers()
    for name, (_, summary) in parsers.COMMANDS.items():
        parents = [parsers.load_command(name)[1]] if name in words else []
        subparsers.add_parser(name, help=summary, parents=parents, add_help=False)
    return parser


def _root_option(words: list[str]) -> str | None:
    """Read apart, as argcomplete drops a command's options while its line is incomplete."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--root", nargs="?", type=os.path.expanduser)
    root: str | None = parser.parse_known_args(words)[0].root
    return root


def _paths(prefix: str, *, folders_only: bool) -> list[str]:
    """Not argcomplete's FilesCompleter, whose version 2 pastes the prefix into a shell command."""
    paths = []
    for path in glob.glob(glob.escape(prefix) + "*"):
        if os.path.isdir(path):
            paths.append(path + "/")
        elif not folders_only:
            paths.append(path)
    return paths


def _task_keys(root: str | None) -> list[str]:
    """From the history, as reading the sources could leave the shell waiting on a server."""
    try:
        return CommandContext(root).history.task_keys()
    except (RefusedError, sqlite3.Error):
        return []
