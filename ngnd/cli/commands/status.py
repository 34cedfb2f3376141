"""ngn status"""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from operator import methodcaller
from typing import TypeVar

from ngnd.api.history import History, Row
from ngnd.api.output import last_lines
from ngnd.api.status import StatusReport, failed_run_name, scheduler_state
from ngnd.cli import output, scheduler, times
from ngnd.cli.context import CommandContext
from ngnd.cli.table import Cell, print_heading, print_table, wrap
from ngnd.cli.terminal import (
    add_json_flag,
    columns,
    cut,
    one_line,
    print_json,
    print_stderr,
    styled_for_stdout,
)
from ngnd.core import words
from ngnd.core.faults import BEHIND, DEAD, FAILING, OVERDUE, STALE, Fault, encode_fault
from ngnd.core.health import describe_acknowledgement, describe_fault
from ngnd.core.problem import SOURCE_KEY, RefusedError

MAX_SECTION_ROWS = 10  # JSON has them all
UPCOMING_ROWS = 3

_FAULT_NAMES = {DEAD: "with dead jobs"}  # where the kind alone would mislead

T = TypeVar("T")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exits 1 if the scheduler is down or has a health error, a source fails, a\n"
        "definition is rejected, a task is failing, behind or stale, a run is overdue\n"
        "or incomplete, or a queue has dead jobs. `ngn ack` clears a task's faults."
    )
    parser.add_argument(
        "--fleet", action="store_true", help="also show the other hosts of the fleet"
    )
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    context = CommandContext(args.root)
    state = scheduler_state(context.locations, context.history_or_none)
    errors = []
    history = None
    try:
        history = context.history
    except RefusedError as error:
        if state.is_up:  # otherwise it has merely never been started
            errors.append(str(error))
    fleet_report = _fleet_report(context, history, state.is_up) if args.fleet else None
    if fleet_report:
        errors += fleet_report["troubles"]
    if state.condition in ("stopped", "crashed"):
        errors += _settings_errors(context)

    with history.snapshot() if history else contextlib.nullcontext():
        report = StatusReport(history, state, context.now, errors)
        failing = report.tasks_with(FAILING, None if args.json else MAX_SECTION_ROWS)
        # Asking a coordinator that is known to be down would only add its timeout.
        if history and not any("coordinator" in error for error in report.health.errors):
            _add_other_hosts(context, report, failing)
        upcoming = []
        if history and not state.fault:
            upcoming = history.upcoming(context.now, UPCOMING_ROWS)
        document = _as_json(report, failing, upcoming) if args.json else None

    if document:
        print_json(document | {"fleet": fleet_report} if fleet_report else document)
    else:
        _print_summary(context, report)
        _print_faults(context, report, failing)
        _print_activity(report, upcoming, context.now)
        if fleet_report:
            from ngnd.cli.fleet import print_status

            print_status(fleet_report)
        hints = _next_steps(context, report, failing)
        if lines := [f"{purpose + ':':<18}{command}" for purpose, command in hints]:
            print_stderr("\n" + "\n".join(lines))
        if not state.fault:
            scheduler.warn_if_settings_not_reloaded(context)
    return 0 if report.health.ok else 1


def _fleet_report(context: CommandContext, history: History | None, is_up: bool) -> Row:
    from ngnd.api import fleet

    return fleet.status(context.settings, history, scheduler_is_up=is_up)


def _add_other_hosts(context: CommandContext, report: StatusReport, failing: list[Row]) -> None:
    """In a fleet, add the other hosts' open runs, and each failing task's `fleet_run`."""
    for run in context.ask_fleet(lambda fleet: fleet.open_runs()) or ():
        if not run["local_id"]:
            runs = report.running if run["status"] == "running" else report.pending
            runs.append(run | {"overdue": False, "detail": run["skip_reason"]})
    for task in failing:
        if failed := context.ask_fleet(methodcaller("latest", task["key"], "failure")):
            task["fleet_run"] = failed


def _settings_errors(context: CommandContext) -> list[str]:
    """The usual reason for a scheduler to be down."""
    from ngnd.sources.last_good_settings import usable_settings

    try:
        if os.access(context.locations.settings, os.R_OK):
            usable_settings(context.locations)
    except RefusedError as error:
        return [f"it cannot start with these settings: {error}"]
    return []


