"""Triggering a task and following it to its end."""

from __future__ import annotations

import time
from collections.abc import Callable

from ngnd.api.history import Row
from ngnd.api.messages import RerunRequest, RunFinishedReply, TriggerRequest
from ngnd.cli import output, scheduler
from ngnd.cli.context import CommandContext
from ngnd.cli.terminal import print_stderr
from ngnd.core.problem import RefusedError

RESTART_GRACE_S = 1  # a scheduler that is down for less is not worth a message
RESTART_TIMEOUT_S = 120


def fire_failed(last_run: Row) -> bool:
    """Whether a fire's work was not done, given its last row.

    A skip counts, unless the job itself found at its first attempt that there was nothing to do.
    """
    if last_run["status"] == "skipped":
        return last_run["started_at"] is None or bool(last_run["retry_of"])
    return bool(last_run["status"] == "failure")


class RunWatcher:
    """Triggers a task, and prints its output and outcome through all its attempts.

    It follows the history rather than the socket, so it survives a restart of the scheduler.
    """

    def __init__(
        self,
        context: CommandContext,
        *,
        quiet: bool,
        start_scheduler: Callable[[], object] | None = None,
    ) -> None:
        """`start_scheduler` is called to have the run adopted, should the scheduler stop."""
        self._context = context
        self._quiet = quiet
        self._start_scheduler = start_scheduler
        self._down_since: float | None = None
        self._reported_down = False
        self.run_id: int | None = None  # the latest attempt's

    def trigger(self, request: TriggerRequest | RerunRequest) -> Row:
        """Return the row of the fire's last attempt."""
        context = self._context
        if isinstance(request, TriggerRequest) and not context.keeps_history:
            return self._wait_on_socket(request)
        run_id = scheduler.client(context).send(request).run_id
        return self.follow_fire(context.require_run(run_id))

    def follow_fire(self, first: Row) -> Row:
        """Follow a fire from its first attempt, and return the row of its last."""
        run = self._follow(first)
        while run["retried"]:
            run = self._follow(self._wait_for_retry(run))
        output.hint_about_defaults(self._context.history, run)
        return run

    def _wait_for_retry(self, run: Row) -> Row:
        while True:
            for attempt in self._context.history.attempts(run):
                if attempt["id"] > run["id"]:
                    return attempt
            self.sleep(output.POLL_INTERVAL_S)

    def _follow(self, run: Row) -> Row:
        self.run_id = run["id"]
        if run["status"] == "pending" and run["detail"]:
            print_stderr(output.summary(run))
        printer = None if self._quiet else output.LivePrinter()
        follower = output.LogFollower(self._context.history, printer)
        follower.watch(run["id"])
        interval_s = output.POLL_INTERVAL_S / 16  # so that a short run is seen to end soon
        follower.poll()
        while follower.watched:
            self.sleep(interval_s)
            interval_s = min(output.POLL_INTERVAL_S, interval_s * 1.3)
            follower.poll()
        run = self._context.require_run(run["id"])
        print_stderr(output.summary(run))
        return run

    def sleep(self, seconds: float) -> None:
        """Wait, and then deal with a scheduler that has stopped."""
        time.sleep(seconds)
        if scheduler.is_alive(self._context):
            self._down_since = None
            self._reported_down = False
            return
        self._down_since = self._down_since or time.monotonic()
        down_s = time.monotonic() - self._down_since
        if down_s > RESTART_TIMEOUT_S:
            words = ("status",) if self.run_id is None else ("logs", "-f", self.run_id)
            later = self._context.command(*words)
            raise RefusedError(f"the scheduler is still down; once it is back, see: {later}")
        if down_s > RESTART_GRACE_S and self._start_scheduler:
            self._start_scheduler()
        elif down_s > RESTART_GRACE_S and not self._reported_down:
            print_stderr("the scheduler has stopped, but runs continue; waiting for it to restart")
            self._reported_down = True

    def _wait_on_socket(self, request: TriggerRequest) -> Row:
        """With no history to follow, only the scheduler can tell the outcome."""
        task = request.task
        request.wait = True
        for reply in scheduler.client(self._context).stream(request):
            if isinstance(reply, RunFinishedReply):
                print_stderr(f"{task}: {reply.status}; with no history, there is no more to show")
                known = {"started_at": reply.started_at, "retry_of": reply.retry_of}
                return {"id": reply.run_id, "task": task, "status": reply.status} | known
            self.run_id = reply.run_id
        raise RefusedError(f"the scheduler stopped before {task} had ended")
