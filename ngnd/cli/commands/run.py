"""ngn run"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence

from ngnd.api.messages import StatusReply
from ngnd.cli.context import CommandContext
from ngnd.cli.live_lines import LiveLines
from ngnd.cli.terminal import print_stderr
from ngnd.core import words
from ngnd.core.settings import Settings
from ngnd.core.task import Task
from ngnd.scheduler.selection import task_matcher
from ngnd.sources.last_good_settings import usable_settings

_EXECUTOR_NOTES = {
    "scope": "each run gets a systemd scope",
    "process": "no systemd scopes; see ngn doctor",
}
_HOW_TO_STOP = "Ctrl-C waits for runs to end, and a second one kills them."


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _HOW_TO_STOP
    parser.add_argument(
        "--match", metavar="GLOB", help="schedule only the tasks whose key or file matches"
    )
    parser.add_argument("task", nargs="?", help=argparse.SUPPRESS)  # a common mistake


def run(args: argparse.Namespace) -> int:
    context = CommandContext(args.root)
    if args.task is not None:
        command = context.command("run:once" if context.locations.root else "trigger", args.task)
        args.misuse(f"this starts a project's scheduler; to run one task now: {command}")
    root = context.require_project()

    def headline(tasks: list[Task]) -> str:
        chosen = filter(task_matcher(args.match, root), tasks) if args.match else tasks
        number = sum(task.enabled for task in chosen)
        text = f"Scheduling {words.count(number, 'task')} in {root}"
        if args.match:
            return f"{text}, matching {args.match}"
        return text if tasks else f"{text}; add one with: {context.command('add', 'hello')}"

    ui = context.command("ui", "--live")
    return foreground(
        usable_settings(context.locations), headline, schedule=args.match or True, ui=ui
    )


def foreground(
    settings: Settings,
    headline: Callable[[list[Task]], str],
    *,
    schedule: str | bool = True,
    fixed_tasks: Sequence[Task] = (),
    ui: str | None = None,
) -> int:
    """Run a scheduler until stopped. `fixed_tasks` are not recorded, so their output is shown."""
    from ngnd.daemon.serve import serve  # slow to import, and --help does not need it

    lines = LiveLines(all_output=bool(fixed_tasks))

    def print_banner(status: StatusReply, live_url: str | None) -> None:
        print_stderr(headline(list(lines.tasks.values())))
        print_stderr(f"Executor: {status.executor} ({_EXECUTOR_NOTES[status.executor]})")
        if ui and live_url:
            print_stderr(f"Dashboard: {ui} {live_url}")
        print_stderr(f"{_HOW_TO_STOP}\n")
        lines.begin()

    try:
        return serve(
            settings,
            schedule=schedule,
            fixed_tasks=fixed_tasks,
            listeners=[lines],
            on_ready=print_banner,
        )
    finally:
        lines.close()
