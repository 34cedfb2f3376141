"""Asking the scheduler, and telling whether there is one to ask."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from ngnd.cli.history import Reader
from ngnd.cli.terminal import remark
from ngnd.core.problem import RefusedError
from ngnd.store import queries
from ngnd.store.queries import Row
from ngnd.system import control

PATIENCE = 10  # seconds for an answer that takes the scheduler no work


class State(NamedTuple):
    info: Row | None  # pid, host, executor, started_at, version; None unless it is up
    fault: str | None  # why nothing is being scheduled
    health_errors: list[str]
    hung: bool = False


def state(reader: Reader) -> State:
    """How the scheduler is: by its own word, or for those who may not ask it, by the history's."""
    try:
        info = control.ask(reader.locations.socket, {"op": "status"}, PATIENCE)
    except (control.DaemonDownError, control.NotAllowedError) as error:
        row = queries.daemon(reader.db) if reader.has_history else None
        if row is None:
            return State(None, "the scheduler is not running", [])
        if not row.pop("alive"):
            return State(None, f"the scheduler is not running: pid {row['pid']} has died", [])
        if isinstance(error, control.DaemonDownError):
            return State(None, f"the scheduler (pid {row['pid']}) does not answer", [], hung=True)
        del row["identity"]
        with contextlib.suppress(OSError), open(reader.locations.health_errors) as file:
            return State(row, None, file.read().splitlines())
        return State(row, None, [])
    idle = "the scheduler is up for run:once alone, and schedules nothing"
    return State(info, idle if info["schedule"] is False else None, info.pop("troubles"))


def is_on_demand(reader: Reader) -> bool:
    """Whether the scheduler is one that run:once started, which plans no fires."""
    if reader.locations.root:
        with contextlib.suppress(RefusedError):
            return control.ask(reader.locations.socket, {"op": "status"}, 1)["schedule"] is False
    return False


def remark_if_not_reloaded(reader: Reader) -> None:
    """Definitions apply when they are saved, so people expect it of the settings too."""
    settings = reader.locations.settings
    with contextlib.suppress(OSError, RefusedError):
        saved_at = os.stat(settings).st_ctime_ns // 1_000_000
        info = control.ask(reader.locations.socket, {"op": "status"}, 1)
        if saved_at > info["settings_read_at"]:
            reload = reader.command("reload")
            remark(f"{settings} has changed since the scheduler read it; to apply it: {reload}")


@contextlib.contextmanager
def helpful(reader: Reader) -> Iterator[None]:
    """Say how to start a scheduler that turns out to be down."""
    try:
        yield
    except control.DaemonDownError as error:
        raise RefusedError(f"{error}; start it with: {reader.start_command}") from None


def ask(reader: Reader, op: str, **fields: object) -> Row:
    with helpful(reader):
        return control.ask(reader.locations.socket, {"op": op, **fields})
