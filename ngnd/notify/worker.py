"""The loop of the alerts thread. It sleeps until it gets a request or a timer is due."""

from __future__ import annotations

import logging
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any
from urllib.parse import urlsplit

from ngnd.core.faults import BEHIND, LOST_WORK, REJECTED, STALE, Fault
from ngnd.core.problem import InvalidError, Problem
from ngnd.core.run import Run
from ngnd.core.settings import Settings
from ngnd.core.task import Notify, Task
from ngnd.notify.alert import Alert, AlertFactory
from ngnd.notify.chains import ChainIndex
from ngnd.notify.channels import find_channel
from ngnd.notify.channels.base import DeliveryContext
from ngnd.notify.dispatcher import PING_PREFIX, RECIPIENT_SEPARATOR, Dispatcher, Route
from ngnd.notify.errors import DeliveryError
from ngnd.notify.lost_work import LostWorkRules
from ngnd.notify.notes import Component
from ngnd.notify.outbox import PING_KIND, AlertOutbox
from ngnd.notify.ping import Ping, PingSignal
from ngnd.notify.recipients import MAIL_TO_ROOT, default_channels, default_repeat
from ngnd.notify.rules import TaskRules, short_outcome
from ngnd.notify.scheduler_rules import SchedulerRules

log = logging.getLogger("ngnd")

WorkerRequest = Callable[["AlertWorker"], None]

_RETRY_DELAY_MS = 5000  # after a failed write, or an error of our own
_PING_LIFETIME_MS = 3_600_000  # a later ping could report as alive a host that has since died
_STOP_TIMEOUT_MS = 2000  # for deliveries in flight; the rest are sent after the next start
_MAX_REQUESTS_PER_WRITE = 500


