"""ngn show"""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator

from ngnd.api.chains import whole_chain
from ngnd.api.history import Row, field_values
from ngnd.api.log_rows import whole_lines
from ngnd.cli import output, times
from ngnd.cli.commands.runs import print_runs
from ngnd.cli.context import CommandContext, is_remote
from ngnd.cli.default_user import default_user
from ngnd.cli.step_table import print_steps
from ngnd.cli.table import Cell, print_facts, print_heading, print_table
from ngnd.cli.terminal import (
    STATUS_STYLES,
    add_json_flag,
    cut,
    one_line,
    print_json,
    print_stderr,
    styled_for_stdout,
)
from ngnd.core import words
from ngnd.core.problem import RefusedError
from ngnd.core.units import format_size

TAIL_LINES = 15
MAX_TIMING_ROWS = 10
MAX_TEXT_CHARS = 1000  # of a result, or of a line


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "task_or_run", metavar="RUN|TASK", help="a run's id, or a task's key for its latest run"
    )
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    context = CommandContext(args.root)
    found = context.find_run(args.task_or_run)
    if found is None:
        raise RefusedError(f"{args.task_or_run} has not run yet")
    if is_remote(found):
        _show_remote(context, found, as_json=args.json)
        return 0
    history = context.history
    attempts, timings = history.attempts(found), history.timings(found["id"])
    tail = history.log_tail(found["id"], TAIL_LINES)
    steps = history.steps(found["id"])
    chain = whole_chain(history, found)
    if args.json:
        parts = {"attempts": attempts, "steps": steps, "chain": chain, "timings": timings}
        version = history.version(found["version_id"])
        print_json(found | parts | {"user": version and version["user"], "logs": tail})
        return 0
    _print_title(found)
    print_facts([*_run_facts(found, context.now), *_task_facts(context, found)], indent="  ")
    if steps:
        print_steps(steps, context.now)
    if len(attempts) > 1:
        print_heading("Attempts")
        print_runs(attempts, context.now, indent="  ")
    if chain:
        _print_chain(chain, context.now)
    if timings:
        _print_timings(timings)
    if tail:
        _print_tail(context, found, tail)
    output.hint_about_defaults(history, found)
    return 0


def _print_title(run: Row) -> None:
    title = one_line(f"Run {output.run_name(run)} of {run['task']}:")
    status_text = styled_for_stdout(words.run_status(run), STATUS_STYLES.get(run["status"]))
    print(styled_for_stdout(title, "bold"), status_text)


def _show_remote(context: CommandContext, run: Row, *, as_json: bool) -> None:
    """The coordinator has a run's outcome and the end of its output. Its host has the rest."""
    from ngnd.api.fleet_view import log_rows

    tail = log_rows(run, TAIL_LINES)
    if as_json:
        parts: Row = {"attempts": [], "steps": [], "chain": [], "timings": []}
        print_json(run | parts | {"user": None, "logs": tail})
        return
    _print_title(run)
    attempt = ("Attempt", str(run["attempt"]) if run["attempt"] > 1 else "")
    print_facts([*_run_facts(run, context.now), attempt], indent="  ")
    if tail:
        print_heading("End of the output")
        output.print_rows(tail, indent="  ")
    if run["started_at"]:
        print_stderr(one_line(f"Full details, on {run['host']}: ngn show {run['id']}"))


def _run_facts(run: Row, now: int) -> Iterator[tuple[str, str]]:
    """What happened, from the run's own row."""
    yield "Why", words.run_explanation(run)
    cause = "" if run["trigger"] == "schedule" else f", trigger: {run['trigger']}"
    yield "Scheduled", times.absolute_and_relative(run["scheduled_for"], now) + cause
    if run["for_time"] and times.local(run["for_time"]) != times.local(run["scheduled_for"]):
        yield "For", times.absolute_and_relative(run["for_time"], now)
    params = json.loads(run["params"] or "{}")
    yield "File", run["file"] or ""
    yield "Parameters", "\n".join(f"{name}={value}" for name, value in params.items())
    if run["side_run"]:
        yield "Side run", "for another time or with other parameters, so it changes no state"
    if run["started_at"] is not None:
        delay = words.short_duration(run["started_at"] - (run["due_at"] or run["scheduled_for"]))
        yield "Started", f"{times.local(run['started_at'])}, {delay} after it was due"
        if run["ended_at"] is None:
            yield "Running for", words.run_duration(run, now)
        else:
            took = words.short_duration(run["ended_at"] - run["started_at"])
            yield "Ended", f"{times.local(run['ended_at'])}, after {took}"
    if run["signal"]:
        from signal import Signals

        names = {member.value: f" ({member.name})" for member in Signals}
        yield "Signal", f"{run['signal']}{names.get(run['signal'], '')}"
    if run["exit_code"] is not None:
        yield "Exit code", str(run["exit_code"])
    used = [f"{words.short_duration(run['cpu_ms'])} of CPU"] if run["cpu_ms"] is not None else []
    if run["memory_peak"]:
        used.append(f"{format_size(run['memory_peak'])} of memory at its peak")
    yield "Used", ", ".join(used)
    result = run["result"] or ""
    more = "… (--json has the whole result)" if len(result) > MAX_TEXT_CHARS else ""
    yield "Result", result[:MAX_TEXT_CHARS] + more
    executor = run["executor"] and f"{run['executor']} executor"
    yield "Where", ", ".join(filter(None, [run["host"], run["unit"] or executor]))


