"""The thread that owns the outbox. It sleeps until it is told something, or something is due."""

from __future__ import annotations

import logging
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any
from urllib.parse import urlsplit

from ngnd.core.channels import Mail, find_channel
from ngnd.core.problem import InvalidError, Problem
from ngnd.core.run import Run
from ngnd.core.settings import Settings
from ngnd.core.task import Task
from ngnd.notify.alert import Alert, Writer, cause
from ngnd.notify.outbox import Outbox
from ngnd.notify.post import ONLY, PING, Post
from ngnd.notify.senders import UndeliveredError, deliver
from ngnd.notify.watch import Part, SchedulerWatch, TaskWatch

log = logging.getLogger("ngnd")

Errand = Callable[["Clerk"], None]

_DISK_RETRY = 5000
_PING_LIFE = 3_600_000  # a later ping would vouch for a host that may be long dead
_FAREWELL = 2000  # for letters under way at a stop; the rest go at the next start
_BATCH = 500  # errands between two writes


class Clerk:
    def __init__(
        self, settings: Settings, host: str, inbox: SimpleQueue[Errand], fallback: Sequence[str]
    ) -> None:
        self.health_errors: list[str] = []
        self._settings, self._inbox, self._fallback = settings, inbox, fallback
        self._writer = Writer(host, settings.locations.root)
        self._outbox = Outbox(settings.locations.state)
        found = self._outbox.sync() or self._outbox.sync()  # the first may only clear away damage
        self._post = Post(self._outbox, self._route, lambda call: inbox.put(lambda _: call()))
        self._tasks = TaskWatch(self._outbox, self._writer, self._send)
        self._scheduler = SchedulerWatch(self._outbox, self._writer, self._send)
        self._pings: dict[str, str] = {}
        self._retried: dict[str, tuple[Run, str]] = {}
        self._fault: str | None = None  # the latest of our own, until a reload
        self._loaded = False  # whether the tasks are all known
        self._reloading = False  # the settings are new, and the tasks still to come
        self._leave_at: int | None = None
        for slip in found:
            self._post.add(slip)

    def run(self) -> None:
        while True:
            wake = self._step()
            now = self._outbox.now()
            if self._leave_at is not None:
                if now >= self._leave_at or not self._post.busy:
                    return self._outbox.close()
                wake = self._leave_at
            try:
                errand = self._inbox.get(timeout=None if wake is None else max(0, wake - now) / 1e3)
                for _ in range(_BATCH):
                    self._do(errand)
                    errand = self._inbox.get_nowait()
                self._do(errand)
            except Empty:
                pass

    def _do(self, errand: Errand) -> None:
        try:
            errand(self)
        except Exception as error:
            self._blame(error)

    def _blame(self, error: Exception) -> None:
        log.error("an alert could not be made", exc_info=error)
        self._fault = f"an alert could not be made: {type(error).__name__}; see the log"

    def _attend(self, duty: Callable[[], int | None]) -> int | None:
        """One duty's failure must not keep the others from being done."""
        try:
            return duty()
        except Exception as error:
            self._blame(error)
            return self._outbox.now() + _DISK_RETRY

    def _sync(self) -> None:
        for slip in self._outbox.sync():
            self._post.add(slip)

    def _step(self) -> int | None:
        # A success that is waiting in the inbox may be what keeps a task from being stale.
        watches = [self._tasks.check, self._scheduler.check] if self._inbox.empty() else []
        checks = [self._attend(duty) for duty in (*watches, self._sync, self._post.step)]
        health_errors = self._post.health_errors() + ([self._fault] if self._fault else [])
        if self._outbox.error:
            health_errors.append(f"alerts are kept in memory only: {self._outbox.error}")
            checks.append(self._outbox.now() + _DISK_RETRY)
        self.health_errors = health_errors
        return min((at for at in checks if at is not None), default=None)

    def configure(self, settings: Settings, fallback: Sequence[str]) -> None:
        self._settings, self._fallback = settings, fallback
        self._reloading = True
        self._fault = None
        self._post.hurry()

    def leave(self) -> None:
        self._leave_at = self._outbox.now() + _FAREWELL

    def defined(self, task: Task) -> None:
        self._tasks.defined(task)
        if self._pings.pop(task.key, None) != task.ping:
            self._post.forget(PING + task.key)
        if task.ping:
            self._pings[task.key] = task.ping

    def undefined(self, key: str) -> None:
        self._tasks.undefined(key)
        self._pings.pop(key, None)
        self._retried.pop(key, None)
        self._post.forget(PING + key)

    def started(self, task: Task, run: Run) -> None:
        self._ping(task, run, "start")

    def ended(self, task: Task, run: Run, output: str, failures: int) -> None:
        if not self._outbox.is_new(f"{run.id} {run.scheduled_for}"):
            return
        if run.retried:
            self._retried[task.key] = run, output
        elif run.attempt > 1:
            last, said = self._retried.pop(task.key, (run, output))
            # Of a retry that never came there is less to tell than of the attempt before it.
            if run.started_at is None and (last.retry_of or last.id) == run.retry_of:
                run, output = replace(last, retried=False), said
        self._tasks.ended(task, run, output, failures)
        if not run.retried and (run.status != "skipped" or run.started_at):
            self._ping(task, run, "fail" if run.status == "failure" else "")

    def overran(self, task: Task, run: Run) -> None:
        self._tasks.overran(task, run)

    def learned(self, key: str, failures: int, success: int | None) -> None:
        self._tasks.learned(key, failures, success)

    def lost(self, key: str, why: str, failures: int) -> None:
        self._tasks.lost(key, why, failures)

    def problems(self, problems: Sequence[Problem]) -> None:
        if self._reloading:
            self._post.discard_ailing({*self._named(), *self._fallback, *self._settings.channels})
        self._loaded, self._reloading = True, False
        tasks = self._tasks.tasks.values() if problems else ()
        by_key = {task.key: task.notify.to for task in tasks if task.notify}
        by_file: dict[str, set[str]] = {}
        for task in tasks:
            for locations in (task.origin.file, task.origin.source):
                by_file.setdefault(locations, set()).update(by_key[task.key])

        def to(problem: Problem) -> Sequence[str]:
            named = by_key.get(problem.key or "") or sorted(by_file.get(problem.file, ()))
            return named or self._fallback

        self._scheduler.problems(problems, to)

    def health_error(self, part: Part, text: str | None) -> None:
        self._scheduler.health_error(part, text, self._fallback or sorted(self._named()))

    def _named(self) -> set[str]:
        return {to for task in self._tasks.tasks.values() if task.notify for to in task.notify.to}

    def _send(self, to: Sequence[str], alert: Alert) -> None:
        for name in dict.fromkeys(to):
            self._post.add(self._outbox.add(name, alert.task or "", alert.event, alert._asdict()))

    def _ping(self, task: Task, run: Run, signal: str) -> None:
        if not task.ping:
            return
        fire = f"{self._writer.host} {task.key} {run.retry_of or run.id} {run.scheduled_for}"
        letter = {
            "url": task.ping,
            "signal": signal,
            "run": str(uuid.uuid5(uuid.NAMESPACE_URL, fire)),
            "body": f"{task.key} on {self._writer.host}, run {run.id}: {cause(run)}\n",
            "until": self._outbox.now() + _PING_LIFE,
        }
        self._post.add(self._outbox.add(PING + task.key, "", "ping", letter))

    def _route(self, lane: str, letter: Any) -> tuple[str, Callable[[], None]] | None:
        if lane.startswith(PING):
            if letter.pop("until") < self._outbox.now():
                return None
            from ngnd.notify.web import ping

            return PING + urlsplit(letter["url"]).netloc, partial(ping, **letter)
        lane, _, only = lane.partition(ONLY)
        try:
            channel = find_channel(lane, self._settings.channels)
        except InvalidError:
            if not self._loaded or lane in self._named():
                raise UndeliveredError("it is not among the channels in the settings") from None
            log.warning("dropping an alert for %s, which is no longer a channel", lane)
            return None
        if only and not (isinstance(channel, Mail) and only in channel.to):
            return None
        service = self._settings.locations.root is None
        send = partial(deliver, channel, Alert(**letter), service=service, only=only)
        return lane.partition(":")[0], send
