"""The options of an embedded schedule."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ngnd.core.timing import Millis
from ngnd.embed.hooks import CombinedHook
from ngnd.embed.types import ErrorHandler, NotFoundHandler
from ngnd.runtime.registry import Registry

ExecutorName = Literal["auto", "scope", "process"]


@dataclass(frozen=True, slots=True, kw_only=True)
class ScheduleOptions:
    """What the steps of a `Schedule` chain have set. See ngn-embedding(7) for each."""

    injects: Mapping[str, Callable[[], object]] = field(default_factory=dict)
    source: Any = None
    parser: Any = None
    registry: Registry = field(default_factory=Registry.empty)
    hook: type[CombinedHook] = CombinedHook
    coordinator: Any = field(default=None, repr=False)  # a URL may hold a password
    on_error: ErrorHandler | None = None
    not_found: NotFoundHandler | None = None
    defaults: Mapping[str, Any] = field(default_factory=lambda: {"timeout": "30s"})
    sync_interval_ms: Millis | None = 60_000
    tick_step_ms: Millis | None = None
    executor: ExecutorName = "auto"
    history: str | None = None