def _as_json(report: StatusReport, failing: list[Row], upcoming: list[Row]) -> Row:
    return {
        "ok": report.health.ok,
        "causes": list(report.causes(failing)),
        "daemon": report.scheduler.details if report.scheduler.is_up else None,
        "troubles": report.health.errors,
        "tasks": report.task_count,
        "disabled": report.disabled_count,
        "problems": [problem._asdict() for problem in report.problems],
        "states": report.states.counts(report.task_count, report.disabled_count),
        "failing": failing,
        "behind": report.tasks_with(BEHIND),
        "stale": report.tasks_with(STALE),
        "faults": _fault_objects(report.health.faults),
        "acknowledged": _fault_objects(report.health.acknowledged),
        "running": report.running,
        "pending": report.pending,
        "pauses": report.pauses,
        "next": [{"key": task["key"], "next_at": task["next_at"]} for task in upcoming],
    }


def _fault_objects(faults_by_task: Mapping[str, Sequence[Fault]]) -> list[Row]:
    return [
        {"task": key} | encode_fault(fault)
        for key, faults in faults_by_task.items()
        for fault in faults
    ]


def _print_summary(context: CommandContext, report: StatusReport) -> None:
    health = report.health
    if fault := health.scheduler_fault:
        print(styled_for_stdout(f"✗ {fault[0].upper()}{fault[1:]}", "red"))
    else:
        daemon = report.scheduler.details
        up = words.rough_duration(context.now - daemon["started_at"])
        facts = f"pid {daemon['pid']} on {daemon['host']}, up {up}, {daemon['executor']} executor"
        print(
            styled_for_stdout("●", "green"), styled_for_stdout(f"Scheduler running: {facts}", None)
        )
    sources = "failing source" if health.failing_sources == 1 else "failing sources"
    faults = {
        **{_FAULT_NAMES.get(kind, kind): len(tasks) for kind, tasks in report.faults.items()},
        "rejected": health.rejected_definitions,
        sources: health.failing_sources,
    }
    paused = [pause["task"] for pause in report.pauses]
    others = {
        "running": len(report.running),
        "waiting": len(report.pending),
        "retrying": report.retrying_count,
        "acknowledged": len(health.acknowledged),
        "paused": report.task_count if "*" in paused else len(paused),
        "disabled": report.disabled_count,
    }
    counts = [
        styled_for_stdout(f"{number:,} {what}", "red") for what, number in faults.items() if number
    ]
    if report.task_count and not health.faults:
        counts.append("none failing")
    counts += [f"{number:,} {what}" for what, number in others.items() if number]
    line = words.count(report.task_count, "task")
    if context.locations.root:
        line += f" in {one_line(context.locations.root)}"
    if counts:
        line += f": {', '.join(counts)}"
    if report.task_count or counts or not fault:
        print(f"  {line}")


def _print_faults(context: CommandContext, report: StatusReport, failing: list[Row]) -> None:
    for error in _start_section("Health errors", report.health.errors, "red"):
        _print_wrapped(error)
    sources = [problem for problem in report.problems if problem.key == SOURCE_KEY]
    for problem in _start_section(
        "Failing sources (their tasks stay as they were)", sources, "red"
    ):
        _print_wrapped(str(problem))
    rejected = [problem for problem in report.problems if problem.key != SOURCE_KEY]
    for problem in _start_section("Rejected (any last good version stays)", rejected, "red"):
        _print_wrapped(str(problem))
    for kind, faults in report.faults.items():
        if kind == OVERDUE:  # those runs are marked under Running and Waiting
            continue
        shown = _start_section(
            _FAULT_NAMES.get(kind, kind).capitalize(), list(faults.items()), "red"
        )
        if kind == FAILING:
            for task in failing:
                _print_failing_task(context, task)
        else:
            for key, fault in shown:
                _print_wrapped(f"{key}  {describe_fault(fault, context.now)}")
    acknowledged = list(report.health.acknowledged.items())
    for key, its_faults in _start_section("Acknowledged", acknowledged, "yellow"):
        _print_wrapped(f"{key}  {describe_acknowledgement(its_faults, context.now)}")


def _print_activity(report: StatusReport, upcoming: list[Row], now: int) -> None:
    overdue_first = sorted(report.running, key=lambda run: not run["overdue"])
    heading = "Running, as last recorded" if report.scheduler.fault else "Running"
    _print_rows([_running_row(run, now) for run in _start_section(heading, overdue_first)])

    overdue_first = sorted(report.pending, key=lambda run: not run["overdue"])
    _print_rows([_waiting_row(run) for run in _start_section("Waiting", overdue_first)])

    for pause in _start_section("Paused", report.pauses, "yellow"):
        subject = "all tasks" if pause["task"] == "*" else pause["task"]
        _print_wrapped(f"{subject}, {times.describe_pause(pause, now)}")

    _print_rows(
        [
            [
                task["key"],
                words.relative(task["next_at"], now),
                times.short_local(task["next_at"], now),
            ]
            for task in _start_section("Next", upcoming)
        ]
    )


