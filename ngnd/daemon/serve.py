"""Being the scheduler: the process's own concerns, such as signals, limits and its log."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ngnd.core.events import EventListener
from ngnd.core.settings import Settings
from ngnd.core.task import Task
from ngnd.daemon import state_dir
from ngnd.daemon.daemon import Daemon, DaemonMode
from ngnd.executor.host import HostCapabilities, probe_host
from ngnd.executor.pool import SupervisorPool
from ngnd.system import journal, memory

if TYPE_CHECKING:
    from ngnd.core.messages import Message

log = logging.getLogger("ngnd")


def serve(
    settings: Settings,
    *,
    schedule: str | bool = True,
    extra: Sequence[Task] = (),
    listeners: Sequence[EventListener] = (),
    on_ready: Callable[[Message], None] | None = None,
) -> int:
    """Block until stopped. Raises RefusedError if it cannot start."""
    _log_to_stderr()
    memory.share_one_heap()
    with contextlib.ExitStack() as stack:
        if extra:
            import tempfile

            state = stack.enter_context(tempfile.TemporaryDirectory(prefix="ngn-"))
            settings = replace(
                settings, locations=settings.locations._replace(state=state, runtime=state)
            )
        stack.callback(os.close, state_dir.lock_state_dir(settings, on_demand=schedule is False))
        pool = SupervisorPool()  # first, as jobs get the limits that we started with
        pool.start()
        stack.callback(pool.close)
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        # A tick must not wait long for a thread that is parsing or writing.
        sys.setswitchinterval(0.0005)
        gc.set_threshold(20_000, 20, 100)
        gc.enable()
        host = probe_host(settings.executor)
        if host.why_no_scopes and settings.executor == "auto" and on_ready is None:
            log.info("using the process executor: %s", host.why_no_scopes)
        role = DaemonMode(schedule=schedule, extra=extra, listeners=listeners, on_ready=on_ready)
        asyncio.run(_serve(settings, role, host, pool))
    return 0


async def _serve(
    settings: Settings, role: DaemonMode, host: HostCapabilities, pool: SupervisorPool
) -> None:
    loop, daemon = asyncio.get_running_loop(), Daemon(settings, role, host, pool)
    reloads: set[asyncio.Task[None]] = set()

    def reload() -> None:
        reloads.add(task := loop.create_task(daemon.reload()))
        task.add_done_callback(reloads.discard)

    # Nobody will adopt the runs of a scheduler that keeps no state.
    leave = (lambda: daemon.drain(kill=True)) if role.extra else daemon.leave
    loop.add_signal_handler(signal.SIGTERM, leave)
    loop.add_signal_handler(signal.SIGINT, daemon.drain)
    loop.add_signal_handler(signal.SIGHUP, leave if os.isatty(2) else reload)
    await daemon.serve()


class _Lines(logging.Formatter):
    """One line for each message, with its priority if the journal is reading."""

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        if not record.exc_info:
            text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
        if "JOURNAL_STREAM" not in os.environ or os.isatty(2):
            return f"ngnd: {text}"
        levels = {logging.INFO: journal.INFO, logging.WARNING: journal.WARNING}
        return f"<{levels.get(record.levelno, journal.ERROR)}>{text}"


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines())
    logging.basicConfig(handlers=[handler])
    log.setLevel(logging.INFO)
