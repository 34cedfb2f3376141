"""The interfaces through which the engine reaches everything outside it.

The engine is a plain state machine on one thread. It never blocks: slow work is asked for through
these ports, and answered later, on that thread, by a callback.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from ngnd.core.chains import UpstreamFire
from ngnd.core.faults import Fault
from ngnd.core.fleet import ClaimRequest, ClaimResult
from ngnd.core.launch import AdoptionEvents, Launch, RunEvents, RunHandle
from ngnd.core.requirements import Unmet
from ngnd.core.run import Outcome, Pause, Run, TaskState
from ngnd.core.task import Task
from ngnd.core.timing import Instant, Millis

if TYPE_CHECKING:
    from ngnd.core.messages import Message


class Executor(Protocol):
    """Runs jobs."""

    def lead_time_ms(self, task: Task, burst_size: int, /) -> Millis:
        """How long before its tick to prepare a run, if `burst_size` runs share that tick."""

    def prepare(self, launch: Launch, events: RunEvents) -> RunHandle:
        """Get a run ready, but do not start it. `events.ready` follows, after this returns.

        A handle with `instant = True` is ready as soon as it is made, and does not say so.
        """


class Adopter(Protocol):
    """Reconnects to the jobs that an earlier scheduler left."""

    def adopt(self, run: Run, events: AdoptionEvents) -> RunHandle:
        """Find a claimed run. `resumed`, `ended` or `prepare_failed` follows."""


class RequirementProbe(Protocol):
    """Looks at the host's units and mount points."""

    def find_unmet(
        self, requirements: Collection[str], done: Callable[[Mapping[str, Unmet]], None]
    ) -> None:
        """`done` always follows, later, with those that are not met."""


class KeyStore(Protocol):
    """Keeps the values of `ctx.kv`, apart for each task."""

    def write_keys(self, run: Run, values: Mapping[str, str | None]) -> str | None:
        """Set some keys, or with None delete them, as durably as the run's outcome will be stored.

        Returns why that cannot be done, and then changes nothing.
        """

    def read_key(self, run: Run, key: str, done: Callable[[str | None, str | None], None]) -> None:
        """Read a key, as of every write so far. `done` soon gets its value, and any error."""


class Store(KeyStore, Protocol):
    """Where the engine writes. Writes keep their order; those of one step are all or nothing."""

    def claim(self, run: Run, done: Callable[[str | None], None], *, needed_by: Instant) -> None:
        """Record, safely against a power cut, that this run may start. `done` gets any error.

        The store may hold it back to share a transaction with other claims, but aims to have it
        on disk by `needed_by`.
        """

    def withdraw(self, run: Run, done: Callable[[], None]) -> None:
        """Forget the claim of a run that never started."""

    def save(
        self,
        run: Run,
        done: Callable[[], None] | None = None,
        *,
        delayed: Callable[[], None] | None = None,
    ) -> None:
        """Write the run's row. `done` is called once the history has it, or is sure to get it.

        Before that, `delayed` is called if the ledger has it but the history cannot be written.
        """

    def reserve_result(self, result: str) -> str | None:
        """Make room for the result of a run that is about to be saved, or say why there is none."""

    def save_task_state(
        self, key: str, task_state: TaskState | None, next_at: Instant | None
    ) -> None:
        """Store a task's state, or with None delete it."""

    def define(self, task: Task, now: Instant) -> str | None:
        """Store a new or changed task, and return the digest of its version."""

    def undefine(self, key: str) -> None:
        """Mark a task as removed."""

    def pause(self, key: str, pause: Pause | None) -> None:
        """Store a pause, or with None end it."""

    def lock(self, name: str, holder: Run | None, now: Instant) -> None:
        """Store which run holds a lock, for display. None means that it is free."""

    def record(self, run: Run, records: Sequence[Message], done: Callable[[], None]) -> None:
        """Write a run's logs and timings. `done` follows those, and all earlier writes."""


class ClaimCoordinator(Protocol):
    """Decides between schedulers that share their tasks."""

    def delay(self, key: str, scheduled_for: Instant) -> Millis:
        """How long to delay this claim, so that work spreads over the hosts. Never blocks."""

    def claim(
        self, requests: Sequence[ClaimRequest], done: Callable[[Sequence[ClaimResult]], None], /
    ) -> None:
        """Claim one tick's fires. `done` always follows, later, with a result for each."""

    def release(self, task: Task, run: Run, outcome: Outcome) -> None:
        """A fire that this scheduler won, or may have won before a restart, is over."""

    def report_skipped(self, task: Task, run: Run) -> None:
        """This scheduler wrote a skipped row for fires that it did not win."""

    def read_upstream(
        self, follower: str, keys: Sequence[str], done: Callable[[Sequence[UpstreamFire]], None]
    ) -> None:
        """Read the latest fires of a follower's upstream tasks, on all hosts.

        `done` follows later, once the coordinator has every outcome that was released before.
        """


class SharedState(Protocol):
    """What hosts share through a database coordinator, besides their claims.

    Each `done` follows later. Its last argument is an error, as when an outage lasts too long.
    """

    def read_key(
        self, task: Task, run: Run, key: str, done: Callable[[str | None, str | None], None]
    ) -> None:
        """As `KeyStore.read_key`."""

    def write_keys(
        self,
        task: Task,
        run: Run,
        write_id: str,
        values: Mapping[str, str | None],
        done: Callable[[str | None], None],
    ) -> None:
        """`done` follows the commit. Repeating the run's last `write_id` does nothing."""

    def take_lock(
        self, run: Run, name: str, wait: Millis | None, done: Callable[[bool, str | None], None]
    ) -> None:
        """Take a job's lock on all hosts. The run must have it on this one."""

    def restore_lock(self, run: Run, name: str) -> None:
        """An adopted job holds this lock."""

    def release_lock(self, run: Run, name: str) -> None:
        """Release it, or stop waiting for it."""

    def offer(self, run: Run) -> None:
        """Have a follower's fire run by a host that its `hosts` matches."""

    def acknowledge(self, key: str, faults: Sequence[Fault]) -> None:
        """Have every host count these faults as acknowledged."""