def _task_facts(context: CommandContext, run: Row) -> Iterator[tuple[str, str]]:
    """The run's definition, and the task's last success."""
    history = context.history
    task = history.task(run["task"])
    if version := history.version(run["version_id"]):
        fields = field_values(version)
        if task:
            fields["user"] = "\n".join(_user_lines(context, task, version))
        for name in ("command", "target", "user", "cwd", "timeout", "limits"):
            if name in fields:
                yield name.capitalize(), words.field_value(fields[name])
    if task and task["file"]:
        changed = version and task["version_id"] != version["id"]
        note = " (changed since)" if changed else ""
        yield (
            "Defined in",
            words.definition_location(task) + (note if task["defined"] else " (since removed)"),
        )
    if run["status"] == "failure":
        for success in history.runs(task=run["task"], status="success", before=run["id"], limit=1):
            other = (
                ", with another definition" if success["version_id"] != run["version_id"] else ""
            )
            ago = words.relative(success["ended_at"], context.now)
            yield "Last success", f"run {success['id']}, {ago}{other}"


def _user_lines(context: CommandContext, task: Row, version: Row) -> Iterator[str]:
    """The run's account and how it was chosen, then each step that has another."""
    fields = field_values(version)
    if "user" not in fields:
        yield f"{default_user(context, task, version)} (the default)"
    elif version["user"] in (None, str(fields["user"])):
        yield str(fields["user"])
    else:  # it was written as `private`, or as a number
        yield f"{version['user']} ({fields['user']})"
    for step in (*fields.get("steps", ()), fields.get("finally")):
        if isinstance(step, dict) and step.get("user"):
            yield f"{step['user']} for the step {step.get('name', 'finally')}"


def _print_chain(chain: list[Row], now: int) -> None:
    print_heading("Chain")
    rows: list[list[Cell]] = [
        [
            str(run["id"]),
            run["task"],
            (words.run_status(run), STATUS_STYLES.get(run["status"])),
            words.run_duration(run, now),
            ", ".join(map(str, run["after"])),
            words.run_explanation(run),
        ]
        for run in chain
    ]
    header = ["RUN", "TASK", "STATUS", "TOOK", "AFTER", "WHY"]
    print_table(header, rows, right=(0, 3), squeeze=(5, 4, 1), indent="  ")


def _print_timings(timings: list[Row]) -> None:
    by_label: dict[str, list[float]] = {}
    for timing in timings:
        by_label.setdefault(timing["label"], []).append(timing["duration_ms"])
    slowest = sorted(by_label.items(), key=lambda item: -sum(item[1]))[:MAX_TIMING_ROWS]
    print_heading("Timings" if len(slowest) == len(by_label) else "Longest timings")
    rows = [
        [label, words.short_duration(sum(spans)), f"{len(spans):,} times" if len(spans) > 1 else ""]
        for label, spans in slowest
    ]
    print_table([], rows, right=(1,), squeeze=(0,), indent="  ")


def _print_tail(context: CommandContext, run: Row, tail: list[Row]) -> None:
    def shortened(text: str) -> str:
        return "\n".join(cut(line, MAX_TEXT_CHARS) for line in text.split("\n"))

    is_complete = context.history.logs(run["id"], limit=1) == tail[:1]
    print_heading("Output" if is_complete else "End of the output")
    output.print_rows(
        (row | {"value": shortened(row["value"])} for row in whole_lines(tail)), indent="  "
    )
    if not is_complete:
        print_stderr(f"\nFull output: {context.command('logs', run['id'])}")
