"""Opening a scheduler's store, and joining it to the engine and the observer."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable

from ngnd.core.settings import Retention
from ngnd.engine.state import EngineContext
from ngnd.executor import discovery
from ngnd.scheduler.config import SchedulerObserver, StorageConfig
from ngnd.store.history_file import HistoryFile
from ngnd.store.sqlite_store import SqliteStore
from ngnd.system.identity import boot_id


def open_store(
    storage: StorageConfig,
    retention: Retention,
    context: EngineContext,
    get_observer: Callable[[], SchedulerObserver],
) -> SqliteStore:
    """Open the ledger and the history, and give `context` the state that they hold."""
    context.boot = boot_id()
    history = HistoryFile(
        path=storage.history_path,
        host=context.host,
        executor=storage.executor_name,
        group=storage.reader_gid,
    )
    state_dir = storage.state_dir
    survey = functools.partial(discovery.survey, state_dir.spools)
    store = SqliteStore(state_dir.ledger, history, retention, context.boot, survey)

    def report_health() -> None:
        get_observer().health_changed("history", "; ".join(store.health.errors.values()) or None)

    def report_rebuilt(notice: str | None) -> None:
        with contextlib.suppress(OSError):  # it may have gone together with the ledger
            os.mkdir(state_dir.spools, 0o700)
        get_observer().ledger_rebuilt(notice)

    store.health.on_error = report_health
    store.health.on_rebuilt = report_rebuilt
    store.on_definition_events = lambda events: get_observer().events_recorded(events)
    context.store = store
    context.last_id = store.recovered.last_id
    context.task_states = store.recovered.task_states
    context.pauses = store.recovered.pauses
    context.unknown_until = store.recovered.unknown_until
    return store