class AlertWorker:
    """Connects the rules, the outbox and the dispatcher, all on one thread.

    Other threads may only put requests in `inbox` and read `health_errors`.
    """

    def __init__(
        self,
        settings: Settings,
        host: str,
        inbox: SimpleQueue[WorkerRequest],
        chains: ChainIndex,
    ) -> None:
        self.health_errors: list[str] = []
        self._settings = settings
        self._inbox = inbox
        self._alerts = AlertFactory(host, settings.locations.root)
        self._outbox = AlertOutbox(settings.locations.state)
        # If the file is damaged, the first call only moves it aside.
        unsent = self._outbox.sync() or self._outbox.sync()
        self._dispatcher = Dispatcher(self._outbox, self._find_route, self._call_soon)
        self._scheduler_rules = SchedulerRules(
            self._outbox, self._alerts, self._send_alert, settings.locations.settings
        )
        self._task_rules = TaskRules(
            self._outbox,
            self._alerts,
            self._send_alert,
            chains,
            self._scheduler_rules.told_of_coordinator_outage,
        )
        self._lost_work_rules = LostWorkRules(
            self._outbox, self._alerts, self._send_alert, self._task_rules.tasks
        )
        self._ping_urls: dict[str, str] = {}  # by task
        self._retried_runs: dict[str, tuple[Run, str]] = {}  # by task: the latest, with its output
        self._internal_error: str | None = None  # the latest; a reload clears it
        self._tasks_loaded = False
        self._reloading = False  # the settings are new, and the tasks are still to come
        self._stop_at: int | None = None
        for message in unsent:
            self._dispatcher.enqueue(message)

    # The loop

    def run(self) -> None:
        """Returns after a call of `stop`."""
        while True:
            wake_at = self._do_due_work()
            now = self._outbox.now()
            if self._stop_at is not None:
                if now >= self._stop_at or not self._dispatcher.busy:
                    self._outbox.close()
                    return
                wake_at = self._stop_at
            self._handle_requests(None if wake_at is None else max(0, wake_at - now) / 1000)

    def _handle_requests(self, timeout_s: float | None) -> None:
        """Wait for one request, then handle those that are queued behind it too."""
        for index in range(_MAX_REQUESTS_PER_WRITE):
            try:
                request = self._inbox.get(block=index == 0, timeout=timeout_s)
            except Empty:
                return
            try:
                request(self)
            except Exception as error:
                self._record_internal_error(error)

    def _do_due_work(self) -> int | None:
        """Returns when more will be due."""
        steps: list[Callable[[], int | None]] = []
        # A success that is still in the inbox may be what keeps a task from being stale.
        if self._inbox.empty():
            steps += [
                self._task_rules.check,
                self._lost_work_rules.check,
                self._scheduler_rules.check,
            ]
        steps += [self._sync_outbox, self._dispatcher.send_due]
        wake_times = []
        for step in steps:
            try:
                wake_times.append(step())
            except Exception as error:  # one step's failure must not stop the others
                self._record_internal_error(error)
                wake_times.append(self._outbox.now() + _RETRY_DELAY_MS)
        health_errors = self._dispatcher.health_errors()
        if self._internal_error:
            health_errors.append(self._internal_error)
        if self._outbox.error:
            health_errors.append(f"alerts are kept in memory only: {self._outbox.error}")
        self.health_errors = health_errors
        return min((at for at in wake_times if at is not None), default=None)

    def _sync_outbox(self) -> int | None:
        """Returns when to try again, if the write failed."""
        for message in self._outbox.sync():
            self._dispatcher.enqueue(message)
        return self._outbox.now() + _RETRY_DELAY_MS if self._outbox.error else None

    def _record_internal_error(self, error: Exception) -> None:
        log.error("an alert could not be made", exc_info=error)
        self._internal_error = f"an alert could not be made: {type(error).__name__}; see the log"

    def _call_soon(self, function: Callable[[], None]) -> None:
        self._inbox.put(lambda worker: function())

    # Requests from the notifier

    def configure(self, settings: Settings) -> None:
        self._settings = settings
        self._reloading = True
        self._internal_error = None
        self._dispatcher.retry_all_now()

    def stop(self) -> None:
        self._stop_at = self._outbox.now() + _STOP_TIMEOUT_MS

    def task_defined(self, task: Task) -> None:
        self._task_rules.task_defined(task)
        if self._ping_urls.pop(task.key, None) != task.ping:
            self._dispatcher.forget_if_empty(PING_PREFIX + task.key)
        if task.ping:
            self._ping_urls[task.key] = task.ping

    def task_removed(self, key: str) -> None:
        self._task_rules.task_removed(key)
        self._lost_work_rules.task_removed(key)
        self._ping_urls.pop(key, None)
        self._retried_runs.pop(key, None)
        self._dispatcher.forget_if_empty(PING_PREFIX + key)

    def run_started(self, task: Task, run: Run) -> None:
        self._task_rules.run_started(task, run)
        if run.attempt == 1:
            self._ping_for_run(task, run, "start")

    def run_adopted(self, task: Task, run: Run) -> None:
        self._task_rules.run_started(task, run)

    def run_ended(self, task: Task, run: Run, output: str, failures: int, dropped: int) -> None:
        self._task_rules.cancel_slow_alert(run)
        # After a crash the engine may report the same end again.
        if not self._outbox.mark_seen(f"{run.id} {run.scheduled_for}"):
            return
        if run.retried:
            self._retried_runs[task.key] = run, output
        elif run.attempt > 1:
            previous, previous_output = self._retried_runs.pop(task.key, (run, output))
            # A retry that never started has nothing to show, so report the attempt before it.
            if run.started_at is None and previous.fire_id == run.retry_of:
                run, output = replace(previous, retried=False), previous_output
        self._task_rules.run_ended(task, run, output, failures, dropped)
        if run.request.is_quiet or run.retried:
            return
        if run.status != "skipped" or run.started_at:
            self._ping_for_run(task, run, "fail" if run.status == "failure" else "")

    def run_overran(self, task: Task, run: Run) -> None:
        self._task_rules.run_overran(task, run)

    def fault_raised(self, task: Task, fault: Fault) -> None:
        if fault.kind == BEHIND:
            self._task_rules.fell_behind(task.key, fault)
            drop = f"behind {task.key} {fault.run_id} {fault.latest_fire or fault.since}"
            if task.ping and self._outbox.mark_seen(drop):
                run = f"run {fault.run_id}: " if fault.run_id else ""
                self._send_ping(task, drop, "fail", f"{run}the task is behind")
        elif fault.kind == STALE:
            self._task_rules.went_stale(task.key, fault)
        elif fault.kind == REJECTED:
            self._scheduler_rules.rejection_raised(task)
        elif fault.kind in LOST_WORK:
            self._lost_work_rules.raised(task.key, fault)

    def lost_work_cleared(self, key: str, kind: str) -> None:
        self._lost_work_rules.cleared(key, kind)

    def no_longer_behind(self, key: str) -> None:
        self._task_rules.no_longer_behind(key)

    def no_longer_stale(self, key: str) -> None:
        self._task_rules.no_longer_stale(key)

    def acknowledged(self, task: Task, kinds: Sequence[str]) -> None:
        self._task_rules.acknowledged(task.key, kinds)
        self._lost_work_rules.acknowledged(task.key, kinds)
        if REJECTED in kinds:
            self._scheduler_rules.rejection_acknowledged(task)

    def remote_run_ended(self, key: str, failures: int, last_success_at: int | None) -> None:
        self._task_rules.remote_run_ended(key, failures, last_success_at)

    def remote_run_lost(self, key: str, details: str, failures: int) -> None:
        self._task_rules.remote_run_lost(key, details, failures)

    def problems_changed(self, problems: Sequence[Problem]) -> None:
        """This follows each load of the tasks, so it also marks the end of a reload."""
        fallback = self._default_notify()
        if self._reloading:
            in_use = {*self._channels_of_tasks(), *fallback.to, *self._settings.channels}
            self._dispatcher.discard_failing(in_use)
        self._tasks_loaded, self._reloading = True, False
        notify_by_key: dict[str, Notify] = {}
        notifies_by_file: dict[str, set[Notify]] = {}
        for task in self._task_rules.tasks.values() if problems else ():
            if task.notify and task.notify is not MAIL_TO_ROOT:
                notify_by_key[task.key] = task.notify
                for file in (task.origin.file, task.origin.source):
                    notifies_by_file.setdefault(file, set()).add(task.notify)

        def notify_for(problem: Problem) -> Notify:
            if problem.key in notify_by_key:
                return notify_by_key[problem.key]
            if not (notifies := notifies_by_file.get(problem.file)):
                return fallback
            channels = sorted({name for notify in notifies for name in notify.to})
            repeats = [notify.repeat for notify in notifies if notify.repeat]
            return Notify(tuple(channels), repeat=min(repeats, default=None))

        self._scheduler_rules.problems_changed(problems, notify_for)

    def health_changed(self, component: Component, error: str | None) -> None:
        notify = self._default_notify()
        if not notify.to:
            notify = replace(notify, to=tuple(sorted(self._channels_of_tasks())))
        self._scheduler_rules.health_changed(component, error, notify)
        if component == "coordinator" and not error:
            self._task_rules.outage_ended()

    def ledger_rebuilt(self, details: str) -> None:
        alert = self._alerts.create("history", "the ledger was lost, and has been rebuilt", details)
        self._send_alert(default_channels(self._settings), alert)

    # Sending

    def _default_notify(self) -> Notify:
        """For the alerts that concern no task with channels of its own."""
        settings = self._settings
        return Notify(tuple(default_channels(settings)), repeat=default_repeat(settings))

    def _channels_of_tasks(self) -> set[str]:
        tasks = self._task_rules.tasks.values()
        return {name for task in tasks if task.notify for name in task.notify.to}

    def _send_alert(self, channels: Sequence[str], alert: Alert) -> None:
        for name in dict.fromkeys(channels):
            message = self._outbox.add(name, alert.task or "", alert.event, alert.to_json())
            self._dispatcher.enqueue(message)

    def _ping_for_run(self, task: Task, run: Run, signal: PingSignal) -> None:
        if task.ping:
            fire = f"{run.fire_id} {run.scheduled_for}"
            self._send_ping(task, fire, signal, f"run {run.id}: {short_outcome(run)}")

    def _send_ping(self, task: Task, fire: str, signal: PingSignal, outcome: str) -> None:
        """`fire` tells this fire from the task's others."""
        assert task.ping
        host = self._alerts.host
        ping = Ping(
            url=task.ping,
            signal=signal,
            fire_uuid=str(uuid.uuid5(uuid.NAMESPACE_URL, f"{host} {task.key} {fire}")),
            body=f"{task.key} on {host}, {outcome}\n",
            expires_at=self._outbox.now() + _PING_LIFETIME_MS,
        )
        message = self._outbox.add(PING_PREFIX + task.key, "", PING_KIND, ping.to_json())
        self._dispatcher.enqueue(message)

    def _find_route(self, queue: str, body: Any) -> Route | None:
        if queue.startswith(PING_PREFIX):
            ping = Ping.from_json(body)
            if ping.expires_at < self._outbox.now():
                return None
            return Route(PING_PREFIX + urlsplit(ping.url).netloc, ping.send)
        name, _, recipient = queue.partition(RECIPIENT_SEPARATOR)
        try:
            channel = find_channel(name, self._settings.channels)
        except InvalidError:
            if not self._tasks_loaded or name in self._channels_of_tasks():
                raise DeliveryError("it is not among the channels in the settings") from None
            log.warning("dropping an alert for %s, which is no longer a channel", name)
            return None
        if recipient and not channel.has_recipient(recipient):
            return None
        context = DeliveryContext(
            is_service=self._settings.locations.root is None, only_recipient=recipient
        )
        server = name.partition(":")[0]  # every mailto: address goes to the one sendmail
        return Route(server, partial(channel.deliver, Alert.from_json(body), context))
