"""Deciding when to alert. What has been said is noted in the outbox, so that it is said once."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from ngnd.core.problem import SOURCE_KEY, Problem
from ngnd.core.run import Run
from ngnd.core.task import Notify, Task
from ngnd.core.words import span
from ngnd.notify.alert import Alert, Event, Writer, account, cause, tail
from ngnd.notify.outbox import Outbox
from ngnd.system import clock

Send = Callable[[Sequence[str], Alert], None]

_LISTED = 15  # problems in one alert
_SOURCES_HEARD = 120_000  # ms after a start, until which a remote source may be yet to answer
_MAX_AHEAD = 300_000  # a time further in the future was noted under a clock that was wrong

Part = Literal["history", "coordinator"]
_AILING = {
    "history": ("the history cannot be written", "the history is being written again"),
    "coordinator": (
        "the coordinator cannot be reached, so shared fires are skipped",
        "the coordinator answers again",
    ),
}


class Mark(NamedTuple):
    since: int | None = None  # the last success, or when `stale` began to count
    failing: str = ""  # who has said so: `here`, or `elsewhere` in the fleet
    stale: bool = False
    overran: int = 0  # the latest run of a spell of overruns
    known: int = 0  # by the wall clock: a success up to this time is no news


class TaskWatch:
    def __init__(self, outbox: Outbox, writer: Writer, send: Send) -> None:
        self.tasks: dict[str, Task] = {}
        self._outbox, self._writer, self._send = outbox, writer, send
        # A success only moves a deadline later, so each task needs one entry, checked when due.
        self._checks: list[tuple[int, str]] = []
        self._check_at: dict[str, int] = {}

    def defined(self, task: Task) -> None:
        if task.notify is None:
            return self.undefined(task.key)
        self.tasks[task.key] = task
        mark = self._mark(task.key)
        mark = mark._replace(known=mark.known or clock.now())
        if not (task.notify.stale and task.enabled):
            mark = mark._replace(since=None)
        elif mark.since is None:
            mark = mark._replace(since=self._outbox.now())
        return self._keep(task.key, mark)

    def undefined(self, key: str) -> None:
        self.tasks.pop(key, None)
        self._keep(key, Mark())

    def ended(self, task: Task, run: Run, output: str, failures: int) -> None:
        if (notify := task.notify) is None:
            return
        mark = self._mark(task.key)
        event: Event | None = "output" if notify.output and output.strip() else None
        summary = f"output of {task.key}"
        if run.status == "success":
            if notify.recovery and (mark.failing == "here" or mark.stale):
                event, summary = "recovery", f"{task.key} has recovered"
            mark = self._succeeded(mark, run.ended_at or clock.now())
        elif run.status == "failure" and not run.retried:
            summary = f"{task.key} failed ({cause(run)})"
            if failures >= notify.failures and not mark.failing:
                event, mark = "failure", mark._replace(failing="here")
                summary += f", {failures} fires in a row" * (failures > 1)
        if run.status != "skipped" and not run.retried and (run.retry_of or run.id) > mark.overran:
            mark = mark._replace(overran=0)
        self._keep(task.key, mark)
        if event:
            shown = output if notify.output else tail(output)
            alert = self._writer.alert(
                event, summary, account(run), task=task.key, run_id=run.id, output=shown
            )
            self._send(notify.to, alert)

    def learned(self, key: str, failures: int, success: int | None) -> None:
        """Another host has ended a fire, and has sent any alert of a failure itself."""
        if not (notify := self._notify(key)):
            return
        mark, now = self._mark(key), clock.now()
        if success is not None and (success > mark.known or mark.known > now + _MAX_AHEAD):
            told = mark.failing == "here" or mark.stale
            if notify.recovery and told and failures < notify.failures:
                why = "it succeeded on another host"
                alert = self._writer.alert("recovery", f"{key} has recovered", why, task=key)
                self._send(notify.to, alert)
            mark = self._succeeded(mark, success, ago=max(0, now - success))
        if failures >= notify.failures:
            mark = mark._replace(failing=mark.failing or "elsewhere")
        self._keep(key, mark)

    def lost(self, key: str, why: str, failures: int) -> None:
        """A run was lost with its host, and it falls to this one to say so."""
        mark, notify = self._mark(key), self._notify(key)
        # If the streak was told of elsewhere, that host may be the one that is gone.
        if notify and failures >= notify.failures and mark.failing != "here":
            self._keep(key, mark._replace(failing="here"))
            alert = self._writer.alert("failure", f"{key} failed (lost)", why, task=key)
            self._send(notify.to, alert)

    def overran(self, task: Task, run: Run) -> None:
        if not (task.notify and task.notify.overrun):
            return
        mark = self._mark(task.key)
        self._keep(task.key, mark._replace(overran=max(mark.overran, run.id)))
        if not mark.overran:
            summary, why = f"{task.key} has overrun", "it was still running when its next fire came"
            alert = self._writer.alert("overrun", summary, why, task=task.key, run_id=run.id)
            self._send(task.notify.to, alert)

    def check(self) -> int | None:
        """Alert on what has gone stale. Returns when to check again."""
        now = self._outbox.now()
        while self._checks:
            at, key = self._checks[0]
            current = self._check_at.get(key) == at
            if current and at > now and at == self._deadline(key):
                return at
            heapq.heappop(self._checks)
            if not current:
                continue
            del self._check_at[key]
            mark, notify, deadline = self._mark(key), self._notify(key), self._deadline(key)
            if notify and deadline is not None and deadline <= now:
                summary = f"{key} has not succeeded for {span(now - (mark.since or 0))}"
                why = f"it should succeed at least once in {span(notify.stale or 0)}"
                self._send(notify.to, self._writer.alert("stale", summary, why, task=key))
                mark = mark._replace(stale=True)
            self._keep(key, mark)
        return None

    def _succeeded(self, mark: Mark, at: int, ago: int = 0) -> Mark:
        since = None if mark.since is None else max(mark.since, self._outbox.now() - ago)
        return Mark(since, overran=mark.overran, known=at)

    def _notify(self, key: str) -> Notify | None:
        return self.tasks[key].notify if key in self.tasks else None

    def _deadline(self, key: str) -> int | None:
        mark, notify = self._mark(key), self._notify(key)
        if notify and notify.stale and mark.since is not None and not mark.stale:
            return mark.since + notify.stale
        return None

    def _mark(self, key: str) -> Mark:
        return Mark(*self._outbox.notes.get(f"task {key}", ()))

    def _keep(self, key: str, mark: Mark) -> None:
        self._outbox.note(f"task {key}", None if mark == Mark() else list(mark))
        at = self._deadline(key)
        if at is not None and at < self._check_at.get(key, at + 1):
            self._check_at[key] = at
            heapq.heappush(self._checks, (at, key))


class SchedulerWatch:
    """Rejected definitions, failing sources, and a history or coordinator that is out."""

    def __init__(self, outbox: Outbox, writer: Writer, send: Send) -> None:
        self._outbox, self._writer, self._send = outbox, writer, send
        self._heard_by = outbox.now() + _SOURCES_HEARD
        self._unheard: list[list[str]] = []

    def problems(self, problems: Sequence[Problem], to: Callable[[Problem], Sequence[str]]) -> None:
        """A problem is known by its file and key, so another try at the same edit is not news."""
        told = {tuple(pair) for pair in self._outbox.notes.get("problems", ())}
        current = set()
        news: dict[str, list[Problem]] = {}
        for problem in problems:
            pair = problem.file, problem.key or ""
            if pair in told:
                current.add(pair)
                continue
            for name in to(problem):
                news.setdefault(name, []).append(problem)
                current.add(pair)
        self._unheard = [list(pair) for pair in told - current if pair[1] == SOURCE_KEY]
        self._outbox.note("problems", [*map(list, sorted(current)), *self._unheard] or None)
        for name, found in news.items():
            self._send([name], self._rejection(found))

    def check(self) -> int | None:
        """Forget the sources that have turned out to work. Returns when to check again."""
        if not self._unheard:
            return None
        if self._outbox.now() < self._heard_by:
            return self._heard_by
        left = [pair for pair in self._outbox.notes["problems"] if pair not in self._unheard]
        self._outbox.note("problems", left or None)
        self._unheard = []
        return None

    def health_error(self, part: Part, text: str | None, to: Sequence[str]) -> None:
        if not to or bool(text) == bool(self._outbox.notes.get(part)):
            return
        self._outbox.note(part, True if text else None)
        out, back = _AILING[part]
        if text:
            self._send(to, self._writer.alert(part, out, text))
        else:
            self._send(to, self._writer.alert("recovery", back))

    def _rejection(self, problems: Sequence[Problem]) -> Alert:
        keys = {problem.key for problem in problems}
        if keys == {SOURCE_KEY}:
            summary = "a source is failing"
        elif count := len({(problem.file, problem.key) for problem in problems}) - 1:
            summary = f"{count + 1} definitions were rejected"
        else:
            summary = f"the definition of {problems[0].key or problems[0].file} was rejected"
        lines = [str(problem)[:250] for problem in problems[:_LISTED]]
        lines += [f"and {len(problems) - _LISTED} more"] * (len(problems) > _LISTED)
        alert = self._writer.alert("rejected", summary, "\n".join(lines))
        return alert._replace(task=keys.pop() if len(keys) == 1 else None)
