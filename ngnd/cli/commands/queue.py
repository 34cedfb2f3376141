"""ngn queue"""

from __future__ import annotations

import argparse
import os
from typing import Any

from ngnd.api.history import Row
from ngnd.api.messages import QueueReply, QueueRequest
from ngnd.api.queues import known_queues
from ngnd.cli import arguments
from ngnd.cli.context import CommandContext
from ngnd.cli.on_demand import send_or_start
from ngnd.cli.table import print_facts, print_heading, print_table
from ngnd.cli.terminal import add_json_flag, cut, one_line, print_json, print_stderr
from ngnd.core import words
from ngnd.core.problem import RefusedError
from ngnd.core.suggest import did_you_mean

_STATUSES = ("ready", "leased", "done", "dead", "parked")
_DEFAULT_LIMIT = 20
_PAYLOAD_CELLS = 300


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "list   count the jobs of each queue that a task has opened\n"
        "show   print jobs and their errors, the latest first; the dead ones by default\n"
        "retry  make jobs ready again, with their attempts reset; the dead ones by default\n"
        "prune  delete jobs; give --status"
    )
    parser.add_argument(
        "action", choices=("list", "show", "retry", "prune"), help="what to do; see below"
    )
    parser.add_argument("name", nargs="?", metavar="QUEUE", help="the queue's name")
    parser.add_argument("--task", metavar="TASK", help="only among this task's queues")
    parser.add_argument("--db", metavar="FILE", help="only among this database's queues")
    parser.add_argument("--status", choices=_STATUSES, help="only jobs with this status")
    for flag, kind in (("--id", arguments.whole_number), ("--key", str), ("--group", str)):
        parser.add_argument(
            flag,
            type=kind,
            action="append",
            help=f"only jobs with this {flag[2:]}; may be repeated",
        )
    parser.add_argument(
        "--older-than",
        type=arguments.duration,
        metavar="DURATION",
        help="only jobs that have not changed for this long",
    )
    parser.add_argument(
        "--limit",
        type=arguments.whole_number,
        default=_DEFAULT_LIMIT,
        metavar="N",
        help=f"how many jobs to show (default: {_DEFAULT_LIMIT})",
    )
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    if args.action != "list" and args.name is None:
        args.misuse(f"{args.action} needs a queue's name")
    if args.action == "prune" and args.status is None:
        args.misuse("prune needs --status done, dead or parked")
    if args.action == "list" and any((args.status, args.id, args.key, args.group, args.older_than)):
        args.misuse("list counts all jobs; to choose among them, use show")
    context = CommandContext(args.root)
    queues = _find_queues(context, args)
    if args.action == "list":
        return _list(context, queues, as_json=args.json)
    if len(queues) > 1:
        files = ", ".join(queue["path"] for queue in queues)
        raise RefusedError(f"there is a queue {args.name} in each of {files}; give --task or --db")
    # A job that is named is shown whatever has become of it.
    is_named = args.action == "show" and (args.id or args.key)
    status = args.status or (None if is_named else "dead")
    reply = _send(
        context,
        queues[0],
        action=args.action,
        status=status,
        job_ids=args.id,
        keys=args.key,
        groups=args.group,
        older_than_ms=args.older_than,
        limit=args.limit,
    )
    if args.action == "show":
        _show(context, reply, args)
    elif args.json:
        print_json({"changed": reply.changed, "stats": reply.stats})
    else:
        verb = "retried" if args.action == "retry" else "pruned"
        print(f"{verb} {words.count(reply.changed, f'{status} job')}")
    return 0


def _find_queues(context: CommandContext, args: argparse.Namespace) -> list[Row]:
    """One row for each queue. Its `tasks` all open it, and it is reached as the first of them."""
    if args.task:
        context.require_task(args.task)
    rows = known_queues(context.history, args.task)
    if args.db:
        rows = [row for row in rows if row["path"] == os.path.realpath(args.db)]
    queues: dict[tuple[str, str], Row] = {}
    for row in sorted(rows, key=lambda row: (row["name"], row["path"], -row["dead"])):
        if args.name in (None, row["name"]):
            queue = {"name": row["name"], "path": row["path"], "tasks": []}
            queues.setdefault((row["name"], row["path"]), queue)["tasks"].append(row["task"])
    if args.name is not None and not queues:
        hint = did_you_mean(args.name, [row["name"] for row in rows])
        hint = hint or f"; see: {context.command('queue', 'list')}"
        raise RefusedError(f"no task has opened a queue {args.name}{hint}")
    return list(queues.values())


def _send(context: CommandContext, queue: Row, **fields: Any) -> QueueReply:
    request = QueueRequest(task=queue["tasks"][0], name=queue["name"], path=queue["path"], **fields)
    return send_or_start(context, request)


def _list(context: CommandContext, queues: list[Row], *, as_json: bool) -> int:
    counted = []
    for queue in queues:
        try:
            counted.append(queue | _send(context, queue, action="stats").stats)
        except RefusedError as error:
            print_stderr(f"ngn: {error}")
    if as_json:
        print_json(counted)
    elif counted:
        titles = ["QUEUE", *map(str.upper, _STATUSES), "OLDEST", "TASKS", "DATABASE"]
        print_table(titles, [_table_row(queue) for queue in counted], right=range(1, 7))
    elif not queues:
        print_stderr("no task has opened a queue yet")
    return 0 if len(counted) == len(queues) else 1


def _table_row(queue: Row) -> list[str]:
    age_ms = queue["oldest_age_ms"]
    return [
        one_line(queue["name"]),
        *(f"{queue[status]:,}" for status in _STATUSES),
        "-" if age_ms is None else words.short_duration(age_ms),
        one_line(", ".join(queue["tasks"])),
        one_line(queue["path"]),
    ]


def _show(context: CommandContext, reply: QueueReply, args: argparse.Namespace) -> None:
    if args.json:
        print_json(reply.jobs)
        return
    for job in reply.jobs:
        attempts = f"{job['attempts']} of {words.count(job['max_attempts'], 'attempt')}"
        when = words.relative(job["updated_at"], context.now)
        print_heading(f"job {job['id']}: {job['status']} after {attempts}, {when}")
        facts = {
            "Key": job["key"],
            "Group": job["group"],
            "Payload": cut(one_line(job["payload"]), _PAYLOAD_CELLS),
            "Error": job["last_error"],
        }
        print_facts([(label, text) for label, text in facts.items() if text], "  ")
    counts = ", ".join(f"{reply.stats[status]:,} {status}" for status in _STATUSES)
    print_stderr(f"{words.count(len(reply.jobs), 'job')} shown; the queue has {counts}")
