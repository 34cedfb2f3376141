"""A task: a definition that has been read, checked and given its defaults."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from ngnd.core.access import Access
from ngnd.core.blackout import Blackout, without_blackout
from ngnd.core.params import Param
from ngnd.core.syscalls import SyscallFilter
from ngnd.core.timing import Calendar, Millis
from ngnd.core.triggers.base import Trigger
from ngnd.core.units import DAY_MS

Pairs = tuple[tuple[str, str], ...]


@dataclass(frozen=True, slots=True)
class FileTarget:
    """A program and its arguments. A string `command` is here with its shell in front."""

    argv: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class ApiTarget:
    """An HTTP request to send."""

    url: str
    method: str = "POST"
    headers: Pairs = ()
    body: str | None = None


@dataclass(frozen=True, slots=True)
class HandlerTarget:
    """A Python function, by its key in the program's or the project's handlers."""

    key: str
    args: str | None = field(default=None, repr=False)  # a JSON object


@dataclass(frozen=True, slots=True)
class PythonTarget:
    """A task file. The code travels with the task, so the version recorded is the one that ran."""

    path: str
    code: str
    redacted_code: str  # for the history: the same lines, less the values that it must not hold


@dataclass(frozen=True, slots=True)
class Step:
    """One of `steps`, or `finally`. Where `user` or `cwd` is None, it has its task's."""

    name: str
    argv: tuple[str, ...]
    user: str | None = None
    cwd: str | None = None
    env: Pairs = ()  # on top of the task's, as are `secrets`
    secrets: Pairs = ()
    file_secrets: tuple[str, ...] = ()
    timeout: Millis | None = None
    success_codes: tuple[int, ...] = (0,)
    allow_failure: bool = False
    output: str | None = None  # the variable in which later steps get its last line of stdout


@dataclass(frozen=True, slots=True)
class StepsTarget:
    """Commands that run in order, as one run."""

    steps: tuple[Step, ...]


Target = FileTarget | StepsTarget | ApiTarget | HandlerTarget | PythonTarget
PROGRAM_TARGETS = (FileTarget, StepsTarget)  # these run without ngnd's job runtime


@dataclass(frozen=True, slots=True)
class Limits:
    """The most that a run may use. None leaves that resource unlimited."""

    memory: int | None = None  # bytes, swap included
    cpu: int | None = None  # percent of one core
    tasks: int | None = None  # processes and threads, as systemd's TasksMax counts them
    io_weight: int | None = None
    open_files: int | None = None
    output: int = 1 << 20  # bytes kept per run


@dataclass(frozen=True, slots=True)
class Sandbox:
    """What a job may see and change, apart from what its user's permissions say."""

    strict: bool
    writable: tuple[str, ...] = ()
    readable: tuple[str, ...] = ()
    network: bool = False
    syscalls: tuple[str, ...] = ()  # the lines of the filter, as written
    syscall_filter: SyscallFilter | None = None  # what those mean on this host
    protect: tuple[str, ...] | None = None  # if given, it takes only what these protections take


@dataclass(frozen=True, slots=True)
class Breaker:
    """A circuit breaker: after `after` failed fires in a row, fires start to be skipped."""

    after: int
    max_skip: int = 32


@dataclass(frozen=True, slots=True)
class Retry:
    """How often a failed fire is tried again, and how soon."""

    attempts: int = 1  # the first try included
    delay: Millis | None = None  # None backs off: 2, 4, 8 ... 30 seconds
    breaker: Breaker | None = None
    resume: bool | None = None  # start at the step that failed; core/steps.py has the default