def _start_section(title: str, rows: Sequence[T], style: str = "bold") -> Sequence[T]:
    """Print a heading if there are rows, and return those to print under it."""
    if len(rows) > MAX_SECTION_ROWS:
        title += f" ({MAX_SECTION_ROWS} of {len(rows):,}; --json lists all)"
    if rows:
        print_heading(title, style)
    return rows[:MAX_SECTION_ROWS]


def _print_rows(rows: Sequence[Sequence[Cell]]) -> None:
    print_table([], rows, squeeze=(2, 0), indent="  ")


def _print_wrapped(text: str) -> None:
    print("  " + "\n    ".join(wrap(text, 4)))


def _running_row(run: Row, now: int) -> list[Cell]:
    text = f"for {words.run_duration(run, now)}"
    progress: Cell = (f"{text}, past its next fire", "red") if run["overdue"] else text
    return [run["task"], f"run {output.run_name(run)}", progress]


def _waiting_row(run: Row) -> list[Cell]:
    text = run["detail"] or "waiting"
    why: Cell = (f"{text}, past its next fire", "red") if run["overdue"] else text
    return [run["task"], f"run {output.run_name(run)}", why]


def _print_failing_task(context: CommandContext, task: Row) -> None:
    now = context.now
    key = styled_for_stdout(one_line(task["key"]), "bold")
    run = task.get("fleet_run")
    if not failed_run_name(task):
        print(f"  {key}  on another host")
        return
    ended_at = run["ended_at"] if run else task["last_ended_at"]
    facts = [one_line(f"run {failed_run_name(task)}"), words.relative(ended_at, now)]
    if task["failures_in_row"] > 1:
        facts.append(f"{task['failures_in_row']:,} in a row")
    success = task["last_success_at"]
    facts.append(f"last success {words.relative(success, now)}" if success else "never succeeded")
    print(f"  {key}  {', '.join(facts)}")
    if not (run := run or context.history.run(task["last_run_id"])):
        return
    max_width = (columns() or 200) - 4
    why = words.run_explanation(run).partition("\n")[0]
    print("    " + cut(one_line(words.failure_cause(run["reason"], why)), max_width))
    for line in last_lines(context.history, run):
        print("    " + styled_for_stdout(cut(one_line(f"> {line}"), max_width), "dim"))


def _next_steps(
    context: CommandContext, report: StatusReport, failing: list[Row]
) -> Iterator[tuple[str, str]]:
    """What to type next, each with its purpose."""
    state = report.scheduler
    is_service = not context.locations.root
    if state.condition == "unresponsive":
        if is_service:
            yield "To restart it", "sudo systemctl restart ngnd"
    elif state.fault:
        yield "To start it", context.start_command
    if is_service and (state.fault or report.health.errors):
        yield "To read its log", "journalctl -u ngnd -n 50"
    if failing and (name := failed_run_name(failing[0])):
        yield "To see why", context.command("show", name)
    elif failing:
        yield "To see why", context.command("runs", "--fleet", failing[0]["key"])
    unfinished = [*report.faults[BEHIND].items(), *report.faults[STALE].items()]
    if unfinished and not failing:
        yield "To see why", context.command("runs", unfinished[0][0])
    if unfinished and state.is_up:
        key, fault = unfinished[0]
        yield "To run it now", context.command("trigger", fault.upstream or key)
    if DEAD in report.faults:
        yield "To see the jobs", context.command("queue", "show", "QUEUE")
    if state.is_up and report.health.faults:
        yield "To acknowledge", context.command("ack", next(iter(report.health.faults)))
    if state.is_up and report.overdue:
        yield "To watch it", context.command("logs", "-f", report.overdue[0]["id"])
        yield "To end it", context.command("kill", report.overdue[0]["id"])
    rejected_files = {problem.file for problem in report.problems}
    if state.is_up and context.locations.settings in rejected_files:
        yield "To apply a fix", context.command("reload")
    elif report.problems:
        yield "To check a fix", context.command("check")
    if state.is_up and report.pauses:
        paused = report.pauses[0]["task"]
        yield "To resume", context.command("resume", "--all" if paused == "*" else paused)
    if not (report.task_count or report.problems or state.fault):
        by_file = f"put a YAML file in {context.locations.definitions}; see ngn help howto"
        yield "To add a task", by_file if is_service else context.command("add", "hello")
