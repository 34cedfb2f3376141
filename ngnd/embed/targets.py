"""The embedded executor: handlers run inside the program, and all else under a supervisor."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ngnd.core.launch import AdoptionEvents, Launch, RunEvents, RunHandle
from ngnd.core.problem import RefusedError
from ngnd.core.run import Outcome, Run
from ngnd.core.task import FileTarget, HandlerTarget, Task
from ngnd.core.timing import Millis
from ngnd.embed.parts import is_async
from ngnd.embed.plan import Plan
from ngnd.executor.inline import INLINE, InlineExecutor, Work
from ngnd.runtime.results import describe, storable

if TYPE_CHECKING:
    from ngnd.core.messages import Message
    from ngnd.executor.host import HostCapabilities
    from ngnd.executor.supervised import SupervisedExecutor

CLAIM_LEAD = 250  # ms: with a history, a claim has to reach the disk before its tick


class Targets:
    def __init__(self, plan: Plan) -> None:
        self.spools: str | None = None
        self._plan = plan
        self._work: dict[str, Work] = {}
        self._inline = InlineExecutor(self._work.get, self._judge)
        self._host: HostCapabilities | None = None
        self._supervised: SupervisedExecutor | None = None

    def share(self, tokens: Mapping[str, object]) -> None:
        for key in self._plan.registry.keys:
            handler = self._plan.registry.resolve(key)
            assert handler
            self._work[key] = Work(functools.partial(handler, tokens), is_async(handler.function))

    def probe_host(self) -> HostCapabilities:
        """This blocks the first time. A program that has only handlers never comes here."""
        from ngnd.executor import host, supervised  # noqa: F401 (so the loop need not load it)

        self._host = self._host or host.probe_host(self._plan.executor)
        return self._host

    def veto(self, task: Task) -> str | None:
        try:
            return None if isinstance(task.target, HandlerTarget) else self.probe_host().veto(task)
        except RefusedError as error:
            return str(error)

    @property
    def supervised(self) -> SupervisedExecutor:
        if self._supervised is None:
            from ngnd.executor.specs import ExecutorConfig
            from ngnd.executor.supervised import SupervisedExecutor

            self._supervised = SupervisedExecutor(
                self.probe_host(), ExecutorConfig(spools=self.spools)
            )
        return self._supervised

    def lead(self, task: Task, crowd: int) -> Millis:
        if not isinstance(task.target, HandlerTarget):
            return self.supervised.lead(task, crowd)
        return self._inline.lead(task, crowd) + (CLAIM_LEAD if self._plan.history else 0)

    def prepare(self, launch: Launch, events: RunEvents) -> RunHandle:
        if isinstance(launch.task.target, HandlerTarget):
            return self._inline.prepare(launch, events)
        tap: Any = _Tap(launch.task, events)
        return self.supervised.prepare(launch, tap)

    def adopt(self, run: Run, events: AdoptionEvents) -> RunHandle:
        return (self._inline if run.address == INLINE else self.supervised).adopt(run, events)

    def _judge(self, result: object, error: BaseException | None) -> Outcome:
        if error is not None:
            return Outcome(status="failure", reason="throw", detail=describe(error), raw=error)
        if result is None or not self._plan.history:
            return _DONE if result is None else Outcome(status="success", raw=result)
        try:
            return Outcome(status="success", raw=result, result=json.dumps(storable(result)))
        except Exception as why:
            return Outcome(status="success", raw=result, detail=f"its result was not kept: {why}")

    def close(self) -> None:
        self._inline.close()
        if self._supervised:
            self._supervised.close()
        elif self._host and self._host.manager:
            self._host.manager.close()


_DONE = Outcome(status="success")


class _Tap:
    """Passes a supervised run's events on, and gives its outcome a `raw`."""

    def __init__(self, task: Task, events: RunEvents) -> None:
        self._target, self._events = task.target, events
        self._stdout: list[str] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._events, name)

    def recorded(self, run_id: int, records: Sequence[Message]) -> None:
        self._stdout += [item["value"] for item in records if item.get("stream") == "stdout"]
        self._events.recorded(run_id, records)

    def ended(self, run_id: int, outcome: Outcome, *, lingers: bool = False) -> None:
        plain = isinstance(self._target, FileTarget)
        raw = "\n".join(self._stdout) if plain else json.loads(outcome.result or "null")
        self._events.ended(run_id, replace(outcome, raw=raw), lingers=lingers)
