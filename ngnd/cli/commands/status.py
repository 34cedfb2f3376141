"""ngn status"""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator, Sequence
from typing import TypeVar

from ngnd.cli import output, scheduler, times
from ngnd.cli.history import Reader
from ngnd.cli.table import Cell, print_heading, print_table, wrap
from ngnd.cli.terminal import add_json_flag, columns, cut, one_line, paint, print_json, remark
from ngnd.core import words
from ngnd.core.problem import SOURCE_KEY, Problem, RefusedError
from ngnd.store import queries
from ngnd.store.queries import Row

MOST = 10  # rows in a section; JSON has them all
COMING = 3
LAST_WORDS = 2  # lines: pg_dump, rsync and sudo give the cause in the last but one

T = TypeVar("T")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exits 1 if the scheduler is down or in trouble, a source fails, a definition\n"
        "is rejected, a task's latest fire failed, or a run has outlasted its next fire."
    )
    parser.add_argument("--fleet", action="store_true", help="add all hosts, from the coordinator")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    reader = Reader(args.root)
    state = scheduler.state(reader)
    report = _gather(reader, state)
    if args.fleet:
        from ngnd.cli import fleet
        from ngnd.sources.settings_file import load_settings

        report["fleet"] = fleet.status(load_settings(reader.locations))
        report["troubles"] += report["fleet"]["troubles"]
    if not (state.info or state.hung):
        report["troubles"] += _unusable_settings(reader)
    causes = [*filter(None, [state.fault]), *report["troubles"], *_causes(report)]
    if args.json:
        print_json({"ok": not causes, "causes": causes, **report})
        return 1 if causes else 0
    _print_summary(reader, report, state.fault)
    _print_sections(reader, report, scheduling=not state.fault)
    if args.fleet:
        fleet.print_status(report["fleet"])
    if advice := list(_advice(reader, report, state)):
        remark("\n" + "\n".join(f"{purpose + ':':<18}{command}" for purpose, command in advice))
    if not state.fault:
        scheduler.remark_if_not_reloaded(reader)
    return 1 if causes else 0


def _unusable_settings(reader: Reader) -> list[str]:
    """The usual reason for a scheduler to be down."""
    from ngnd.sources.settings_file import load_settings

    try:
        if os.access(reader.locations.settings, os.R_OK):
            load_settings(reader.locations)
    except RefusedError as error:
        return [f"it cannot start with these settings: {error}"]
    return []


def _gather(reader: Reader, state: scheduler.State) -> Row:
    report: Row = {"daemon": state.info, "troubles": state.health_errors, "tasks": 0, "disabled": 0}
    report |= {name: [] for name in ("problems", "failing", "running", "pending", "pauses", "next")}
    try:
        db = reader.db
    except RefusedError as error:
        if state.info:  # or else it has merely never been started
            report["troubles"].append(str(error))
        return report
    db.execute("BEGIN")  # one moment's truth
    report |= queries.task_counts(db)
    for run in queries.open_runs(db, reader.now):
        report[run["status"]].append(run | {"overdue": bool(run["overdue"])})
    report["failing"] = queries.failing(db)
    report["problems"] = queries.problems(db)
    report["pauses"] = queries.pauses(db, reader.now)
    if not state.fault:
        coming = queries.upcoming(db, reader.now, COMING)
        report["next"] = [{"key": task["key"], "next_at": task["next_at"]} for task in coming]
    db.execute("COMMIT")
    return report


def _failed_here(task: Row) -> bool:
    """Under a coordinator the streak is the whole fleet's, but the last run is this host's."""
    return bool(task["last_status"] == "failure")


def _causes(report: Row) -> Iterator[str]:
    for problem in report["problems"]:
        what = "a source fails" if problem["key"] == SOURCE_KEY else "a definition is rejected"
        yield f"{what}: {Problem(**problem)}"
    for task in report["failing"]:
        where = f"run {task['last_run_id']}" if _failed_here(task) else "on another host"
        yield f"the latest fire of {task['key']} failed ({where})"
    for run in report["running"]:
        if run["overdue"]:
            yield f"run {run['id']} of {run['task']} has outlasted its next fire"


def _print_summary(reader: Reader, report: Row, fault: str | None) -> None:
    if fault:
        print(paint(f"✗ {fault[0].upper()}{fault[1:]}", "red"))
    else:
        info = report["daemon"]
        up = words.roughly(reader.now - info["started_at"])
        facts = f"pid {info['pid']} on {info['host']}, up {up}, {info['executor']} executor"
        print(paint("●", "green"), paint(f"Scheduler running: {facts}", None))
    sources = sum(problem["key"] == SOURCE_KEY for problem in report["problems"])
    rejected = {(row["file"], row["key"]) for row in report["problems"] if row["key"] != SOURCE_KEY}
    bad = {
        "failing": len(report["failing"]),
        "overdue": sum(run["overdue"] for run in report["running"]),
        "rejected": len(rejected),
        "failing source" + "s" * (sources > 1): sources,
    }
    paused = [row["task"] for row in report["pauses"]]
    other = {
        "running": len(report["running"]),
        "waiting": len(report["pending"]),
        "paused": report["tasks"] if "*" in paused else len(paused),
        "disabled": report["disabled"],
    }
    parts = [paint(f"{number:,} {what}", "red") for what, number in bad.items() if number]
    if report["tasks"] and not report["failing"]:
        parts.append("none failing")
    parts += [f"{number:,} {what}" for what, number in other.items() if number]
    where = f" in {reader.locations.root}" if reader.locations.root else ""
    tasks = words.count(report["tasks"], "task")
    if report["tasks"] or parts or not fault:
        print(f"  {tasks}{one_line(where)}{': ' * bool(parts)}{', '.join(parts)}")


