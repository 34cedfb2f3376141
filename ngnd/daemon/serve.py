"""Setting up the daemon's process: its signals, resource limits, interpreter and log."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import logging
import os
import resource
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace

from ngnd.api.messages import StatusReply
from ngnd.core.events import EventListener
from ngnd.core.settings import Settings
from ngnd.core.task import Task
from ngnd.core.text import escape_controls, one_line
from ngnd.daemon import setup
from ngnd.daemon.daemon import Daemon, DaemonMode
from ngnd.executor.host import probe_host
from ngnd.executor.pool import SupervisorPool
from ngnd.system import journal, memory

log = logging.getLogger("ngnd")

# A tick waits for up to this long for a thread that is parsing or writing.
_THREAD_SWITCH_INTERVAL_S = 0.0005
_GC_THRESHOLDS = (20_000, 20, 100)  # rare collections, as each one can delay a tick


def serve(
    settings: Settings,
    *,
    schedule: str | bool = True,
    fixed_tasks: Sequence[Task] = (),
    listeners: Sequence[EventListener] = (),
    on_ready: Callable[[StatusReply, str | None], None] | None = None,
) -> int:
    """Be the scheduler until stopped. Raises RefusedError if it cannot start.

    With `fixed_tasks`, only those tasks run, and no state is kept.
    """
    mode = DaemonMode(
        schedule=schedule, fixed_tasks=fixed_tasks, listeners=listeners, on_ready=on_ready
    )
    _log_to_stderr()
    memory.share_one_heap()
    with contextlib.ExitStack() as cleanup:
        if mode.fixed_tasks:
            settings = _with_temporary_state(settings, cleanup)
        state_dir = setup.open_state_dir(settings)
        cleanup.callback(state_dir.close)
        setup.lock_state_dir(state_dir, settings.locations.socket, on_demand=mode.on_demand)
        cleanup.enter_context(setup.history_link(settings))
        pool = SupervisorPool()
        pool.start()  # before tuning, so that jobs get the limits that this process started with
        cleanup.callback(pool.close)
        _tune_process()
        host = probe_host(settings.executor)
        if host.why_no_scopes and settings.executor == "auto" and on_ready is None:
            log.info("using the process executor: %s", host.why_no_scopes)

        async def run_daemon() -> None:
            daemon = Daemon(settings, mode, state_dir, host, pool)
            _handle_signals(daemon, mode)
            await daemon.serve()

        asyncio.run(run_daemon())
    return 0


def _with_temporary_state(settings: Settings, cleanup: contextlib.ExitStack) -> Settings:
    folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ngn-"))
    return replace(settings, locations=settings.locations._replace(state=folder, runtime=folder))


def _tune_process() -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    sys.setswitchinterval(_THREAD_SWITCH_INTERVAL_S)
    gc.set_threshold(*_GC_THRESHOLDS)
    gc.enable()


def _handle_signals(daemon: Daemon, mode: DaemonMode) -> None:
    loop = asyncio.get_running_loop()
    reloads: set[asyncio.Task[None]] = set()  # the loop keeps only weak references to tasks

    def reload() -> None:
        task = loop.create_task(daemon.reload())
        reloads.add(task)
        task.add_done_callback(reloads.discard)

    def terminate() -> None:
        if mode.fixed_tasks:  # it keeps no state, so no scheduler could adopt its runs
            daemon.drain(kill=True)
        else:
            daemon.stop()

    loop.add_signal_handler(signal.SIGTERM, terminate)
    loop.add_signal_handler(signal.SIGINT, daemon.drain)
    # On a terminal, SIGHUP means that the terminal has closed.
    loop.add_signal_handler(signal.SIGHUP, terminate if os.isatty(2) else reload)


class _LogFormatter(logging.Formatter):
    """One line for each message, with its priority if the journal is reading."""

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        text = escape_controls(text) if record.exc_info else one_line(text)
        if "JOURNAL_STREAM" not in os.environ or os.isatty(2):
            return f"ngnd: {text}"
        priorities = {logging.INFO: journal.INFO, logging.WARNING: journal.WARNING}
        return f"<{priorities.get(record.levelno, journal.ERROR)}>{text}"


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_LogFormatter())
    logging.basicConfig(handlers=[handler])
    log.setLevel(logging.INFO)
