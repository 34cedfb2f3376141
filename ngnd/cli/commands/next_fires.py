"""ngn next"""

from __future__ import annotations

import argparse
import heapq
from collections.abc import Iterator
from datetime import datetime
from itertools import islice

from ngnd.api.history import Row
from ngnd.cli import arguments, times
from ngnd.cli.context import CommandContext
from ngnd.cli.current_tasks import CurrentTasks
from ngnd.cli.table import print_table
from ngnd.cli.terminal import add_json_flag, print_json, print_stderr
from ngnd.core import words
from ngnd.core.cron.zones import load_zone, resolve_zone
from ngnd.core.dates import as_datetime
from ngnd.core.problem import InvalidError
from ngnd.core.timing import Calendar
from ngnd.core.triggers.registry import TRIGGER_FIELDS, calendar_from_label, trigger_from_field

_MAX_COUNT = 100_000

Fire = tuple[int, str, str]  # when, the task's key, its time zone


def configure(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "task", nargs="?", metavar="TASK", help="only this task's fires (default: all tasks)"
    )
    which.add_argument("--cron", metavar="EXPR", help="try a cron expression; quote it")
    which.add_argument("--calendar", metavar="EXPR", help="try an OnCalendar expression")
    parser.add_argument(
        "--timezone", metavar="ZONE", help="the expression's time zone, or `local` (default: UTC)"
    )
    parser.add_argument(
        "--after",
        type=arguments.iso_time,
        metavar="ISO",
        help="list fires after this time, which is in the schedule's zone unless it has an offset",
    )
    parser.add_argument(
        "--count",
        type=arguments.whole_number,
        default=5,
        metavar="N",
        help="how many to list (default: 5)",
    )
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    is_trial = args.cron is not None or args.calendar is not None
    if args.timezone is not None and not is_trial:
        args.misuse("--timezone goes with --cron or --calendar; a task has its own")
    if args.count > _MAX_COUNT:
        args.misuse(f"--count is at most {_MAX_COUNT:,}")
    now = times.now()
    if not is_trial:
        context = CommandContext(args.root)
        context.refuse_delegate()
        defined = CurrentTasks(context)
        fires = _fires_of_tasks(context, defined, args)
        if fires and not args.json:
            defined.warn_if_scheduler_down()
    else:
        fires = _fires_of_expression(args, now)
    if args.json:
        print_json([_iso(_as_datetime(at, zone)) for at, _, zone in fires])
    elif fires:
        _print_fires(fires, now, show_keys=not is_trial and args.task is None)
    return 0


def _fires_of_expression(args: argparse.Namespace, now: int) -> list[Fire]:
    name, text = ("calendar", args.calendar) if args.cron is None else ("schedule", args.cron)
    zone = resolve_zone(args.timezone or "UTC")
    value = TRIGGER_FIELDS[name].kind.read(text, True)
    trigger = trigger_from_field(name, {name: value, "timezone": zone})
    if trigger.calendar is None:
        raise InvalidError(f"{trigger.label} has no times on the calendar; give a cron expression")
    zone = trigger.zone or zone
    if not args.json:
        print_stderr(words.schedule(trigger.label, zone))
        for warning in trigger.warnings(now):
            print_stderr(f"warning: {warning}")
    task = {"key": "", "schedule": trigger.label, "timezone": zone, "next_at": None}
    return list(islice(_fires(task, _start_ms(args.after, zone, now)), args.count))


def _fires_of_tasks(
    context: CommandContext, defined: CurrentTasks, args: argparse.Namespace
) -> list[Fire]:
    resuming = {pause["task"] for pause in defined.pauses if pause["until"]}
    if args.task is not None:
        tasks = [defined.get(args.task)]
        _describe_task(tasks[0], defined.pause_of(args.task), context.now)
    elif defined.from_scheduler and not args.after and "*" not in resuming:
        # Only the tasks that are due first matter, and those whose pause may end before them.
        tasks = context.history.upcoming(context.now, args.count)
        resuming -= {task["key"] for task in tasks}
        tasks += [row for key in resuming if (row := context.history.task(key)) and row["defined"]]
    else:
        names = ("key", "enabled", "schedule", "timezone", "blackout", "next_at")
        tasks = [dict(zip(names, values, strict=True)) for values in defined.values(names)]
    streams = []
    for task in tasks:
        start = _start_ms(args.after, task["timezone"] if args.task else "UTC", context.now)
        pause = defined.pause_of(task["key"])
        if task["enabled"] and (pause is None or pause["until"]):
            streams.append(_fires(task, max(start, pause["until"] - 1) if pause else start))
    fires = list(islice(heapq.merge(*streams), args.count))
    if not fires and args.task is None and args.count:
        print_stderr("no fires are scheduled")
    return fires


def _describe_task(task: Row, pause: Row | None, now: int) -> None:
    print_stderr(f"{task['key']}: {words.task_schedule(task)}")
    if not task["enabled"]:
        print_stderr("it is disabled, so it does not fire")
    elif pause:
        print_stderr(f"it is paused {times.describe_pause(pause, now)}")
    elif not (calendar := _calendar_of(task)):
        print_stderr("its fires have no fixed times")
    elif calendar.first_after(now) is None:
        print_stderr("it has no fire left")
    elif (due := task["next_at"]) and due > now and calendar.last_until(due) != due:
        print_stderr(
            f"with its jitter, the next run starts at {times.absolute_and_relative(due, now)}"
        )


def _calendar_of(task: Row) -> Calendar | None:
    return calendar_from_label(task["schedule"], task["timezone"], task.get("blackout"))


def _fires(task: Row, at: int) -> Iterator[Fire]:
    if calendar := _calendar_of(task):
        while (fire := calendar.first_after(at)) is not None:
            yield fire, task["key"], task["timezone"]
            at = fire
    elif task["next_at"] and task["next_at"] > at:
        yield task["next_at"], task["key"], task["timezone"]


def _start_ms(after: datetime | None, zone: str, now: int) -> int:
    if after is None:
        return now
    return round(after.replace(tzinfo=after.tzinfo or load_zone(zone)).timestamp() * 1000)


def _as_datetime(at: int, zone: str) -> datetime:
    return as_datetime(at, load_zone(zone))


def _iso(when: datetime) -> str:
    return when.isoformat(timespec="milliseconds" if when.microsecond else "seconds")


def _print_fires(fires: list[Fire], now: int, *, show_keys: bool) -> None:
    rows = []
    for at, key, zone in fires:
        when = _as_datetime(at, zone)
        row = [f"{when:%a}", _iso(when), words.relative(at, now)]
        rows.append([*row, key] if show_keys else row)
    print_table([], rows, squeeze=[3] if show_keys else [])