def _print_sections(reader: Reader, report: Row, *, scheduling: bool) -> None:
    now = reader.now
    for health_error in _section("Trouble", report["troubles"], "red"):
        _print_wrapped(health_error)
    problems = [Problem(**row) for row in report["problems"]]
    sources = [problem for problem in problems if problem.key == SOURCE_KEY]
    for problem in _section("Failing sources (their tasks stay as they were)", sources, "red"):
        _print_wrapped(str(problem))
    rejected = [problem for problem in problems if problem.key != SOURCE_KEY]
    for problem in _section("Rejected (any last good version stays)", rejected, "red"):
        _print_wrapped(str(problem))
    for task in _section("Failing", report["failing"], "red"):
        _print_failing(reader, task)

    running = sorted(report["running"], key=lambda run: not run["overdue"])
    heading = "Running" if scheduling else "Running, when last heard of"
    _print_rows([_running_row(run, now) for run in _section(heading, running)])
    _print_rows(
        [
            [run["task"], f"run {run['id']}", run["detail"] or ""]
            for run in _section("Waiting", report["pending"])
        ]
    )
    for row in _section("Paused", report["pauses"], "yellow"):
        _print_wrapped(
            f"{'all tasks' if row['task'] == '*' else row['task']}, {times.pause(row, now)}"
        )
    _print_rows(
        [
            [row["key"], words.relative(row["next_at"], now), times.clock(row["next_at"], now)]
            for row in _section("Next", report["next"])
        ]
    )


def _section(title: str, rows: Sequence[T], style: str = "bold") -> Sequence[T]:
    """Print a heading if there are rows, and return those to print under it."""
    if rows:
        more = f" ({MOST} of {len(rows):,}; --json has all)" if len(rows) > MOST else ""
        print_heading(title + more, style)
    return rows[:MOST]


def _print_rows(rows: Sequence[Sequence[Cell]]) -> None:
    print_table([], rows, squeeze=(2, 0), indent="  ")


def _print_wrapped(text: str) -> None:
    print("  " + "\n    ".join(wrap(text, 4)))


def _running_row(run: Row, now: int) -> list[Cell]:
    text = f"for {words.took(run, now)}" + ", past its next fire" * run["overdue"]
    return [run["task"], f"run {run['id']}", (text, "red" if run["overdue"] else None)]


def _print_failing(reader: Reader, task: Row) -> None:
    now, streak = reader.now, task["failures_in_row"]
    if not _failed_here(task):
        print(f"  {paint(one_line(task['key']), 'bold')}  on another host")
        return
    facts = [f"run {task['last_run_id']}", words.relative(task["last_ended_at"], now)]
    facts += [f"{streak:,} in a row"] * (streak > 1)
    success = task["last_success_at"]
    facts.append(f"last success {words.relative(success, now)}" if success else "never succeeded")
    print(f"  {paint(one_line(task['key']), 'bold')}  {', '.join(facts)}")
    if not (run := queries.run(reader.db, task["last_run_id"])):
        return
    room = (columns() or 200) - 4
    why = words.why(run).partition("\n")[0]
    print("    " + cut(one_line(words.cause(run["reason"], why)), room))
    said = [row for row in queries.log_tail(reader.db, run["id"], 5) if row["stream"] != "ngn"]
    lines = output.plain("\n".join(row["value"] for row in said)).strip().split("\n")
    lines = [line.strip() for line in lines if line.strip()]
    if lines and lines[-1] not in why and not lines[-1].endswith(why):
        for line in lines[-LAST_WORDS:]:
            print("    " + paint(cut(one_line(f"> {line}"), room), "dim"))


def _advice(reader: Reader, report: Row, state: scheduler.State) -> Iterator[tuple[str, str]]:
    """What to type next."""
    service = not reader.locations.root
    if state.hung and service:
        yield "To restart it", "sudo systemctl restart ngnd"
    elif state.fault and not state.hung:
        yield "To start it", reader.start_command
    if service and (state.fault or report["troubles"]):
        yield "Its own log", "journalctl -u ngnd -n 50"
    for task in report["failing"][:1]:
        if _failed_here(task):
            yield "To see why", reader.command("show", task["last_run_id"])
        else:
            yield "To see why", reader.command("runs", "--fleet", task["key"])
    overdue = [run for run in report["running"] if run["overdue"]]
    for run in overdue[:1] if state.info else ():
        yield "To watch it", reader.command("logs", "-f", run["id"])
        yield "To end it", reader.command("kill", run["id"])
    if state.info and any(row["file"] == reader.locations.settings for row in report["problems"]):
        yield "To apply a fix", reader.command("reload")
    elif report["problems"]:
        yield "To check a fix", reader.command("check")
    for row in report["pauses"][:1] if state.info else ():
        yield "To resume", reader.command("resume", "--all" if row["task"] == "*" else row["task"])
    if not (report["tasks"] or report["problems"] or state.fault):
        put = f"put a YAML file in {reader.locations.definitions}; see man ngn.d"
        yield "To add a task", put if service else reader.command("add", "hello")
