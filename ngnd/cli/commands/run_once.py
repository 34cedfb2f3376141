"""ngn run:once"""

from __future__ import annotations

import argparse
import contextlib
import os
from functools import partial

from ngnd.api.history import Row
from ngnd.api.messages import (
    KillRequest,
    MatchRequest,
    ReloadRequest,
    StatusRequest,
    TriggerRequest,
)
from ngnd.api.task_states import TaskStates, is_rejected
from ngnd.cli import scheduler, times
from ngnd.cli.context import CommandContext
from ngnd.cli.on_demand import send_or_start
from ngnd.cli.terminal import add_json_flag, print_json, print_stderr
from ngnd.cli.watch import RunWatcher, fire_failed
from ngnd.core.problem import Problem, ProblemIndex, RefusedError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "It works with or without `ngn run`, and shares its locks and history.\n"
        "Exits 1 if a task fails. Ctrl-C kills the run."
    )
    parser.add_argument(
        "pattern", metavar="PATTERN", help="a task's key or file, or a quoted glob of either"
    )
    form = parser.add_mutually_exclusive_group()
    add_json_flag(form)
    form.add_argument(
        "--inline",
        action="store_true",
        help="run one Python task on this terminal, where breakpoint() works, and record nothing",
    )


def run(args: argparse.Namespace) -> int:
    context = CommandContext(args.root)
    # Reloading first, a file that was saved a moment ago is the one that runs.
    problems = send_or_start(context, ReloadRequest()).problems
    keys = send_or_start(context, MatchRequest(pattern=args.pattern)).keys
    if not keys:
        for problem in problems:
            print_stderr(str(problem))
        if problems:
            raise RefusedError(f"no valid task matches {args.pattern}")
        raise context.unknown_task_error(
            args.pattern, send_or_start(context, MatchRequest(pattern="**")).keys
        )
    _refuse_rejected_edits(context, keys, problems)
    if args.inline:
        return _run_inline(context, keys)
    last_runs = [_run_to_end(context, key, quiet=args.json) for key in keys]
    if args.json:
        print_json(last_runs)
    return 1 if any(map(fire_failed, last_runs)) else 0


def _run_inline(context: CommandContext, keys: list[str]) -> int:
    from ngnd.cli.attached import run_inline  # it loads asyncio

    key, *others = keys
    if others:
        raise RefusedError(f"--inline runs one task, and {len(keys)} match, such as {key}")
    outcome = run_inline(context, key)
    why = outcome.skip_reason or outcome.detail
    print_stderr(f"{key}: {outcome.status}" + (f" ({why})" if why else ""))
    _print_result(outcome.result)
    return 1 if outcome.status == "failure" else 0


def _print_result(result: str | None) -> None:
    if result is not None:
        print_stderr(f"result: {result}")  # stdout is for the job's own output


def _refuse_rejected_edits(
    context: CommandContext, keys: list[str], problems: list[Problem]
) -> None:
    """Someone who is trying out an edit must not be shown the last good version's success."""
    if not problems:
        return
    history, index = context.history_or_none(), ProblemIndex(problems)
    states = TaskStates(history, times.now())
    for key in keys:
        task = history.task(key) if history else None
        own = index.of_task(key, task["file"] if task else None)
        # Without a history, a rejected edit cannot be told from a second use of the key.
        if is_rejected(states.annotate(task)) if task else own:
            print_stderr("\n".join(map(str, own)))
            raise RefusedError(f"the latest edit to {key} is rejected, so nothing was run")


def _run_to_end(context: CommandContext, key: str, *, quiet: bool) -> Row:
    ensure_scheduler = partial(send_or_start, context, StatusRequest())
    start_scheduler = ensure_scheduler if context.locations.root else None
    watcher = RunWatcher(context, quiet=quiet, start_scheduler=start_scheduler)
    ensure_scheduler()  # one that was started on demand may have exited
    # A project passes on its caller's variables, but never to another user's jobs.
    same_user = context.locations.root and os.stat(context.locations.socket).st_uid == os.getuid()
    env = dict(os.environ) if same_user else None
    try:
        last_run = watcher.trigger(TriggerRequest(task=key, cause="once", env=env))
    except (KeyboardInterrupt, BrokenPipeError):
        if watcher.run_id:
            with contextlib.suppress(RefusedError):
                scheduler.send(context, KillRequest(run_id=watcher.run_id))
        raise
    if not quiet:
        _print_result(last_run.get("result"))
    return last_run
