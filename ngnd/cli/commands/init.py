"""ngn init"""

from __future__ import annotations

import argparse
import json
import os
from pathlib import Path

from ngnd.cli import arguments
from ngnd.cli.context import CommandContext
from ngnd.cli.terminal import escape_controls, print_stderr
from ngnd.core.locations import Locations, project
from ngnd.core.problem import RefusedError
from ngnd.sources.settings_file import load_settings

_SETTINGS_HEADER = "# This folder is an ngn project. Every setting is optional: ngn help ngn.yaml\n"
# Setting: (what it is for, its default)
SETTINGS = {
    "db_path": ("The history of runs.", "ngn.sqlite"),
    "match": ("Which files hold tasks.", '["tasks/**"]'),
    "env_file": ("Variables for every task.", ".env"),
    "port": ("Where the dashboard's live editor reaches ngn run, on loopback.", "4545"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--db", metavar="FILE", help="the history's file (default: ngn.sqlite)")
    parser.add_argument(
        "--port",
        type=arguments.whole_number,
        metavar="N",
        help="the live editor's port (default: 4545)",
    )
    parser.add_argument(
        "--match", action="append", metavar="GLOB", help="which files hold tasks; may be repeated"
    )
    parser.add_argument(
        "--env-file", metavar="FILE", help="a file of variables for every task (default: .env)"
    )


def run(args: argparse.Namespace) -> int:
    root = os.path.abspath(args.root or ".")
    locations = project(root)
    given = {"db_path": args.db, "match": args.match, "env_file": args.env_file, "port": args.port}
    given = {name: value for name, value in given.items() if value is not None}
    os.makedirs(root, 0o755, exist_ok=True)
    if not os.path.lexists(locations.settings):
        _write_settings(locations, given)
    elif given:
        raise RefusedError(
            f"{locations.settings} already exists; edit it to change {', '.join(given)}"
        )
    else:
        print_stderr(f"{locations.settings} already exists, and was not changed")
    settings = load_settings(locations)
    folders = [source.location for source in settings.sources if source.type == "folder"]
    for folder in (locations.definitions, *folders):
        if not os.path.isdir(folder):
            os.mkdir(folder, 0o755)
            _announce("created", folder, "/")
    if args.env_file and (file := settings.env_file) and not os.path.lexists(file):
        os.makedirs(os.path.dirname(file), 0o755, exist_ok=True)
        Path(file).touch(0o600)
        _announce("created", file)
    _update_gitignore(root, settings.db_path, settings.env_file or "")
    context = CommandContext(args.root)
    print_stderr(f"\nAdd a task:   {context.command('add', 'hello')}")
    print_stderr(f"Schedule it:  {context.command('run')}")
    return 0


def _announce(verb: str, path: str, suffix: str = "") -> None:
    print(escape_controls(f"{verb} {os.path.relpath(path)}{suffix}"))


def _write_settings(locations: Locations, given: dict[str, object]) -> None:
    text = _SETTINGS_HEADER
    for name, (purpose, default) in SETTINGS.items():
        value = json.dumps(given.get(name), ensure_ascii=False)  # JSON is YAML
        line = f"{name}: {value}" if name in given else f"#{name}: {default}"
        text += f"\n# {purpose}\n{line}\n"
    write_new(locations.settings, text)
    try:
        load_settings(locations)
    except RefusedError:
        os.unlink(locations.settings)
        raise
    _announce("created", locations.settings)


def write_new(path: str, text: str) -> None:
    """Write a file that only its owner can change, whatever the umask, and never over another."""
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o644)) as file:
        file.write(os.fsencode(text))


def _update_gitignore(root: str, history: str, env_file: str) -> None:
    wanted = [".ngn/", "*.sqlite", "*.sqlite-*", "*.db", "*.db-*", "__pycache__/"]
    for path, tail in ((history, "*"), (env_file, "")):
        if path.startswith(f"{root}/") and not path.endswith((".sqlite", ".db")):
            wanted.append(path.removeprefix(root) + tail)
    file = Path(root, ".gitignore")
    old = file.read_bytes() if file.exists() else b""
    missing = [line for line in map(os.fsencode, wanted) if line not in old.splitlines()]
    if missing:
        lines = [b"# ngn: state, databases and secrets", *missing, b""]
        if old:
            lines.insert(0, b"")  # also ends a last line that has no newline
        with file.open("ab") as stream:
            stream.write(b"\n".join(lines))
        _announce("added to" if old else "created", str(file))
