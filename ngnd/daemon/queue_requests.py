"""Serving `ngn queue`. A task's database is opened only by a process that is set up as its job."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from typing import TYPE_CHECKING, BinaryIO, cast

import ngnd
from ngnd.api.messages import QUEUE_ACTIONS, JobSetupReply, QueueReply, QueueRequest
from ngnd.core.problem import RefusedError
from ngnd.core.queues import QueueCount, decode_queue
from ngnd.core.spec import RunSpec
from ngnd.executor.attached import AttachedJob
from ngnd.scheduler.scheduler import Scheduler
from ngnd.system import clock

if TYPE_CHECKING:
    from ngnd.core.messages import Message

MAX_SHOWN_JOBS = 1000

_SCRIPT = os.path.join(os.path.dirname(ngnd.__file__), "runtime", "queue_boot.py")
_TIMEOUT_MS = 110_000  # longer than it waits for the database's lock
_MAX_REPLY_BYTES = 32 << 20
_MAX_ERROR_BYTES = 2000


async def serve_queue_request(
    request: QueueRequest, scheduler: Scheduler, setup: JobSetupReply
) -> QueueReply:
    """`setup` is that of the request's task."""
    if request.action not in QUEUE_ACTIONS:
        raise RefusedError(f"a queue takes {', '.join(QUEUE_ACTIONS)}, not {request.action}")
    if request.action in ("retry", "prune") and request.status not in ("done", "dead", "parked"):
        raise RefusedError(f"{request.action} takes jobs that are done, dead or parked")
    if not 0 <= request.limit <= MAX_SHOWN_JOBS:
        raise RefusedError(f"at most {MAX_SHOWN_JOBS:,} jobs can be shown at once")
    queue = QueueCount(request.path, request.name)
    if not scheduler.has_queue(request.task, queue):
        raise RefusedError(f"{request.task} has opened no queue {request.name} in {request.path}")
    reply = await _run_as_job(cast(RunSpec, setup.spec), request.to_wire())
    if reply.get("missing"):
        await scheduler.forget_queue(request.task, queue)
        raise RefusedError(f"{request.path} is gone, so queue {request.name} is no longer listed")
    if "error" in reply:
        raise RefusedError(f"cannot use queue {request.name} in {request.path}: {reply['error']}")
    counted = decode_queue(reply["count"])
    queue = queue._replace(dead=int(counted.dead), died_at=int(counted.died_at))
    await scheduler.queue_counted(request.task, queue, clock.now())
    return QueueReply.from_wire(reply)


async def _run_as_job(spec: RunSpec, request: Message) -> Message:
    """It has the job's user and sandbox, and nothing that is only for the task's own code."""
    spec["argv"] = [sys.executable, "-I", "-S", _SCRIPT]
    spec["env"], spec["secrets"], spec["env_files"] = {}, {}, []
    spec["cwd"] = spec["stdin"] = None
    spec["timeout"] = _TIMEOUT_MS
    with _memory_file() as stdin, _memory_file() as stdout, _memory_file() as stderr:
        os.pwrite(stdin.fileno(), json.dumps(request).encode(), 0)
        with contextlib.closing(AttachedJob(spec, None)) as job:
            outcome = await job.run([stdin.fileno(), stdout.fileno(), stderr.fileno()])
        if outcome.status != "success":
            output = os.pread(stderr.fileno(), _MAX_ERROR_BYTES, 0).decode(errors="replace")
            return {"error": f"{outcome.detail}\n{output}".strip()}
        size = os.fstat(stdout.fileno()).st_size
        if size > _MAX_REPLY_BYTES:
            return {"error": "those jobs are too large to show at once; ask for fewer"}
        reply: Message = json.loads(os.pread(stdout.fileno(), size, 0))
        return reply


def _memory_file() -> BinaryIO:
    return open(os.memfd_create("ngn-queue"), "r+b")
