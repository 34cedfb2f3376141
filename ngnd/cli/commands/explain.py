"""ngn explain"""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator

from ngnd.api.history import Row, definition_fields
from ngnd.cli import times
from ngnd.cli.context import CommandContext
from ngnd.cli.current_tasks import CurrentTasks, warn_of_rejections
from ngnd.cli.default_user import default_user
from ngnd.cli.table import Cell, print_facts, print_heading, print_table, wrap
from ngnd.cli.terminal import add_json_flag, one_line, print_json, styled_for_stdout
from ngnd.core import words
from ngnd.core.definitions.fields import FIELDS
from ngnd.core.problem import ProblemIndex

DEFAULT_ORIGIN = "default"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("task", metavar="TASK", help="the task's key")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    context = CommandContext(args.root)
    context.refuse_delegate()
    tasks = CurrentTasks(context)
    task = tasks.states.annotate(tasks.get(args.task))
    version = None if "definition" in task else context.history.version(task["version_id"])
    given = definition_fields(version["definition"] if version else task.pop("definition", "{}"))
    fields = {row["field"]: {"value": row["value"], "origin": row["origin"]} for row in given}
    for name, value in _defaults(context, task, version, fields).items():
        fields.setdefault(name, {"value": value, "origin": DEFAULT_ORIGIN})
    pause = tasks.pause_of(task["key"])
    problems = ProblemIndex(tasks.problems).of_task(task["key"], task["file"])
    if args.json:
        errors = [problem._asdict() for problem in problems]
        facts = {"enabled": bool(task["enabled"]), "pause": pause, "errors": errors}
        print_json(task | facts | {"fields": fields})
    else:
        print(styled_for_stdout(one_line(task["key"]), "bold"))
        print_facts(_task_facts(task, pause, context.now), indent="  ")
        _print_fields(fields, os.path.dirname(task["file"] or ""))
        tasks.warn_if_scheduler_down()
    warn_of_rejections(task, problems)
    return 0


def _defaults(
    context: CommandContext, task: Row, version: Row | None, given: Row
) -> dict[str, str]:
    """The defaults that bear on this task, with those that depend on it worked out."""
    values = {name: field.default for name, field in FIELDS.items() if field.default}
    target = given["target"]["value"] if "target" in given else {}
    has_short_timeout = str(target.get("type")).lower() in ("api", "handler")
    root = context.locations.root
    values |= {
        "key": task["key"],
        "timeout": "30s" if has_short_timeout else "24h",
        "user": default_user(context, task, version),
        "cwd": root or "the user's home, or /",
    }
    texts = [given[name]["value"] for name in ("command", "condition") if name in given]
    if not any(isinstance(text, str) for text in texts) and not given.keys() & {"steps", "finally"}:
        del values["shell"]
    if "command" in given or "steps" in given:
        del values["python"]
    return values


def _task_facts(task: Row, pause: Row | None, now: int) -> Iterator[tuple[str, str]]:
    yield "About", task["description"]
    yield "State", task["state"]
    yield "Defined in", words.definition_location(task)
    yield "Fires", words.task_schedule(task)
    if not task["enabled"]:
        yield "Next", "never, as it is disabled"
    elif pause:
        yield "Paused", times.describe_pause(pause, now)
    elif task["next_at"]:
        yield "Next", times.absolute_and_relative(task["next_at"], now)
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
        if field["origin"] != DEFAULT_ORIGIN
    }
    margin = sum(max(map(len, column), default=0) + 3 for column in (origins, origins.values()))
    rows: list[list[Cell]] = []
    for name, origin in origins.items():
        first, *rest = wrap(words.field_value(fields[name]["value"]).rstrip("\n"), margin)
        rows.append([(name, "dim"), first, (origin, "dim")])
        rows += [["", line, ""] for line in rest]
    print_table([], rows, indent="  ")
    print_heading("By default")
    print_facts(
        (
            (name, field["value"])
            for name, field in fields.items()
            if field["origin"] == DEFAULT_ORIGIN
        ),
        indent="  ",
    )
