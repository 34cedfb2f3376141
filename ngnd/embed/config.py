"""The options of an embedded schedule."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ngnd.core.timing import Millis
from ngnd.embed.hooks import CombinedHook
from ngnd.embed.types import ErrorHandler, NotFoundHandler
from ngnd.runtime.registry import Registry
from ngnd.sources.postgres import PostgresSource
from ngnd.sources.rows import RowParser
from ngnd.sources.sqlite import SqliteSource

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
    allow_empty: bool = False
    around: tuple[Callable[[], object], ...] = ()  # the outermost first
    tick_step_ms: Millis | None = None
    executor: ExecutorName = "auto"
    history: str | None = None

    @property
    def has_table(self) -> bool:
        """Whether the tasks are the rows of `task_definitions`, which `add` can then write."""
        source, parser = self.source, self.parser
        # Not a subclass of either, which may read rows in its own way.
        is_database = type(source) in (SqliteSource, PostgresSource) and not source.has_query
        return is_database and (parser is RowParser or type(parser) is RowParser)
