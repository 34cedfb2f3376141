"""What the engine holds for each task and each attempt, and what its parts share."""

from __future__ import annotations

import enum
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ngnd.core.launch import Handle
from ngnd.core.run import ALL_TASKS, BY_HAND, Outcome, Pause, Run, Standing, Trigger
from ngnd.core.task import Task
from ngnd.core.timing import Instant, Millis
from ngnd.engine.agenda import Agenda, Timer
from ngnd.engine.almanac import Almanac
from ngnd.engine.ports import Arbiter, Books, Executor, Listener

log = logging.getLogger("ngnd")


class Phase(enum.Enum):
    AHEAD = enum.auto()  # its tick has not come
    QUEUED = enum.auto()  # behind an earlier fire of its task
    WAITING = enum.auto()  # for a lock, for room, or for its time
    BIDDING = enum.auto()
    ADMITTED = enum.auto()  # through the gates; starts as soon as it is claimed
    RUNNING = enum.auto()
    OVER = enum.auto()


@dataclass(slots=True, eq=False)
class Slot:
    """A task's place in the engine. It outlives the definition, so a comeback finds its runs."""

    task: Task
    standing: Standing
    defined: bool = False
    version: str | None = None
    jitter: Millis = 0
    next_fire: Instant | None = None
    ahead: Attempt | None = None  # made ready for the next fire
    fires: tuple[Attempt, ...] = ()  # past their tick and not over, oldest first
    last_by_hand: Instant = 0  # its latest fire outside the calendar
    skipping: bool = False  # its last fire was skipped, so making the next ready may be in vain

    @property
    def next_due(self) -> Instant | None:
        return None if self.next_fire is None else self.next_fire + self.jitter


@dataclass(slots=True, eq=False)
class Attempt:
    slot: Slot
    task: Task
    run: Run
    phase: Phase = Phase.AHEAD
    handle: Handle | None = None
    claimed: bool = False
    written: bool = False  # it has a row
    adopted: bool = False
    env: Mapping[str, str] | None = None
    needs: tuple[str, ...] = ()  # the keys that only the arbiter can say have succeeded
    lingering: Outcome | None = None  # it has ended so, but its work goes on
    won: bool = False  # from the arbiter
    overran: bool = False
    last_try: bool = False
    called_off: str | None = None  # why it was killed, in case it turns out not to have started
    breaks: int = 0
    timer: Timer | None = None
    patience: Timer | None = None  # gives up on a lock or a bid

    @property
    def by_hand(self) -> bool:
        return self.run.trigger in BY_HAND

    @property
    def fire_id(self) -> int:
        return self.run.retry_of or self.run.id

    def cancel_timers(self) -> None:
        for timer in (self.timer, self.patience):
            if timer:
                timer.cancel()
        self.timer = self.patience = None


@dataclass(slots=True, kw_only=True)
class World:
    now: Callable[[], Instant]
    executor: Executor
    books: Books
    host: str
    listeners: Sequence[Listener] = ()
    arbiter: Arbiter | None = None
    max_running: int | None = None
    boot: str = ""
    # What the last scheduler left.
    last_id: int = 0
    standings: dict[str, Standing] = field(default_factory=dict)
    pauses: dict[str, Pause] = field(default_factory=dict)
    agenda: Agenda = field(default_factory=Agenda)
    almanac: Almanac = field(default_factory=Almanac)

    def new_id(self) -> int:
        self.last_id += 1
        return self.last_id

    def new_run(self, slot: Slot, fire: Instant, due: Instant, trigger: Trigger) -> Run:
        return Run(self.new_id(), slot.task.key, fire, trigger, due_at=due, version=slot.version)

    def pause_of(self, key: str) -> Pause | None:
        return self.pauses.get(key) or self.pauses.get(ALL_TASKS)

    def arbiter_of(self, task: Task, trigger: Trigger = "schedule") -> Arbiter | None:
        shared = not task.each_host and trigger not in ("reboot", "live")
        return self.arbiter if shared else None

    def stand(self, slot: Slot) -> None:
        self.books.stand(slot.task.key, slot.standing, slot.next_due)

    def tell(self, event: str, *arguments: Any) -> None:
        for listener in self.listeners:
            try:
                if hear := getattr(listener, event, None):
                    hear(*arguments)
            except Exception:
                log.exception("a listener failed on %r", event)
