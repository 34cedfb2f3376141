"""ngn explain"""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator

from ngnd.cli import times
from ngnd.cli.defined import Defined, concerns, remark_if_last_good
from ngnd.cli.history import Reader
from ngnd.cli.table import Cell, print_facts, print_heading, print_table, wrap
from ngnd.cli.terminal import add_json_flag, one_line, paint, print_json
from ngnd.core import words
from ngnd.core.definitions.fields import FIELDS
from ngnd.core.locations import SERVICE_DEFINITIONS_DB, SERVICE_USER
from ngnd.store import queries
from ngnd.store.queries import Row

DEFAULT = "default"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("task", metavar="TASK", help="the task's key")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    reader = Reader(args.root)
    defined = Defined(reader)
    task = defined.get(args.task)
    version = None if "shown" in task else queries.version(reader.db, task["version_id"])
    given = queries.definition(version["definition"] if version else task.pop("shown", "{}"))
    fields = {row["field"]: {"value": row["value"], "origin": row["origin"]} for row in given}
    for name, value in _defaults(reader, task, fields).items():
        fields.setdefault(name, {"value": value, "origin": DEFAULT})
    pause = defined.pause_of(task["key"])
    problems = [problem for problem in defined.problems if concerns(problem, task)]
    if args.json:
        errors = [problem._asdict() for problem in problems]
        facts = {"enabled": bool(task["enabled"]), "pause": pause, "errors": errors}
        print_json(task | facts | {"fields": fields})
    else:
        print(paint(one_line(task["key"]), "bold"))
        print_facts(_standing(task, pause, reader.now), indent="  ")
        _print_fields(fields, os.path.dirname(task["file"] or ""))
        defined.remark_if_down()
    remark_if_last_good(task, problems)
    return 0


def _defaults(reader: Reader, task: Row, given: Row) -> dict[str, str]:
    """The defaults that bear on this task, with those that depend on it worked out."""
    values = {name: field.default for name, field in FIELDS.items() if field.default}
    target = given["target"]["value"] if "target" in given else {}
    brief = str(target.get("type")).lower() in ("api", "handler")
    root = reader.locations.root
    values |= {
        "key": task["key"],
        "timeout": "30s" if brief else "24h",
        "user": "whoever starts the scheduler" if root else SERVICE_USER,
        "cwd": root or "the user's home, or /",
    }
    if not root and task["source"] not in (reader.locations.definitions, SERVICE_DEFINITIONS_DB):
        values["user"] = f"the first of its source's users, or {SERVICE_USER}"
    texts = [given[name]["value"] for name in ("command", "condition") if name in given]
    if not any(isinstance(text, str) for text in texts):
        del values["shell"]
    if "command" in given:
        del values["python"]
    return values


def _standing(task: Row, pause: Row | None, now: int) -> Iterator[tuple[str, str]]:
    yield "About", task["description"]
    yield "Defined in", words.place(task)
    yield "Fires", words.schedule(task["schedule"], task["timezone"])
    if not task["enabled"]:
        yield "Next", "never, as it is disabled"
    elif pause:
        yield "Paused", times.pause(pause, now)
    elif task["next_at"]:
        yield "Next", times.moment(task["next_at"], now)
    if task["last_status"]:
        ago = words.relative(task["last_ended_at"], now)
        yield "Last", f"{task['last_status']}, run {task['last_run_id']}, {ago}"
        yield (
            "So far",
            "{successes:,} succeeded, {failures:,} failed, {skips:,} skipped".format_map(task),
        )


def _print_fields(fields: Row, folder: str) -> None:
    print_heading("Set")
    origins = {
        name: field["origin"].removeprefix(f"{folder}/")
        for name, field in fields.items()
        if field["origin"] != DEFAULT
    }
    margin = sum(max(map(len, column), default=0) + 3 for column in (origins, origins.values()))
    rows: list[list[Cell]] = []
    for name, origin in origins.items():
        first, *rest = wrap(words.spell(fields[name]["value"]).rstrip("\n"), margin)
        rows.append([(name, "dim"), first, (origin, "dim")])
        rows += [["", line, ""] for line in rest]
    print_table([], rows, indent="  ")
    print_heading("By default")
    print_facts(
        ((name, field["value"]) for name, field in fields.items() if field["origin"] == DEFAULT),
        indent="  ",
    )
