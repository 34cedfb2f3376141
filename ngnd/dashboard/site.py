"""What every page works from: the history, the scheduler, and the request's arguments."""

from __future__ import annotations

import os
import sqlite3
import time
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple
from urllib.parse import urlencode

from flask import abort, g, request

from ngnd.core.locations import Locations
from ngnd.core.problem import RefusedError
from ngnd.core.run import ALL_TASKS
from ngnd.store import queries, schema
from ngnd.store.insights import LAST_ID
from ngnd.store.queries import Row
from ngnd.system import control
from ngnd.system.sqlite import MEMORY, open_readonly, open_writable

PAGE = 50  # rows


@dataclass(frozen=True, slots=True)
class Site:
    history: str
    locations: Locations | None = (
        None  # None unless its scheduler is the one that writes this history
    )
    live: str | None = None  # the live endpoint's URL

    def open(self) -> sqlite3.Connection:
        """The history, read-only. Until a scheduler has made it, an empty one stands in."""
        if os.path.exists(self.history):
            db = open_readonly(self.history)
            db.text_factory = lambda raw: raw.decode(errors="replace")
            if schema.check_readable(db):
                return db
            db.close()
        db = open_writable(MEMORY, 0, 0)
        schema.migrate(db, MEMORY)
        return db


class Scheduler(NamedTuple):
    up: bool
    facts: Row  # host, executor, started_at, version and, if it answered, troubles
    barred: str | None  # why it takes no orders from here


class Visit:
    """One request's view of the site. Nothing is read before a page asks for it."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.now = time.time_ns() // 1_000_000
        self._root = request.script_root

    @cached_property
    def db(self) -> sqlite3.Connection:
        db = self.site.open()
        db.execute("BEGIN")  # so that all parts of a page are of one moment
        return db

    @cached_property
    def scheduler(self) -> Scheduler:
        try:
            return Scheduler(True, self.order({"op": "status"}, 3), None)
        except RefusedError as error:
            row = queries.daemon(self.db) or {}
            return Scheduler(bool(row.get("alive")), row, str(error))

    @cached_property
    def pauses(self) -> dict[str, Row]:
        return {pause["task"]: pause for pause in queries.pauses(self.db, self.now)}

    def pause_of(self, key: str) -> Row | None:
        return self.pauses.get(key) or self.pauses.get(ALL_TASKS)

    def order(self, message: Row, seconds: float) -> Row:
        if self.site.locations is None:
            raise RefusedError("this history was opened by --db alone; add its project's --root")
        return control.ask(self.site.locations.socket, message, seconds)

    def link(self, path: str, **args: object) -> str:
        """A page's address. Keys go in the query, as a browser would tidy `a/../b` in a path."""
        query = urlencode({name: value for name, value in args.items() if value is not None})
        return f"{self._root}/{path}?{query}" if query else f"{self._root}/{path}"

    def close(self) -> None:
        if "db" in vars(self):
            self.db.close()


def visit() -> Visit:
    current: Visit = g.visit
    return current


def number(name: str, default: int = LAST_ID) -> int:
    text = request.values.get(name) or str(default)
    digits = text.removeprefix("-")
    if not (digits.isdecimal() and len(digits) < 20 and int(digits) <= LAST_ID):
        abort(400, f"{name} must be a whole number.")
    return int(text)


def choice(name: str, allowed: Collection[str]) -> str | None:
    text = request.args.get(name) or None
    if text is not None and text not in allowed:
        abort(400, f"{name} must be one of: {', '.join(allowed)}.")
    return text


def known_task(key: str) -> Row:
    return queries.task(visit().db, key) or abort(404, f"There is no task {key[:100]}.")
