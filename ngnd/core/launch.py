"""What passes between the engine and an executor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ngnd.core.run import Outcome, Run
from ngnd.core.task import Task
from ngnd.core.timing import Instant

if TYPE_CHECKING:
    from ngnd.core.messages import Message


class Launch(NamedTuple):
    """What an executor needs in order to prepare one run."""

    task: Task
    run: Run  # the engine's record, which an executor only reads
    next_at: Instant | None  # the task's next tick
    retry_until: Instant | None  # a failure before this time would be retried
    is_shared: bool = False  # its `ctx.kv` and `ctx.lock` are in a coordinator


class Placement(NamedTuple):
    """Where an executor has put a run."""

    executor: str | None
    unit: str | None = None  # its systemd scope
    address: str | None = None  # by which a later scheduler can adopt it


class RunHandle(Protocol):
    """Controls one prepared run. No method blocks, or calls back before it returns."""

    @property
    def placement(self) -> Placement:
        """The engine records this after `prepare`, and again on `ready`, when it is final."""

    def start(self, now: Instant) -> None:
        """Start the job. This is on the tick's path, so it must be as quick as it can be."""

    def discard(self) -> None:
        """It will not be started after all."""

    def kill(self, detail: str) -> None:
        """End a started run as `killed`."""

    def answer(self, request: int, value: object) -> None:
        """Reply to a job's `kv_get`, `kv_put` or `lock`."""

    def refuse(self, request: int, error: str) -> None:
        """Make one of those raise an error."""

    def kept(self) -> None:
        """The ledger has the outcome and the keys, though the history does not yet."""

    def stored(self, seq: int | None) -> None:
        """The history has the records up to `seq`; None means all of them, and the outcome."""


class RunEvents(Protocol):
    """What an executor tells the engine, on the engine's thread."""

    def ready(self, run_id: int) -> None:
        """It can be started. A run that could not be set up is ready too, and fails on starting."""

    def delayed(self, run_id: int, detail: str) -> None:
        """Its preparation is held up, for the reason given. This may be repeated."""

    def recorded(self, run_id: int, records: Sequence[Message]) -> None:
        """Logs, timings and stored keys, each with its `seq`."""

    def asked(self, run_id: int, request: Message) -> None:
        """A job's `kv_get`, `kv_put`, `lock` or `unlock`."""

    def ended(self, run_id: int, outcome: Outcome, *, lingers: bool = False) -> None:
        """If it `lingers`, the work could not be stopped, and counts as running until `gone`."""

    def gone(self, run_id: int) -> None:
        """The work of a run that lingered has now stopped."""

    def prepare_failed(self, run_id: int) -> None:
        """A prepared run was lost before it started, and may be prepared again."""


class AdoptionEvents(RunEvents, Protocol):
    """What an executor tells the engine about a run that an earlier scheduler prepared."""

    def resumed(self, run_id: int, started_at: Instant) -> None:
        """A run that is being adopted had started."""
