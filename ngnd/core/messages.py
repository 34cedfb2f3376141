"""The encoding of messages between processes, and the protocol between a job and its supervisor.

A message is a JSON object on one line, and its `op` says what kind it is.

A Python, api or handler job starts before its tick, with two extra descriptors. On CHANNEL_FD it
reads its JobContext, loads what it can without running the user's code, and sends `ready`. It then
reads exactly one byte from GATE_FD: a byte means start, and end of file means exit. Later it sends:

    log        status (info, warning, error), value
    timing     label, started_at, duration_ms
    kv_set     key, value (a string, or null to delete)
    kv_put     id, key, value               as kv_set, in a fleet; answered once it is stored
    kv_get     id, key                      answered by {id, value}
    lock       id, name, wait (ms or null)  answered by {id, value: true or false}
    unlock     id (the lock's)              also gives up a wait
    vet        id, path (of a helper)       answered by {id, value: why others can change it}
    queue      path, name, dead, died_at, at   a queue's dead jobs, as counted then
    outcome    status, and any of reason, detail, skip_reason, result, retry, undone

A job that is to make its task's template first gets a context with only `template`, `target`,
`preload` and the secrets' names. It answers that with `ready` too, and then reads its own.

An answer may instead be {id, error}. The last `outcome` counts; without one, the exit status does.
Nothing that a job sends is trusted.
"""

from __future__ import annotations

import json
import os

TYPE_CHECKING = False  # spares each job the import of typing
if TYPE_CHECKING:
    from typing import Any, NotRequired, TypedDict

    Message = dict[str, Any]

    class TemplateOptions(TypedDict):
        """What each run that is forked from a task's template must have to itself."""

        own_keyring: bool

    class JobContext(TypedDict):
        """What a job is told about its run."""

        # {type: python, path, code, root_only: whether its helpers must be root's alone,
        #  and perhaps top and project: folders from which it may import too},
        # {type: api, url, method, headers: [[name, value]], body},
        # or {type: handler, key, registry: "module:attribute", path: its folder, root_only}
        target: dict[str, Any]
        task: str
        description: str
        run_id: int
        attempt: int
        trigger: str
        scheduled_for: int  # the time that the run is for
        params: dict[str, str]
        next_at: int | None
        slot_end: int | None  # the next fire, less the margin for winding down
        budget: int | None
        success_codes: list[int]
        retry_until: int | None  # a failure before this time would be retried
        secrets: list[str]  # the variables that an api target may use as ${NAME}
        file_secrets: list[str]  # those of them that hold the path of a file
        is_shared: bool  # its `ctx.kv` and `ctx.lock` are in a coordinator
        data_folder: str  # where the task's databases go; it exists
        database: str  # the name of the task's own database in that folder
        reports_queues: bool  # whether the supervisor takes `queue` messages
        inline: NotRequired[bool]  # for `ngn run:once --inline`: its log goes to stderr
        preload: NotRequired[list[str]]
        template: NotRequired[TemplateOptions]
        variables: NotRequired[dict[str, str]]  # the run's own, which a template is started without


GATE_FD = 3
CHANNEL_FD = 4
TEMPLATE_FD = 8  # between a task's template and its supervisor
MAX_PID_BYTES = 32  # the template answers on it with a pid, in decimal
PRELOAD_TIMEOUT_SIGNAL = 40  # a real-time signal: the job prints where its imports hang, and dies
# A template's NGN_RUN_ID. Each run writes its id and a NUL over the start of it, for
# /proc/PID/environ to show. The `=` makes what is left there a well-formed variable.
RUN_ID_PLACEHOLDER = "_" * 24 + "="

MAX_MESSAGE_BYTES = 4 << 20  # in one line from a job
MAX_RESULT_BYTES = 1 << 20  # as JSON
MAX_VALUE_CHARS = 512 << 10  # in a kv value
MAX_NAME_CHARS = 1000  # in a kv key, a lock's name or a timing's label
MAX_TIMINGS = 10_000  # per run
MAX_KEYS = 100_000  # kv keys that one run may set
COORDINATOR_WAIT_S = 60  # for which `ctx.kv` and `ctx.lock` wait in an outage


def encode(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"


def helper_folder(target: dict[str, Any]) -> str:
    """The folder from which a JobContext's Python or handler target imports its own modules."""
    path: str = target["path"]
    return os.path.dirname(path) if target["type"] == "python" else path


def package_folder(target: dict[str, Any]) -> str:
    """The highest folder that a target's relative imports can reach."""
    return target.get("top") or helper_folder(target)


class Decoder:
    """Turns a stream's bytes into messages. Raises ValueError on anything else."""

    def __init__(self, max_line_bytes: int | None = None) -> None:
        self._max_line_bytes = max_line_bytes
        self._partial = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        whole, newline, rest = data.rpartition(b"\n")
        lines = []
        if newline:
            lines = (self._partial + whole).split(b"\n")
            self._partial.clear()
        self._partial += rest
        limit = self._max_line_bytes
        if limit and any(len(line) > limit for line in (self._partial, *lines)):
            raise ValueError(f"a message is over {limit} bytes")
        try:
            messages = [json.loads(line.decode()) for line in lines]
        except RecursionError:
            raise ValueError("a message is nested too deeply") from None
        if not all(isinstance(message, dict) for message in messages):
            raise ValueError("a message is not a JSON object")
        return messages
