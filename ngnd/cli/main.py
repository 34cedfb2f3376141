"""The ngn command. To start quickly, it imports only the module of the command that is run."""

from __future__ import annotations

import argparse
import io
import os
import sqlite3
import sys
from collections.abc import Sequence

from ngnd.cli.parsers import COMMANDS, load_command, top_parser
from ngnd.cli.terminal import print_stderr
from ngnd.core.problem import InvalidError, RefusedError
from ngnd.core.suggest import did_you_mean

# The exit codes that a shell gives for SIGINT and SIGPIPE.
EXIT_INTERRUPTED = 130
EXIT_PIPE_CLOSED = 141

# What to do in place of the commands that people expect from systemctl and crontab.
_HINTS = {
    "start": "to run a task now: ngn trigger TASK",
    "stop": "to end a run: ngn kill TASK; to skip its fires: ngn pause TASK",
    "disable": "use ngn pause TASK, or set `enabled: false` in its definition",
    "enable": "use ngn resume TASK, or take `enabled: false` out of its definition",
    "edit": "edit the task's file, which ngn explain TASK names",
    "history": "did you mean runs?",
}


def dispatch(argv: Sequence[str]) -> int:
    top = top_parser()
    top_args = top.parse_args(argv)
    if not top_args.words:
        top.print_help(sys.stderr)
        return 2
    name, *rest = top_args.words
    if name == "help" and rest and rest[0] not in (*COMMANDS, "help", "-h", "--help"):
        from ngnd.cli.manual import show_page

        show_page(rest[0])
        return 0
    if name == "help":
        return dispatch([*rest[:1], "--help"])
    if name not in COMMANDS:
        hint = f"; {_HINTS[name]}" if name in _HINTS else did_you_mean(name, COMMANDS)
        top.error(f"there is no command {name}{hint}")
    module, parser = load_command(name)
    if parser.get_default("after_dashes") is not None and "--" in rest:
        # Split off here, since argparse would also take a later -- out of another program's words.
        dashes = rest.index("--")
        parser.set_defaults(after_dashes=rest[dashes + 1 :])
        del rest[dashes:]
    args, extra = parser.parse_known_args(rest, argparse.Namespace(root=top_args.root))
    if extra:
        flags = [flag for action in parser._actions for flag in action.option_strings]
        hint = did_you_mean(extra[0].partition("=")[0], flags) if extra[0][:1] == "-" else ""
        parser.error(f"did not expect {' '.join(extra)}{hint}")
    return int(module.run(args))


def _run_and_report(argv: Sequence[str]) -> int:
    """Run a command, and turn its refusal into a message."""
    try:
        try:
            return dispatch(argv)
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        raise
    except UnicodeEncodeError:
        print_stderr("ngn: an argument is not valid UTF-8")
    except (RefusedError, InvalidError) as error:
        print_stderr(f"ngn: {error}")
    except sqlite3.Error as error:
        print_stderr(f"ngn: cannot read the database: {error}")
    except OSError as error:
        _discard_unwritten_output()
        where = f"{error.filename}: " if error.filename else ""
        print_stderr(f"ngn: {where}{error.strerror or error}")
    return 1


def _discard_unwritten_output() -> None:
    """If stdout is what failed, the interpreter must not try it again as it exits."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    if "_ARGCOMPLETE" in os.environ:  # set by the scripts of `ngn completion`
        from ngnd.cli.completer import complete

        complete()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run_and_report(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        _discard_unwritten_output()
        return EXIT_PIPE_CLOSED
