"""ngn backfill"""

from __future__ import annotations

import argparse
import contextlib
import sys

from ngnd.api.client import DaemonDownError
from ngnd.api.messages import BackfillRequest, BackfillStatusReply, BackfillStatusRequest
from ngnd.cli import output, scheduler, starting
from ngnd.cli.context import CommandContext
from ngnd.cli.terminal import add_json_flag, escape_controls, print_json, print_stderr
from ngnd.cli.watch import RunWatcher
from ngnd.core import words
from ngnd.core.problem import RefusedError
from ngnd.core.run_times import iso_time

ASK_ABOVE_FIRES = 100
_POLL_INTERVAL_S = 0.2
_ENDED_RUNS = """SELECT * FROM task_runs INDEXED BY runs_by_task
    WHERE task = ? AND id > ? AND trigger = 'backfill' AND status NOT IN ('pending', 'running')
    ORDER BY id"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "A TIME is a date or an ISO time, in the task's zone. The scheduler runs the fires one at\n"
        "a time, and continues after a restart. Without --from and --to, it shows progress."
    )
    parser.add_argument("task", metavar="TASK", help="the task's key")
    parser.add_argument("--from", dest="first", metavar="TIME", help="the start of the period")
    parser.add_argument("--to", dest="last", metavar="TIME", help="its end, which is included")
    starting.add_param_option(parser)
    parser.add_argument("--alone", action="store_true", help=starting.ALONE_HELP)
    parser.add_argument(
        "-y", "--yes", action="store_true", help=f"do not ask before over {ASK_ABOVE_FIRES} fires"
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--wait", action="store_true", help="show progress, and fail if a fire does")
    mode.add_argument("--dry-run", action="store_true", help="only list the fires")
    mode.add_argument("--cancel", action="store_true", help="end the backfill that is under way")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    has_span = args.first is not None and args.last is not None
    describes_span = args.first or args.last or args.params or args.alone or args.dry_run
    if describes_span and not has_span:
        args.misuse("give both --from and --to")
    if has_span and args.cancel:
        args.misuse("--cancel takes only the task")
    context = CommandContext(args.root)
    if has_span:
        request = BackfillRequest(
            task=args.task,
            first=args.first,
            last=args.last,
            params=starting.given_params(args),
            alone=args.alone,
            dry_run=True,
        )
        if args.dry_run:
            _list_fires(context, request, as_json=args.json)
            return 0
        if not args.yes:
            _confirm(args.task, scheduler.send(context, request).total)
        request.dry_run = False
        scheduler.send(context, request)
    status = scheduler.send(context, BackfillStatusRequest(task=args.task, cancel=args.cancel))
    if args.wait:
        status = _wait(context, args.task, status)
    _report(context, args, status)
    return 1 if args.wait and (status.failed or status.status != "finished") else 0


def _list_fires(context: CommandContext, request: BackfillRequest, *, as_json: bool) -> None:
    plan = scheduler.send(context, request)
    fires = [iso_time(fire, plan.timezone) for fire in plan.fires]
    if as_json:
        print_json(fires)
    else:
        print("\n".join(fires))


def _confirm(task: str, total: int) -> None:
    if total <= ASK_ABOVE_FIRES:
        return
    if not sys.stdin.isatty():
        raise RefusedError(f"that would run {task} {total:,} times; if you mean it, add --yes")
    print_stderr(f"That runs {task} {total:,} times. Go ahead? [y/N]")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise RefusedError("nothing was started")


def _wait(context: CommandContext, task: str, status: BackfillStatusReply) -> BackfillStatusReply:
    """Print a line for each run that ends, until the backfill does."""
    watcher = RunWatcher(context, quiet=True)
    history, shown_id, ended = context.history_or_none(), status.after_run, 0
    try:
        while True:
            for row in history.select(_ENDED_RUNS, [task, shown_id]) if history else ():
                shown_id = watcher.run_id = row["id"]
                ended += row["attempt"] == 1
                when = iso_time(row["for_time"], status.timezone)
                print_stderr(
                    f"[{min(ended, status.total)}/{status.total}] {when}: {output.summary(row)}"
                )
            if status.status != "running":
                return status
            watcher.sleep(_POLL_INTERVAL_S)
            with contextlib.suppress(DaemonDownError):  # it may be restarting
                status = scheduler.client(context).send(BackfillStatusRequest(task=task))
    except KeyboardInterrupt:
        print_stderr(f"\nit goes on; to end it: {context.command('backfill', '--cancel', task)}")
        raise


def _report(context: CommandContext, args: argparse.Namespace, status: BackfillStatusReply) -> None:
    current = None
    if status.status == "running" and status.current is not None:
        current = iso_time(status.current, status.timezone)
    if args.json:
        counts = {"total": status.total, "done": status.done, "failed": status.failed}
        print_json({"task": args.task, "status": status.status, "current": current} | counts)
        return
    text = f"the backfill of {args.task} is {status.status}: "
    text += f"{status.done:,} of {words.count(status.total, 'fire')} done"
    if status.failed:
        text += f", of which {status.failed:,} failed"
    print(escape_controls(f"{text}; now at {current}" if current else text))
    if status.status == "running":
        print_stderr(f"To follow it: {context.command('backfill', '--wait', args.task)}")
