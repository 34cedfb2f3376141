"""What `trigger`, `rerun` and `backfill` share: their options, and following what they start."""

from __future__ import annotations

import argparse
import contextlib

from ngnd.api import chains
from ngnd.api.client import DaemonDownError
from ngnd.api.history import OPEN_STATUSES, Row
from ngnd.api.messages import ChainStatusReply, ChainStatusRequest, RerunRequest, TriggerRequest
from ngnd.cli import output, scheduler
from ngnd.cli.context import CommandContext
from ngnd.cli.terminal import add_json_flag, escape_controls, print_json, print_stderr
from ngnd.cli.watch import RunWatcher, fire_failed

ALONE_HELP = "do not start the tasks that come after it, and send no alerts"


def add_param_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-p",
        "--param",
        dest="params",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="set one of the task's params; may be repeated",
    )


def given_params(args: argparse.Namespace) -> dict[str, str] | None:
    params: dict[str, str] = {}
    for text in args.params:
        name, equals, value = text.partition("=")
        if not (name and equals):
            args.misuse("write a parameter as -p NAME=VALUE")
        if name in params:
            args.misuse(f"the parameter {name} is given twice; keep one")
        params[name] = value
    return params or None


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--wait", action="store_true", help="print its output until it ends, and exit 1 if it fails"
    )
    followers = parser.add_mutually_exclusive_group()
    followers.add_argument(
        "--chain",
        action="store_true",
        help="also wait for the tasks that come after it, and exit 1 if any fails",
    )
    followers.add_argument("--alone", action="store_true", help=ALONE_HELP)
    add_json_flag(parser)


def start_run(
    context: CommandContext, args: argparse.Namespace, request: TriggerRequest | RerunRequest
) -> int:
    """Send the request, and do as the options of `add_run_options` say. Returns the exit status."""
    if args.chain and not context.keeps_history:
        args.misuse("--chain needs a history, and db_path is :memory:")
    if not (args.wait or args.chain):
        _report_start(context, request, as_json=args.json)
        return 0
    watcher = RunWatcher(context, quiet=args.json)
    try:
        with scheduler.start_hint(context):
            last = watcher.trigger(request)
        fires = _follow_chain(context, watcher, last) if args.chain else [last]
    except KeyboardInterrupt:
        if watcher.run_id:
            print_stderr(
                f"\nthe run continues; to end it: {context.command('kill', watcher.run_id)}"
            )
        raise
    if args.json:
        print_json(last | {"chain": fires} if args.chain else last)
    return 1 if _chain_failed(fires) else 0


def _report_start(
    context: CommandContext, request: TriggerRequest | RerunRequest, *, as_json: bool
) -> None:
    run_id = scheduler.send(context, request).run_id
    if isinstance(request, TriggerRequest) and context.history_or_none() is None:
        if as_json:
            print_json({"id": run_id, "task": request.task})
        else:
            print(escape_controls(f"triggered {request.task}"))
        return
    started = context.require_run(run_id)
    if as_json:
        print_json(started)
        return
    print(escape_controls(output.summary(started)))
    if started["status"] in OPEN_STATUSES:
        print_stderr(f"To watch it: {context.command('logs', '-f', run_id)}")


def _follow_chain(context: CommandContext, watcher: RunWatcher, first: Row) -> list[Row]:
    """Follow each fire that comes after the first, and return the last attempt of them all."""
    fires = {chains.fire_id(first): first}
    queue = [first]
    while True:
        for upstream in queue:  # it grows as followers are found
            for follower in chains.followers(context.history, upstream):
                if follower["id"] not in fires:
                    fires[follower["id"]] = last = watcher.follow_fire(follower)
                    queue.append(last)
        status = _chain_status(context, list(fires))
        queue = list(fires.values())
        found = (row["id"] for each in queue for row in chains.followers(context.history, each))
        if not fires.keys() >= set(found):
            continue
        if status and not status.is_open:
            for key in status.waiting:
                print_stderr(f"{key} has not run, as it also comes after other tasks")
            return queue
        watcher.sleep(output.POLL_INTERVAL_S)


def _chain_status(context: CommandContext, fire_ids: list[int]) -> ChainStatusReply | None:
    with contextlib.suppress(DaemonDownError):  # it may be restarting
        return scheduler.client(context).send(ChainStatusRequest(fire_ids=fire_ids))
    return None


def _chain_failed(fires: list[Row]) -> bool:
    """A job that found nothing to do has not failed, nor have those that were skipped for it."""
    nothing_to_do: set[int] = set()
    for fire in fires:
        follows_one = bool(nothing_to_do) and not nothing_to_do.isdisjoint(
            chains.upstream_ids(fire)
        )
        if fire["status"] == "skipped" and (follows_one or not fire_failed(fire)):
            nothing_to_do.add(chains.fire_id(fire))
        elif fire_failed(fire):
            return True
    return False
