"""Starting a project's scheduler for a command that needs one."""

from __future__ import annotations

import contextlib
import subprocess
import sys
import tempfile
import time

from ngnd.api.client import DaemonDownError
from ngnd.api.wire import ControlRequest, ReplyT
from ngnd.cli import scheduler
from ngnd.cli.context import CommandContext
from ngnd.core.problem import RefusedError

START_TIMEOUT_S = 120  # a project may have many tasks to read
CONNECT_RETRY_S = 0.01


def send_or_start(context: CommandContext, request: ControlRequest[ReplyT]) -> ReplyT:
    """Send a request. A project that has no scheduler gets one that schedules nothing."""
    if context.locations.root is None:
        return scheduler.send(context, request)
    with contextlib.suppress(DaemonDownError):
        return scheduler.client(context).send(request)
    with tempfile.TemporaryFile() as stderr_file:
        # -P: a project's own files must not be imported in place of the scheduler's.
        child = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "ngnd.cli.service",
                "--root",
                context.locations.root,
                "--on-demand",
            ],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=stderr_file,
            start_new_session=True,
        )
        deadline = time.monotonic() + START_TIMEOUT_S
        exited = False
        while not exited and time.monotonic() < deadline:
            exited = child.poll() is not None  # one more try: it may have made way for another
            with contextlib.suppress(DaemonDownError):
                return scheduler.client(context).send(request)
            time.sleep(CONNECT_RETRY_S)
        stderr_file.seek(0)
        why = stderr_file.read().decode(errors="replace").strip().removeprefix("ngnd: ")
    raise RefusedError(why or "the scheduler did not start")
