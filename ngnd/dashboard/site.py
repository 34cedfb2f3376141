"""What every page works from: the history, the scheduler, and the request's arguments."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import urlencode

from flask import abort, g, request

from ngnd.api.client import ControlClient
from ngnd.api.database import open_history_or_empty
from ngnd.api.fleet_view import FleetView
from ngnd.api.history import MAX_ID, History, Row
from ngnd.api.status import SchedulerState, recorded_state, scheduler_state
from ngnd.api.task_states import TaskStates
from ngnd.api.wire import ControlRequest, ReplyT
from ngnd.core.audit import VIA_DASHBOARD
from ngnd.core.locations import Locations
from ngnd.core.problem import RefusedError, refuse_if_rejected
from ngnd.core.run import ALL_TASKS

PAGE_ROWS = 50
ACTION_TIMEOUT_S = 120  # a request may wait for the sources to be read, or for a queue
STATUS_TIMEOUT_S = 3  # every page waits this long for a scheduler that is stuck

_NO_SCHEDULER = "this history was opened by --db alone; add its project's --root"


@dataclass(frozen=True, slots=True)
class Site:
    """What one `ngn ui` serves."""

    history_path: str
    locations: Locations | None = None  # None unless its scheduler writes this history
    live_url: str | None = None  # of the endpoint that runs the editor's code
    coordinator: str | None = field(default=None, repr=False)  # a URL, which may hold a password

    def open_history(self) -> History:
        return open_history_or_empty(self.history_path)


class PageContext:
    """One request's view of the site. Nothing is read before a page asks for it."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.now = time.time_ns() // 1_000_000
        self._root = request.script_root
        self._opened = contextlib.ExitStack()

    @cached_property
    def history(self) -> History:
        history = self._opened.enter_context(contextlib.closing(self.site.open_history()))
        history.begin_snapshot()
        return history

    @cached_property
    def fleet(self) -> FleetView | None:
        url = self.site.coordinator
        return self._opened.enter_context(FleetView(url, self.history)) if url else None

    @cached_property
    def scheduler(self) -> SchedulerState:
        if self.site.locations is None:
            return recorded_state(self.history, _NO_SCHEDULER)
        return scheduler_state(self.site.locations, lambda: self.history, STATUS_TIMEOUT_S)

    @cached_property
    def pauses(self) -> dict[str, Row]:
        return {pause["task"]: pause for pause in self.history.pauses(self.now)}

    @cached_property
    def states(self) -> TaskStates:
        return TaskStates(self.history, self.now)

    def pause_of(self, key: str) -> Row | None:
        return self.pauses.get(key) or self.pauses.get(ALL_TASKS)

    def send(self, control_request: ControlRequest[ReplyT], timeout_s: float) -> ReplyT:
        if self.site.locations is None:
            raise RefusedError(_NO_SCHEDULER)
        client = ControlClient(self.site.locations.socket, VIA_DASHBOARD)
        return client.send(control_request, timeout_s)

    def link(self, path: str, /, **args: object) -> str:
        """A page's address. Keys go in the query, as a browser would tidy `a/../b` in a path."""
        query = urlencode({name: value for name, value in args.items() if value is not None})
        return f"{self._root}/{path}?{query}" if query else f"{self._root}/{path}"

    def close(self) -> None:
        self._opened.close()


def page_context() -> PageContext:
    current: PageContext = g.page_context
    return current


def int_arg(name: str, default: int = MAX_ID) -> int:
    text = request.values.get(name) or str(default)
    digits = text.removeprefix("-")
    if not (digits.isdecimal() and len(digits) < 20 and int(digits) <= MAX_ID):
        abort(400, f"{name} must be a whole number.")
    return int(text)


def choice_arg(name: str, allowed: Collection[str]) -> str | None:
    text = request.args.get(name) or None
    if text is not None and text not in allowed:
        abort(400, f"{name} must be one of: {', '.join(allowed)}.")
    return text


def task_or_404(key: str) -> Row:
    history = page_context().history
    task = history.task(key)
    if task is None:
        refuse_if_rejected(key, history.problems())
    return task or abort(404, f"There is no task {key[:100]}.")
