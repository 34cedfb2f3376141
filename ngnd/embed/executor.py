"""The embedded executor: handlers run inside the program, and all else under a supervisor."""

from __future__ import annotations

import asyncio
import functools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from ngnd.core.launch import AdoptionEvents, Launch, RunEvents, RunHandle
from ngnd.core.problem import RefusedError
from ngnd.core.run import Outcome, Run
from ngnd.core.task import PROGRAM_TARGETS, HandlerTarget, Task
from ngnd.core.timing import Millis
from ngnd.embed.config import ScheduleOptions
from ngnd.executor.host import HostCapabilities, probe_host
from ngnd.executor.inline import INLINE, BoundHandler, InlineExecutor
from ngnd.executor.specs import ExecutorConfig, job_context
from ngnd.executor.supervised import SupervisedExecutor
from ngnd.runtime.handler_context import HandlerContext
from ngnd.runtime.results import describe, storable, trace

if TYPE_CHECKING:
    from ngnd.core.messages import JobContext, Message

CLAIM_LEAD_MS = 250  # with a history, a claim has to reach the disk before its tick
_SUCCESS = Outcome(status="success")  # shared, as most handlers return nothing


class EmbeddedExecutor:
    """Sends each run to the inline executor or, made on first use, the supervised one."""

    def __init__(self, options: ScheduleOptions) -> None:
        self.spool_dir: str | None = None
        self._options = options
        self._tokens: Mapping[str, object] = {}
        self._inline = InlineExecutor(
            self._bind_handler, self._handler_outcome, trace if options.history else None
        )
        self._host: HostCapabilities | None = None
        self._supervised: SupervisedExecutor | None = None

    def bind_handlers(self, tokens: Mapping[str, object]) -> None:
        """Make the registry's handlers ready to run, with the schedule's tokens."""
        self._tokens = tokens

    def _bind_handler(self, launch: Launch) -> BoundHandler | None:
        assert isinstance(launch.task.target, HandlerTarget)
        if (handler := self._options.registry.resolve(launch.task.target.key)) is None:
            return None
        context = None
        if handler.wants_context:
            context = HandlerContext(functools.partial(_describe_run, launch), self._tokens)
        call = functools.partial(handler, context, self._options.around, self._inline.loop)
        return BoundHandler(call, handler.is_async, context._abort if context else None)

    def probe_host(self) -> HostCapabilities:
        """This blocks the first time. A program that has only handlers never calls it."""
        self._host = self._host or probe_host(self._options.executor)
        return self._host

    def why_cannot_run(self, task: Task) -> str | None:
        """Why this host cannot run the task, if it cannot."""
        if isinstance(task.target, HandlerTarget):
            return None
        try:
            return self.probe_host().why_cannot_run(task)
        except RefusedError as error:
            return str(error)

    @property
    def supervised(self) -> SupervisedExecutor:
        if self._supervised is None:
            self._supervised = SupervisedExecutor(
                self.probe_host(), ExecutorConfig(spools=self.spool_dir)
            )
        return self._supervised

    def lead_time_ms(self, task: Task, burst_size: int) -> Millis:
        if not isinstance(task.target, HandlerTarget):
            return self.supervised.lead_time_ms(task, burst_size)
        return self._inline.lead_time_ms(task, burst_size) + (
            CLAIM_LEAD_MS if self._options.history else 0
        )

    def prepare(self, launch: Launch, events: RunEvents) -> RunHandle:
        if isinstance(launch.task.target, HandlerTarget):
            return self._inline.prepare(launch, events)
        collector: Any = _RawResultCollector(launch.task, events)
        return self.supervised.prepare(launch, collector)

    def adopt(self, run: Run, events: AdoptionEvents) -> RunHandle:
        executor = self._inline if run.address == INLINE else self.supervised
        return executor.adopt(run, events)

    async def wait_for_adoption(self, timeout_s: float) -> None:
        if self._supervised:
            await self._supervised.wait_for_adoption(timeout_s)
        await asyncio.sleep(0)  # the inline executor reports its runs as lost on the next turn

    def _handler_outcome(self, result: object, error: BaseException | None) -> Outcome:
        if error is not None:
            return Outcome(status="failure", reason="throw", detail=describe(error), raw=error)
        if result is None:
            return _SUCCESS
        if not self._options.history:
            return Outcome(status="success", raw=result)
        try:
            return Outcome(status="success", raw=result, result=json.dumps(storable(result)))
        except Exception as failure:
            return Outcome(
                status="success", raw=result, detail=f"its result was not kept: {failure}"
            )

    def close(self) -> None:
        self._inline.close()
        if self._supervised:
            self._supervised.close()
        elif self._host and self._host.manager:
            self._host.manager.close()


def _describe_run(launch: Launch) -> JobContext:
    context = job_context(launch, ExecutorConfig(spools=None))
    context["target"]["path"] = launch.task.origin.file
    return cast("JobContext", context | {"data_folder": launch.task.cwd or os.getcwd()})


class _RawResultCollector:
    """Passes a supervised run's events on, and sets its outcome's `raw` to its stdout or result."""

    def __init__(self, task: Task, events: RunEvents) -> None:
        self._target, self._events = task.target, events
        self._stdout: dict[int, str] = {}  # by seq: what the history would keep

    def __getattr__(self, name: str) -> Any:
        return getattr(self._events, name)

    def recorded(self, run_id: int, records: Sequence[Message]) -> None:
        for record in records:
            if record["op"] == "log" and record["stream"] == "stdout":
                line_end = "" if record.get("continued") else "\n"
                self._stdout[record["seq"]] = record["value"] + line_end
            elif record["op"] == "log_rewrite":
                self._stdout.pop(record["row"], None)
            elif record["op"] == "log_cut":
                for seq in range(record["first"], record["last"] + 1):
                    self._stdout.pop(seq, None)
        self._events.recorded(run_id, records)

    def ended(self, run_id: int, outcome: Outcome, *, lingers: bool = False) -> None:
        if isinstance(self._target, PROGRAM_TARGETS):
            raw = "".join(self._stdout.values()).removesuffix("\n")
        else:
            raw = json.loads(outcome.result or "null")
        self._events.ended(run_id, replace(outcome, raw=raw), lingers=lingers)
