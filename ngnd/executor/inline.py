"""Runs handlers inside the embedding program: async ones on its loop, and others in threads."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable
from typing import NamedTuple

from ngnd.core.launch import Launch, Placement, RunEvents, RunHandle
from ngnd.core.run import Outcome, Reason, Run
from ngnd.core.task import HandlerTarget, Task
from ngnd.core.text import printable
from ngnd.core.timing import Instant, Millis
from ngnd.core.units import format_duration
from ngnd.system import clock
from ngnd.system.threads import ThreadPool

INLINE = "inline"

# Fields that have no effect on a handler that runs inside the program.
PROCESS_ONLY_FIELDS = frozenset(
    {"user", "group", "cwd", "env", "env_file", "stdin", "umask", "nice", "python", "secrets"}
    | {"limits", "sandbox", "allow_setuid", "kill_after", "leftovers", "condition", "budget"}
    | {"finally", "ionice", "preload"}
)

# Preparing a run takes microseconds, so only a burst is worth a wake-up before its tick.
_MIN_BURST_SIZE = 8
_BURST_LEAD_MS = 20
_RUNS_PREPARED_PER_MS = 20
_CANCEL_TIMEOUT_S = 1.0  # for a cancelled handler to end, before it counts as lingering
_MAX_TRACEBACK_CHARS = 64_000
_MAX_LINGERING_RUNS = 100  # of one task; each may hold a thread


class BoundHandler(NamedTuple):
    """A handler with its arguments, ready to be called for one run."""

    call: Callable[[], object]  # its result may be awaitable
    on_loop: bool  # calling it does not block
    abort: Callable[[], None] | None = None  # asks it to wind down


class InlineExecutor:
    """Runs handler targets in this process.

    `find_handler` gives a run's handler, if there is one. `make_outcome` turns what a handler
    returned or raised into an outcome. One that outlives its timeout or a kill is said to linger.
    """

    def __init__(
        self,
        find_handler: Callable[[Launch], BoundHandler | None],
        make_outcome: Callable[[object, BaseException | None], Outcome],
        format_traceback: Callable[[BaseException], str] | None = None,
    ) -> None:
        self.format_traceback = format_traceback  # None if there is no history to keep it
        self.find_handler = find_handler
        self.make_outcome = make_outcome
        self.loop = asyncio.get_running_loop()
        self.threads = ThreadPool("ngnd-handler")
        self.lingering_runs: dict[str, int] = {}  # by task key
        self._deadlines: dict[_InlineHandle, float] = {}
        # One timer serves all timeouts, since hardly any is ever reached.
        self._timer: asyncio.TimerHandle | None = None

    def lead_time_ms(self, task: Task, burst_size: int) -> Millis:
        """How long before its tick to prepare one of `burst_size` runs."""
        if burst_size < _MIN_BURST_SIZE:
            return 0
        return _BURST_LEAD_MS + burst_size // _RUNS_PREPARED_PER_MS

    def prepare(self, launch: Launch, events: RunEvents) -> RunHandle:
        return _InlineHandle(self, launch, events)

    def adopt(self, run: Run, events: RunEvents) -> RunHandle:
        detail = "the program ended without stop(), so its outcome is unknown"
        lost = Outcome(status="failure", reason="lost", detail=detail)
        self.loop.call_soon(events.ended, run.id, lost)
        return _NullHandle()

    def set_timeout(self, handle: _InlineHandle, timeout_s: float) -> None:
        self._deadlines[handle] = deadline = self.loop.time() + timeout_s
        if self._timer is None or deadline < self._timer.when():
            if self._timer:
                self._timer.cancel()
            self._timer = self.loop.call_at(deadline, self._on_timer)

    def clear_timeout(self, handle: _InlineHandle) -> None:
        self._deadlines.pop(handle, None)

    def _on_timer(self) -> None:
        self._timer = None
        now = self.loop.time()
        for handle in [handle for handle, at in self._deadlines.items() if at <= now]:
            del self._deadlines[handle]
            handle.time_out()
        if self._deadlines:
            self._timer = self.loop.call_at(min(self._deadlines.values()), self._on_timer)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self.threads.close()


class _NullHandle:
    """A RunHandle that does nothing, for a run that ended with an earlier program."""

    instant = True  # it is ready as soon as it is made
    placement = Placement(INLINE, address=INLINE)

    def start(self, now: Instant) -> None:
        pass

    def kill(self, detail: str) -> None:
        pass

    def discard(self) -> None:
        pass

    def answer(self, request: int, value: object) -> None:
        pass

    def refuse(self, request: int, error: str) -> None:
        pass

    def kept(self) -> None:
        pass

    def stored(self, seq: int | None) -> None:
        pass


class _InlineHandle(_NullHandle):
    """One call of a handler. It sets nothing up, makes no requests and has no spool."""

    def __init__(self, executor: InlineExecutor, launch: Launch, events: RunEvents) -> None:
        self._executor = executor
        self._launch = launch
        self._task = launch.task
        self._run_id = launch.run.id
        self._abort: Callable[[], None] | None = None
        self._events = events
        self._future: asyncio.Task[None] | None = None
        self._linger_timer: asyncio.Handle | None = None
        self._forced_outcome: Outcome | None = None  # overrides whatever the handler returns
        self._lingering = False
        self._ended = False

    def start(self, now: Instant) -> None:
        executor, task = self._executor, self._task
        assert isinstance(task.target, HandlerTarget)
        if (handler := executor.find_handler(self._launch)) is None:
            detail = f'no handler "{task.target.key}" in the registry; add it, or fix the key'
            self._fail("unknown", detail)
            return
        if executor.lingering_runs.get(task.key, 0) >= _MAX_LINGERING_RUNS:
            self._fail("spawn", f"{_MAX_LINGERING_RUNS} earlier runs have still not returned")
            return
        if task.timeout is not None:
            executor.set_timeout(self, task.timeout / 1000)
        self._abort = handler.abort
        if handler.on_loop:
            self._run_on_loop(handler.call)
        else:
            executor.threads.submit(handler.call, self._on_thread_result)

    def _fail(self, reason: Reason, detail: str) -> None:
        self._forced_outcome = Outcome(status="failure", reason=reason, detail=detail, retry=False)
        self._executor.loop.call_soon(self._end, None, None)

    def _on_thread_result(self, result: object, error: BaseException | None) -> None:
        if result is None or not inspect.isawaitable(result):
            self._end(result, error)
        elif self._forced_outcome:
            if inspect.iscoroutine(result):
                result.close()
            self._end(None, None)
        else:
            self._run_on_loop(lambda: result)

    def _run_on_loop(self, call: Callable[[], object]) -> None:
        self._future = self._executor.loop.create_task(self._call_and_await(call))

    async def _call_and_await(self, call: Callable[[], object]) -> None:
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
        if self._ended:
            return
        self._ended = True
        self._future = None
        self._executor.clear_timeout(self)
        if self._linger_timer:
            self._linger_timer.cancel()
        if self._lingering:
            self._executor.lingering_runs[self._task.key] -= 1
            if not self._executor.lingering_runs[self._task.key]:
                del self._executor.lingering_runs[self._task.key]
            self._events.gone(self._run_id)
        else:
            outcome = self._forced_outcome or self._executor.make_outcome(result, error)
            if error and outcome.raw is error and self._executor.format_traceback:
                self._record_traceback(self._executor.format_traceback(error))
            self._events.ended(self._run_id, outcome)

    def _record_traceback(self, text: str) -> None:
        value = printable(text[-_MAX_TRACEBACK_CHARS:])
        line = {"op": "log", "seq": 1, "status": "error", "stream": "log", "value": value}
        self._events.recorded(self._run_id, [line | {"at": clock.now(), "step": None}])

    def time_out(self) -> None:
        self._stop("timeout", f"timed out after {format_duration(self._task.timeout or 0)}")

    def kill(self, detail: str) -> None:
        self._stop("killed", detail)

    def _stop(self, reason: Reason, detail: str) -> None:
        if self._forced_outcome or self._ended:
            return
        self._forced_outcome = Outcome(status="failure", reason=reason, detail=detail)
        if self._abort:
            self._abort()
        wait_s = _CANCEL_TIMEOUT_S if self._future else 0  # a thread cannot be cancelled
        self._linger_timer = self._executor.loop.call_later(wait_s, self._report_lingering)
        if self._future:
            self._future.cancel()
            # A task that is cancelled before its first step never reaches its `except`.
            self._future.add_done_callback(lambda _: self._end(None, None))

    def _report_lingering(self) -> None:
        assert self._forced_outcome
        self._lingering = True
        counts, key = self._executor.lingering_runs, self._task.key
        counts[key] = counts.get(key, 0) + 1
        self._events.ended(self._run_id, self._forced_outcome, lingers=True)