@dataclass(frozen=True, slots=True)
class Notify:
    """Which channels get a task's alerts, and for which events. `notify: none` has no channels."""

    to: tuple[str, ...]
    failures: int = 1
    recovery: bool = True
    overrun: bool = False
    stale: Millis | None = None
    output: bool = False
    repeat: Millis | None = DAY_MS  # between the reminders of a fault
    slow: Millis | None = None


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a definition was read from."""

    source: str
    file: str  # a path, or what stands for one: a table, or a URL less its password
    line: int | None = None
    trusted: bool = True  # written by the daemon's own user, so files may be read on its behalf
    owner: str | None = None  # the account that its confined folder belongs to


@dataclass(frozen=True, kw_only=True)
class Task:
    """A checked definition, with every default filled in. ngn.d(5) describes the fields."""

    key: str
    timing: Trigger
    target: Target
    origin: Origin = Origin("", "")
    # JSON for the history, {field: [value as written, where it was set]}, with secrets left out.
    redacted_fields: str = "{}"
    # For each field that has a part left out: a checksum of its whole value. Never stored as it is.
    hidden_checksums: tuple[tuple[str, int], ...] = ()
    description: str = ""
    enabled: bool = True
    timezone: str = "UTC"
    blackout: Blackout | None = None  # from `active` and `except`
    except_files: tuple[str, ...] = ()  # the files whose dates are in `blackout`
    jitter: Millis = 0
    grace: Millis = 60_000
    catch_up: Literal["none", "last", "all"] = "none"
    success_codes: tuple[int, ...] = (0,)
    condition: tuple[str, ...] | None = None  # an argv
    final_step: Step | None = None  # the field `finally`, which is a keyword in Python
    user: str | None = None  # None: whoever runs the scheduler
    group: str | None = None
    cwd: str | None = None
    params: tuple[Param, ...] = ()
    env: Pairs = ()
    env_file: tuple[str, ...] = ()  # a later file's values win
    optional_env_files: tuple[str, ...] = ()  # those of them that need not exist
    stdin: str | None = None
    umask: int = 0o022
    nice: int | None = None
    ionice: int | Literal["idle"] | None = None
    python: str | None = None
    preload: tuple[str, ...] = ()
    secrets: Pairs = ()  # variable, file
    file_secrets: tuple[str, ...] = ()  # those variables that hold a copy's path, not the value
    timeout: Millis | None = DAY_MS
    kill_after: Millis = 10_000
    leftovers: Literal["kill", "wait"] = "kill"
    limits: Limits = Limits()
    sandbox: Sandbox | None = None
    allow_setuid: bool = True
    overlap: Literal["skip", "allow", "queue", "replace"] = "skip"
    requires: tuple[str, ...] = ()  # units and mount points
    wait: Millis = 600_000
    exclusive: tuple[str, ...] = ()
    lock_wait: Millis = 0
    retry: Retry = Retry()
    budget: Millis | None = None
    cascade: Literal["drain", "stop", "keep"] = "drain"
    notify: Notify | None = None
    ping: str | None = None
    each_host: bool = False
    access: Access | None = None
    hosts: tuple[str, ...] = ()  # labels, host names and globs of them; empty means any host
    # The definition, secrets and all, packed so that a last good version can be built again.
    packed_definition: str = field(default="", repr=False, compare=False)

    @property
    def calendar(self) -> Calendar | None:
        """Its trigger's fixed times, if it has any, less those of its blackout."""
        return self.timing.calendar if self.blackout is None else self._calendar_less_blackout

    @cached_property
    def _calendar_less_blackout(self) -> Calendar | None:
        return without_blackout(self.timing.calendar, self.blackout)

    @property
    def schedule_words(self) -> str:
        """When it fires, with any zone named. `words.for_reader` suits that to one reader."""
        text, zone = self.timing.describe(), self.timing.zone
        if self.blackout:
            text, zone = f"{text}, with exceptions", zone or self.timezone
        return f"{text} ({zone})" if zone else text

    if not TYPE_CHECKING:

        def __init__(self, *, key, timing, target, **given):
            """Store only the fields that differ from the class defaults, to save memory."""
            set_field, defaults = object.__setattr__, vars(Task)
            set_field(self, "key", key)
            set_field(self, "timing", timing)
            set_field(self, "target", target)
            for name, value in given.items():
                if value is not defaults[name]:
                    set_field(self, name, value)
