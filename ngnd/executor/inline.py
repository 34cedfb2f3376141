"""Runs handlers inside the program: async ones on its loop, and others in threads."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable
from typing import NamedTuple

from ngnd.core.launch import Launch, Placement, RunEvents
from ngnd.core.run import Outcome, Reason, Run
from ngnd.core.task import HandlerTarget, Task
from ngnd.core.timing import Instant, Millis
from ngnd.core.triggers.manual import ManualTrigger
from ngnd.core.units import format_duration
from ngnd.system.threads import ThreadPool

INLINE = "inline"
LEAD = 20  # ms
UNWIND = 1.0  # seconds for a cancelled handler to end, before it counts as lingering
MAX_LINGERING = 100  # runs of one task, each of which may hold a thread

# What needs a process of its own.
UNENFORCED = frozenset(
    {"user", "group", "cwd", "env", "env_file", "stdin", "umask", "nice", "python", "secrets"}
    | {"limits", "sandbox", "allow_setuid", "kill_after", "leftovers", "condition", "budget"}
)


class Work(NamedTuple):
    call: Callable[[], object]  # its result may be awaitable
    on_loop: bool  # calling it does not block


class InlineExecutor:
    """`find` gives a handler key's work. `judge` makes an outcome of what it returned or raised."""

    def __init__(
        self,
        find: Callable[[str], Work | None],
        judge: Callable[[object, BaseException | None], Outcome],
    ) -> None:
        self.find, self.judge = find, judge
        self.loop = asyncio.get_running_loop()
        self.workers = ThreadPool("ngnd-handler")
        self.lingering: dict[str, int] = {}
        self.deadlines: dict[_Call, float] = {}
        self._watch: asyncio.TimerHandle | None = None

    def lead(self, task: Task, crowd: int) -> Millis:
        # Preparing takes microseconds, so only a crowd is worth a wake-up before its tick.
        return 0 if crowd < 8 else LEAD + crowd // 20

    def prepare(self, launch: Launch, events: RunEvents) -> _Call:
        return _Call(self, launch.task, launch.run.id, events)

    def adopt(self, run: Run, events: RunEvents) -> _Call:
        detail = "the program ended without stop(), so its outcome is unknown"
        lost = Outcome(status="failure", reason="lost", detail=detail)
        self.loop.call_soon(events.ended, run.id, lost)
        call = _Call(
            self,
            Task(key=run.task, timing=ManualTrigger(), target=HandlerTarget("")),
            run.id,
            events,
        )
        call.over = True
        return call

    def watch(self, deadline: float) -> None:
        """One timer serves all timeouts, since hardly any is ever reached."""
        if self._watch is None or deadline < self._watch.when():
            if self._watch:
                self._watch.cancel()
            self._watch = self.loop.call_at(deadline, self._time_out)

    def _time_out(self) -> None:
        self._watch, now = None, self.loop.time()
        for call in [call for call, deadline in self.deadlines.items() if deadline <= now]:
            del self.deadlines[call]
            call.time_out()
        if self.deadlines:
            self.watch(min(self.deadlines.values()))

    def close(self) -> None:
        if self._watch:
            self._watch.cancel()
        self.workers.close()


class _Call:
    instant = True  # it is ready as soon as it is made
    placement = Placement(INLINE, address=INLINE)

    def __init__(
        self, executor: InlineExecutor, task: Task, run_id: int, events: RunEvents
    ) -> None:
        self._events, self._run_id = events, run_id
        self._executor, self._task = executor, task
        self._future: asyncio.Task[None] | None = None
        self._timer: asyncio.Handle | None = None
        self._cut_short: Outcome | None = None
        self._lingers = self.over = False

    def start(self, now: Instant) -> None:
        executor, task = self._executor, self._task
        assert isinstance(task.target, HandlerTarget)
        if (work := executor.find(task.target.key)) is None:
            detail = f'no handler "{task.target.key}" in the registry; add it, or fix the key'
            return self._refuse("unknown", detail)
        if executor.lingering.get(task.key, 0) >= MAX_LINGERING:
            return self._refuse("spawn", f"{MAX_LINGERING} earlier runs have still not returned")
        if task.timeout is not None:
            executor.deadlines[self] = deadline = executor.loop.time() + task.timeout / 1000
            executor.watch(deadline)
        if work.on_loop:
            return self._follow(work.call)
        return executor.workers.submit(work.call, self._returned)

    def _refuse(self, reason: Reason, detail: str) -> None:
        self._cut_short = Outcome(status="failure", reason=reason, detail=detail, retry=False)
        self._executor.loop.call_soon(self._end, None, None)

    def _returned(self, result: object, error: BaseException | None) -> None:
        if result is None or not inspect.isawaitable(result):
            self._end(result, error)
        elif self._cut_short:
            if inspect.iscoroutine(result):
                result.close()
            self._end(None, None)
        else:
            self._follow(lambda: result)

    def _follow(self, call: Callable[[], object]) -> None:
        self._future = self._executor.loop.create_task(self._await(call))

    async def _await(self, call: Callable[[], object]) -> None:
        try:
            result = call()
            if inspect.isawaitable(result):
                result = await result
        except BaseException as error:  # a handler's sys.exit() must not end the program's loop
            self._end(None, error)
            if isinstance(error, KeyboardInterrupt | asyncio.CancelledError | GeneratorExit):
                raise
        else:
            self._end(result, None)

    def _end(self, result: object, error: BaseException | None) -> None:
        if self.over:
            return
        self.over, self._future = True, None
        self._executor.deadlines.pop(self, None)
        if self._timer:
            self._timer.cancel()
        if self._lingers:
            self._executor.lingering[self._task.key] -= 1
            self._events.gone(self._run_id)
        else:
            self._events.ended(self._run_id, self._cut_short or self._executor.judge(result, error))

    def time_out(self) -> None:
        self._stop("timeout", f"timed out after {format_duration(self._task.timeout or 0)}")

    def kill(self, detail: str) -> None:
        self._stop("killed", detail)

    def _stop(self, reason: Reason, detail: str) -> None:
        if self._cut_short or self.over:
            return
        self._cut_short = Outcome(status="failure", reason=reason, detail=detail)
        self._timer = self._executor.loop.call_later(UNWIND if self._future else 0, self._linger)
        if self._future:
            self._future.cancel()
            # One that is cancelled before its first step never reaches its `except`.
            self._future.add_done_callback(lambda _: self._end(None, None))

    def _linger(self) -> None:
        assert self._cut_short
        counts, key, self._lingers = self._executor.lingering, self._task.key, True
        counts[key] = counts.get(key, 0) + 1
        self._events.ended(self._run_id, self._cut_short, lingers=True)

    def discard(self) -> None:
        """Nothing was set up."""

    def answer(self, request: int, value: object) -> None:
        """A handler asks nothing."""

    def stored(self, seq: int | None) -> None:
        """Nothing was spooled."""
