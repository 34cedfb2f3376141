"""The settings, once read and checked. Paths in them are absolute."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ngnd.core.locations import Locations
from ngnd.core.problem import Problem
from ngnd.core.timing import Millis
from ngnd.core.units import DAY_MS


@dataclass(frozen=True, slots=True)
class Retention:
    """How much history is kept."""

    age: Millis = 30 * DAY_MS
    size: int = 1 << 30  # bytes
    keep: int = 20  # each task's latest runs stay, whatever their age


@dataclass(frozen=True, slots=True, kw_only=True)
class SourceSettings:
    """One source of definitions: where it is, how it is read, and what its tasks may do."""

    name: str  # its identity across reloads and restarts
    type: Literal["folder", "file", "sqlite", "postgres", "http"]
    location: str = field(repr=False)  # a path or a URL
    query: str | None = None
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    sync: Millis = 60_000
    timeout: Millis = 10_000
    match: tuple[str, ...] = ()  # for a folder: patterns of the full paths to read
    optional: bool = False  # it need not exist, unless it has tasks
    # None: its writers are the scheduler's own user. Otherwise its tasks get only what is here.
    users: tuple[str, ...] | None = None
    channels: tuple[str, ...] = ()
    locks: tuple[str, ...] = ()
    ping: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """The contents of `ngn.yaml`, with defaults filled in."""

    locations: Locations
    db_path: str
    match: tuple[str, ...] = ()
    env_file: str | None = None
    executor: Literal["auto", "scope", "process"] = "auto"
    sources: tuple[SourceSettings, ...] = ()  # with the default folder and database
    handlers: str | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    max_running: int | None = None
    retention: Retention = Retention()
    channels: Mapping[str, Any] = field(default_factory=dict)
    coordinator: str | None = None
    labels: tuple[str, ...] = ()
    metrics_listen: tuple[str, int] | None = None
    port: int | None = None
    # The file's content, if it is fit to become the last good version.
    text: bytes | None = field(default=None, repr=False, compare=False)
    problem: Problem | None = None  # set if the file cannot be used, and these stand in for it
