"""What the rest of ngnd may ask of a trigger, whatever its kind."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

if TYPE_CHECKING:
    from ngnd.core.definitions.values import ValueType
    from ngnd.core.run import Run, RunCause, TaskState
    from ngnd.core.timing import Calendar, Instant, Millis
    from ngnd.core.watch import FileWatch


class TriggerField(NamedTuple):
    """The field of a definition in which a trigger is written. Several kinds may share one."""

    name: str
    kind: ValueType
    summary: str
    aliases: tuple[str, ...] = ()


class Trigger(ABC):
    """When a task fires. The defaults here describe a trigger that never fires by itself.

    A trigger is an immutable value that many tasks may share. What it must remember of one task
    goes in that task's `TaskState`, which the engine passes to the `on_` methods and then stores.
    """

    __slots__ = ()

    field: ClassVar[TriggerField]
    # Fields whose value this kind decides, whatever the definition says.
    implied_fields: ClassVar[Mapping[str, object]] = {}
    # Its `catch_up`, unless the definition itself sets that or `grace`. None leaves the usual one.
    default_catch_up: ClassVar[str | None] = None
    # Whether each of its fires can be given values, so that a parameter may be `required`.
    can_be_given_params: ClassVar[bool] = False

    # Definitions

    @classmethod
    @abstractmethod
    def from_field(cls, value: Any, fields: Mapping[str, Any]) -> Trigger | None:
        """The trigger for the value of `field`, or None if the value is another kind's.

        `fields` has all the values of the definition. Raises InvalidError for a bad value.
        """

    def why_ineffective(self, name: str, value: Any) -> str | None:
        """Why another field's value would have no effect with this trigger, if it would not."""
        return None

    def warnings(self, now: Instant) -> Iterable[str]:
        """What is valid, but unlikely to be what its author meant."""
        return ()

    def with_full_paths(self, resolve: Callable[[str], str]) -> Trigger:
        """This trigger, with any path in it made a full one by `resolve`."""
        return self

    @property
    def must_remember(self) -> str | None:
        """What it cannot work without remembering across restarts, in words for an error."""
        return None

    def as_one_off(self) -> Trigger | None:
        """For a source that claims one-off jobs: the trigger to use, if this makes a task one."""
        return None

    @property
    def one_off_times(self) -> Sequence[Instant]:
        """Its fires, if they are claimed in the task's source, which then deletes the task."""
        return ()

    # Labels and words

    @property
    @abstractmethod
    def label(self) -> str:
        """The trigger in one line. The history and the ledger store it, so it must not change."""

    @classmethod
    @abstractmethod
    def from_label(cls, label: str, timezone: str) -> Trigger | None:
        """The trigger that has this label, or None if the label is another kind's."""

    def describe(self) -> str:
        """The trigger in words, for people."""
        return self.label

    @property
    def zone(self) -> str | None:
        """The time zone that `describe` needs named beside it, if it needs one."""
        return None

    # Planning

    @property
    def calendar(self) -> Calendar | None:
        """Its fires, if they are fixed in advance. Only those can be missed or caught up on."""
        return None

    def next_fire(self, state: TaskState, *, running: bool) -> Instant | None:
        """The next fire after the task's cursor, or None if no time is known yet.

        `running` is whether the task has a fire that is not over.
        """
        calendar = self.calendar
        return None if calendar is None else calendar.first_after(state.cursor)

    def owed_after_change(
        self, previous: Calendar | None, cursor: Instant, now: Instant
    ) -> list[Instant]:
        """Past fires that are still due, although the task is new or has had another trigger."""
        return []

    @property
    def file_watch(self) -> FileWatch | None:
        """The files whose arrival fires it."""
        return None

    @property
    def gap_after_run_ms(self) -> Millis | None:
        """The time that must pass between the end of any run and the next fire, if there is one."""
        return None

    @property
    def upstream(self) -> tuple[str, ...]:
        """The keys of the tasks that it follows, in the rounds of core/rounds.py."""
        return ()

    @property
    def needs_fleet_state(self) -> bool:
        """Whether it must know how runs ended on other hosts, which a claim alone cannot tell."""
        return False

    # Reactions

    def on_load(self, state: TaskState, boot: str, *, new_boot: bool) -> RunCause | None:
        """The task is enabled, and has just been loaded or edited. Returns a cause to fire now.

        `boot` is the id of this boot; `new_boot` is whether this is its first scheduler starting.
        """
        state.boot = ""
        return None

    def on_run_end(self, state: TaskState, run: Run) -> bool:
        """A fire of the task is over, `run` being its last attempt. True plans the task again."""
        return False

    # Comparison

    def _identity(self) -> object:
        """What two triggers of one kind have in common if they are equal."""
        return self.label

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.label}>"
