"""ngn check"""

from __future__ import annotations

import argparse
import contextlib
import gc
import os
from collections.abc import Iterator
from functools import cache

from ngnd.api.definitions import task_row
from ngnd.cli import preflight, scheduler
from ngnd.cli.context import CommandContext
from ngnd.cli.missing_programs import missing_programs
from ngnd.cli.table import print_table
from ngnd.cli.terminal import add_json_flag, print_json, print_stderr
from ngnd.core import words
from ngnd.core.definitions.definition import DefinitionError
from ngnd.core.definitions.lint import Mistake, mistakes_in_a_fleet
from ngnd.core.hosts import Host
from ngnd.core.locations import SERVICE
from ngnd.core.problem import SOURCE_KEY, Problem, RefusedError
from ngnd.core.settings import Settings
from ngnd.core.task import Task
from ngnd.executor.host import HostCapabilities, probe_host
from ngnd.sources.check import check
from ngnd.sources.check_paths import CheckResult, check_paths, read_named_settings
from ngnd.sources.folder import is_ignored
from ngnd.sources.loader import HostCheck
from ngnd.sources.settings_file import SettingsError, load_settings, parse_settings
from ngnd.system.identity import host_name


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "A file that you name is read whatever its extension.\n"
        "Exits 1 if the scheduler would reject something, or every run of a task would fail."
    )
    parser.add_argument(
        "paths", nargs="*", metavar="PATH", help="files or folders (default: every source)"
    )
    parser.add_argument(
        "--offline",
        action="store_true",
        help="check for the service on another machine: ignore this one's users, paths and limits",
    )
    parser.add_argument("--settings", metavar="FILE", help="use these settings, and check them too")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    gc.disable()  # there may be very many tasks, and they hold no reference cycles
    if args.offline and args.root:
        raise RefusedError("--offline checks for the service; for a project, leave it out")
    if args.offline and not (args.paths or args.settings):
        raise RefusedError("--offline reads no source; name the files or folders to check")
    context = CommandContext(args.root)
    try:
        result = _check(args, context, _settings(args, context))
    except (SettingsError, DefinitionError) as error:
        result = CheckResult([], [one._replace(key=SOURCE_KEY) for one in error.problems], [])
    _print_result(result, context.now, as_json=args.json)
    if not (args.paths or args.settings or args.json):
        scheduler.warn_if_settings_not_reloaded(context)
    return 1 if result.errors else 0


def _settings(args: argparse.Namespace, context: CommandContext) -> Settings:
    locations = SERVICE if args.offline else context.locations
    if args.settings:
        return read_named_settings(args.settings, locations)
    try:
        if not args.offline:
            return load_settings(locations)
    except SettingsError as error:
        if not args.paths:
            raise
        # The named file may be the one that fixes the settings.
        print_stderr(f"checking without the settings, as they cannot be used: {error}")
    return parse_settings(b"", locations, locations.settings)


def _check(args: argparse.Namespace, context: CommandContext, settings: Settings) -> CheckResult:
    why_cannot_run = None if args.offline else _host_check(settings)
    # The service's own tasks must run here. Others may be for another host, so they get warnings.
    is_for_this_host = not (args.paths or args.offline or settings.locations.root)
    if args.paths or args.offline:
        tasks, errors, warnings = check_paths(settings, args.paths, offline=args.offline)
    else:
        host_check = why_cannot_run if is_for_this_host else None
        tasks, errors = check(settings, host_check, _sources_with_tasks(context))
        warnings = list(_unread_files(settings.locations.definitions))
        for problem, fails_every_run in preflight.problems_in_settings(settings):
            (errors if fails_every_run else warnings).append(problem)
    valid_tasks, task_warnings = [], []
    for task in tasks:
        mistakes = list(_mistakes(task, settings, args.offline, is_for_this_host))
        if (
            why_cannot_run
            and _is_for_this_host(task, settings)
            and (reason := why_cannot_run(task))
        ):
            message = f"this host would refuse {task.key}: {reason}"
            task_warnings.append(preflight.problem_for(task, Mistake("", message)))
        for mistake in mistakes:
            problem = preflight.problem_for(task, mistake)
            (errors if mistake.fails_every_run else task_warnings).append(problem)
        if not any(mistake.fails_every_run for mistake in mistakes):
            valid_tasks.append(task)
    return CheckResult(valid_tasks, errors, task_warnings + warnings)


def _mistakes(
    task: Task, settings: Settings, offline: bool, is_for_this_host: bool
) -> Iterator[Mistake]:
    if not task.enabled:
        return
    yield from preflight.mistakes_on_any_host(task)
    if settings.coordinator:
        yield from mistakes_in_a_fleet(task, settings.labels)
    if not _is_for_this_host(task, settings):
        return
    if not offline:
        yield from missing_programs(task, settings)
        yield from preflight.mistakes_in_files(task, settings)
    for mistake in preflight.limits_beyond_host(task, settings, offline=offline):
        yield mistake._replace(fails_every_run=is_for_this_host)


def _is_for_this_host(task: Task, settings: Settings) -> bool:
    return Host(host_name(), settings.labels).matches(task.hosts)


def _host_check(settings: Settings) -> HostCheck | None:
    """The scheduler's test of what this host can enforce. It probes only if a task needs it."""
    if settings.locations.root is None and os.getuid() != 0:
        return None  # only root can probe the service's scopes
    minimal_host = HostCapabilities(None, None, frozenset())

    @cache
    def host() -> HostCapabilities | None:
        try:
            return probe_host(settings.executor)
        except RefusedError:
            return None  # no scheduler can start here, as `ngn doctor` explains

    def why_cannot_run(task: Task) -> str | None:
        if minimal_host.why_cannot_run(task) and (capabilities := host()):
            return capabilities.why_cannot_run(task)
        return None

    return why_cannot_run


def _sources_with_tasks(context: CommandContext) -> set[str]:
    """The sources from which the scheduler last had tasks, if the caller may read the history."""
    with contextlib.suppress(RefusedError):
        return {source for (source,) in context.history.task_values(["source"])}
    return set()


def _unread_files(folder: str) -> Iterator[Problem]:
    """Warnings for files named as in /etc/cron.d, which would silently never run."""
    with contextlib.suppress(OSError):
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            name = entry.name
            looks_like_definition = (
                os.path.splitext(name)[1] in ("", ".conf", ".cron") and not name.isupper()
            )
            is_plain_file = entry.is_file() and not entry.stat().st_mode & 0o111
            if looks_like_definition and is_plain_file and not is_ignored(name):
                message = f"{entry.path} is not read; a definition's name ends in .yaml or .py"
                yield Problem("", None, None, message)


def _print_result(result: CheckResult, now: int, *, as_json: bool) -> None:
    for warning in result.warnings:
        print_stderr(f"warning: {warning}")
    tasks = [task_row(task, now) for task in result.tasks]
    if as_json:
        errors = [problem._asdict() for problem in result.errors]
        warnings = [problem._asdict() for problem in result.warnings]
        print_json({"tasks": tasks, "errors": errors, "warnings": warnings})
        return
    if tasks and not result.errors:
        rows = [
            (
                task["key"],
                words.task_schedule(task),
                words.relative(task["next_at"], now) if task["enabled"] else "disabled",
            )
            for task in tasks
        ]
        print_table(["TASK", "SCHEDULE", "NEXT"], rows, squeeze=(1, 0))
    for problem in result.errors:
        print_stderr(str(problem))
    summary = words.count(len(result.errors), "error") if result.errors else "no errors"
    print_stderr(f"{words.count(len(tasks), 'valid task')}, {summary}")
