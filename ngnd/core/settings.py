"""The settings, once read and checked. Paths in them are absolute."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ngnd.core.place import Place
from ngnd.core.timing import Millis


@dataclass(frozen=True, slots=True)
class Retention:
    age: Millis = 30 * 86_400_000
    size: int = 1 << 30  # bytes
    keep: int = 20  # each task's latest runs stay, whatever their age


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    place: Place
    db_path: str
    match: tuple[str, ...] = ()
    env_file: str | None = None
    executor: Literal["auto", "scope", "process"] = "auto"
    sources: tuple[Any, ...] = ()
    handlers: str | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    max_running: int | None = None
    retention: Retention = Retention()
    channels: Mapping[str, Any] = field(default_factory=dict)
    coordinator: str | None = None
    metrics_listen: tuple[str, int] | None = None
    port: int | None = None
