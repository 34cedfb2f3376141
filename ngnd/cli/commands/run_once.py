"""ngn run:once"""

from __future__ import annotations

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from functools import partial

from ngnd.cli import scheduler
from ngnd.cli.defined import concerns
from ngnd.cli.history import Reader
from ngnd.cli.terminal import add_json_flag, print_json, remark
from ngnd.cli.watch import Watch, failed
from ngnd.core.problem import Problem, RefusedError
from ngnd.store import queries
from ngnd.store.queries import Row
from ngnd.system import control

START_PATIENCE = 120  # seconds; a project may have many tasks to read
RETRY_EVERY = 0.01


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "It works with or without `ngn run`, and shares its locks and history.\n"
        "Exits 1 if a task fails. Ctrl-C kills the run."
    )
    parser.add_argument(
        "pattern", metavar="PATTERN", help="a key, a task's file, or a glob of either; quote it"
    )
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    reader = Reader(args.root)
    # Reloading first, a file that was saved a moment ago is the one that runs.
    problems = [Problem(*fields) for fields in _ask(reader, "reload")["problems"]]
    keys = _ask(reader, "match", pattern=args.pattern)["tasks"]
    if not keys:
        for problem in problems:
            remark(str(problem))
        if problems:
            raise RefusedError(f"no valid task matches {args.pattern}")
        raise reader.unknown_task(args.pattern, _ask(reader, "match", pattern="**")["tasks"])
    _refuse_stale(reader, keys, problems)
    ends = [_run_to_end(reader, key, quiet=args.json) for key in keys]
    if args.json:
        print_json(ends)
    return 1 if any(map(failed, ends)) else 0


def _refuse_stale(reader: Reader, keys: list[str], problems: list[Problem]) -> None:
    """Someone who is trying out an edit must not be shown the last good version's success."""
    for key in keys if problems else ():
        task = (reader.has_history and queries.task(reader.db, key)) or {"key": key, "file": None}
        if own := [str(problem) for problem in problems if concerns(problem, task)]:
            remark("\n".join(own))
            raise RefusedError(f"the latest edit to {key} is rejected, so nothing was run")


def _run_to_end(reader: Reader, key: str, *, quiet: bool) -> Row:
    ensure = partial(_ask, reader, "status")  # one that was started on demand may have left
    watch = Watch(reader, quiet=quiet, revive=ensure if reader.locations.root else None)
    ensure()
    # A project passes on its caller's variables, but never to another user's jobs.
    mine = reader.locations.root and os.stat(reader.locations.socket).st_uid == os.getuid()
    try:
        return watch.trigger(key, trigger="once", env=dict(os.environ) if mine else None)
    except (KeyboardInterrupt, BrokenPipeError):
        if watch.run_id:
            with contextlib.suppress(RefusedError):
                scheduler.ask(reader, "kill", run=watch.run_id)
        raise


def _ask(reader: Reader, op: str, **fields: object) -> Row:
    """Ask the scheduler. A project that has none gets one that schedules nothing."""
    request = {"op": op, **fields}
    if reader.locations.root is None:
        return scheduler.ask(reader, op, **fields)
    with contextlib.suppress(control.DaemonDownError):
        return control.ask(reader.locations.socket, request)
    with tempfile.TemporaryFile() as said:
        # -P: a project's own files must not be imported in place of the scheduler's.
        child = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "ngnd.cli.service",
                "--root",
                reader.locations.root,
                "--on-demand",
            ],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=said,
            start_new_session=True,
        )
        deadline = time.monotonic() + START_PATIENCE
        gone = False
        while not gone and time.monotonic() < deadline:
            gone = child.poll() is not None  # one more try: it may have made way for another
            with contextlib.suppress(control.DaemonDownError):
                return control.ask(reader.locations.socket, request)
            time.sleep(RETRY_EVERY)
        said.seek(0)
        why = said.read().decode(errors="replace").strip().removeprefix("ngnd: ")
    raise RefusedError(why or "the scheduler did not start")
