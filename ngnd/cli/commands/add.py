"""ngn add"""

from __future__ import annotations

import argparse
import os

from ngnd.cli.commands.init import write_new
from ngnd.cli.context import CommandContext
from ngnd.cli.terminal import escape_controls, print_stderr
from ngnd.core.definitions.keys import check_key
from ngnd.core.definitions.values import line
from ngnd.core.problem import RefusedError

_PYTHON_TEMPLATE = """\
# Hooks, queues, locks and the rest of ctx: ngn help tasks

timing = "* * * * *"  # minute, hour, day, month, weekday, in UTC; a sixth field in front is seconds
ngn = {"timeout": "5m"}  # any other field of ngn.d(5)


def task(ctx):
    runs = int(ctx.kv.get("runs") or 0) + 1
    ctx.kv.set("runs", str(runs))
    ctx.log.info(f"hello from run number {runs}")
    return {"runs": runs}  # kept with the run
"""
_YAML_TEMPLATE = """\
# All fields: ngn help ngn.d

schedule: "* * * * *"  # minute, hour, day, month, weekday; a sixth field in front is seconds
command: echo "hello from $NGN_TASK"
timeout: 5m
#timezone: Europe/Berlin
#limits: {memory: 512M}
#retry: 2
"""
TEMPLATES = {".py": _PYTHON_TEMPLATE, ".yaml": _YAML_TEMPLATE, ".yml": _YAML_TEMPLATE}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name",
        metavar="NAME",
        help="a file below tasks/: NAME or NAME.py for Python, NAME.yaml for a command",
    )


def run(args: argparse.Namespace) -> int:
    context = CommandContext(args.root)
    context.require_project()
    key, extension = _key_and_extension(args.name)
    stem = os.path.join(context.locations.definitions, key)
    for taken in (stem + other for other in TEMPLATES):
        if os.path.lexists(taken):
            raise RefusedError(f"{os.path.relpath(taken)} already exists; choose another name")
    os.makedirs(os.path.dirname(stem), 0o755, exist_ok=True)
    write_new(stem + extension, TEMPLATES[extension])
    print(escape_controls(f"created {os.path.relpath(stem + extension)}"))
    print_stderr(f"Try it: {context.command('run:once', key)}")
    return 0


def _key_and_extension(name: str) -> tuple[str, str]:
    """The task's key, and its file's extension."""
    key, extension = os.path.splitext(os.path.normpath(name).removeprefix("tasks/"))
    if extension.lower() in (".ts", ".js", ".sh", ".json", ".toml"):
        raise RefusedError(f"a task file is .py or .yaml; write {key}.py or {key}.yaml")
    if extension.lower() not in TEMPLATES:
        key, extension = key + extension, ".py"
    if os.path.isabs(key) or ".." in key.split("/"):
        raise RefusedError(f"{name} is not below tasks/; give a name such as reports/daily")
    if any(part.startswith((".", "_")) for part in key.split("/")):
        raise RefusedError(f"{name} would be ignored, because its name starts with . or _")
    return check_key(line(key)), extension.lower()
