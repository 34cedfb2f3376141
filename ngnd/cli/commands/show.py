"""ngn show"""

from __future__ import annotations

import argparse
from collections.abc import Iterator

from ngnd.cli import output, times
from ngnd.cli.commands.runs import print_runs
from ngnd.cli.history import Reader
from ngnd.cli.table import print_facts, print_heading, print_table
from ngnd.cli.terminal import STATUS_STYLES, add_json_flag, cut, one_line, paint, print_json, remark
from ngnd.core import words
from ngnd.core.problem import RefusedError
from ngnd.core.units import format_size
from ngnd.store import queries
from ngnd.store.queries import Row

TAIL = 15  # lines of output
MOST_TIMINGS = 10
LONGEST = 1000  # characters of a result, or of a line


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("which", metavar="RUN|TASK", help="a run's id, or a task for its latest")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    reader = Reader(args.root)
    found = reader.find_run(args.which)
    if found is None:
        raise RefusedError(f"{args.which} has not run yet")
    db = reader.db
    attempts, timings = queries.attempts(db, found), queries.timings(db, found["id"])
    tail = queries.log_tail(db, found["id"], TAIL)
    if args.json:
        print_json(found | {"attempts": attempts, "timings": timings, "logs": tail})
        return 0
    verdict = paint(words.verdict(found), STATUS_STYLES.get(found["status"]))
    print(paint(one_line(f"Run {found['id']} of {found['task']}:"), "bold"), verdict)
    print_facts([*_course(found, reader.now), *_context(reader, found)], indent="  ")
    if len(attempts) > 1:
        print_heading("Attempts")
        print_runs(attempts, reader.now, indent="  ")
    if timings:
        _print_timings(timings)
    if tail:
        _print_tail(reader, found, tail)
    output.remark_on_defaults(db, found)
    return 0


def _course(run: Row, now: int) -> Iterator[tuple[str, str]]:
    """What happened, from the run's own row."""
    yield "Why", words.why(run)
    cause = "" if run["trigger"] == "schedule" else f", trigger: {run['trigger']}"
    yield "Scheduled", times.moment(run["scheduled_for"], now) + cause
    if run["started_at"] is not None:
        delay = words.span(run["started_at"] - (run["due_at"] or run["scheduled_for"]))
        yield "Started", f"{times.local(run['started_at'])}, {delay} after it was due"
        if run["ended_at"] is None:
            yield "Running for", words.took(run, now)
        else:
            took = words.span(run["ended_at"] - run["started_at"])
            yield "Ended", f"{times.local(run['ended_at'])}, after {took}"
    if run["signal"]:
        from signal import Signals

        names = {member.value: f" ({member.name})" for member in Signals}
        yield "Signal", f"{run['signal']}{names.get(run['signal'], '')}"
    if run["exit_code"] is not None:
        yield "Exit code", str(run["exit_code"])
    used = [f"{words.span(run['cpu_ms'])} of CPU"] if run["cpu_ms"] is not None else []
    if run["memory_peak"]:
        used.append(f"{format_size(run['memory_peak'])} of memory at its peak")
    yield "Used", ", ".join(used)
    result = run["result"] or ""
    more = "… (--json has it all)" if len(result) > LONGEST else ""
    yield "Result", result[:LONGEST] + more
    executor = run["executor"] and f"{run['executor']} executor"
    yield "Where", ", ".join(filter(None, [run["host"], run["unit"] or executor]))


def _context(reader: Reader, run: Row) -> Iterator[tuple[str, str]]:
    """What else bears on it: its definition, and how the task did before."""
    db = reader.db
    if version := queries.version(db, run["version_id"]):
        fields = {row["field"]: row["value"] for row in queries.definition(version["definition"])}
        for name in ("command", "target", "user", "cwd", "timeout", "limits"):
            if name in fields:
                yield name.capitalize(), words.spell(fields[name])
    if (task := queries.task(db, run["task"])) and task["file"]:
        changed = version and task["version_id"] != version["id"]
        note = " (changed since)" if changed else ""
        yield (
            "Defined in",
            words.place(task) + (note if task["defined"] else " (since removed)"),
        )
    if run["status"] == "failure":
        for good in queries.runs(db, task=run["task"], status="success", before=run["id"], limit=1):
            other = ", with another definition" if good["version_id"] != run["version_id"] else ""
            ago = words.relative(good["ended_at"], reader.now)
            yield "Last success", f"run {good['id']}, {ago}{other}"


def _print_timings(timings: list[Row]) -> None:
    by_label: dict[str, list[float]] = {}
    for timing in timings:
        by_label.setdefault(timing["label"], []).append(timing["duration_ms"])
    slowest = sorted(by_label.items(), key=lambda item: -sum(item[1]))[:MOST_TIMINGS]
    print_heading("Timings" if len(slowest) == len(by_label) else "Longest timings")
    rows = [
        [label, words.span(sum(spans)), f"{len(spans):,} times" if len(spans) > 1 else ""]
        for label, spans in slowest
    ]
    print_table([], rows, right=(1,), squeeze=(0,), indent="  ")


def _print_tail(reader: Reader, run: Row, tail: list[Row]) -> None:
    def shortened(text: str) -> str:
        return "\n".join(cut(line, LONGEST) for line in output.plain(text).split("\n"))

    whole = queries.logs(reader.db, run["id"], limit=1) == tail[:1]
    print_heading("Output" if whole else "End of the output")
    output.print_rows((row | {"value": shortened(row["value"])} for row in tail), indent="  ")
    if not whole:
        remark(f"\nAll of it: {reader.command('logs', run['id'])}")
