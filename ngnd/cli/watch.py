"""Firing a task and following it to its end.

It follows the history rather than the socket, so it rides out a restart of the scheduler.
"""

from __future__ import annotations

import time
from collections.abc import Callable

from ngnd.cli import output
from ngnd.cli.history import Reader
from ngnd.cli.terminal import remark
from ngnd.core.problem import RefusedError
from ngnd.store import queries
from ngnd.store.queries import Row
from ngnd.system import control
from ngnd.system.sqlite import MEMORY

RESTART = 1  # seconds without a scheduler that are worth no remark
PATIENCE = 120  # seconds for it to come back


def failed(last: Row) -> bool:
    """Whether a fire failed, given its last row. A retry that was called off mends nothing."""
    return bool(
        last["status"] == "failure" or (last["status"] == "skipped" and last.get("retry_of"))
    )


class Watch:
    def __init__(
        self, reader: Reader, *, quiet: bool, revive: Callable[[], object] | None = None
    ) -> None:
        """`revive` starts a scheduler to take over the run, should there be none."""
        self._reader, self._quiet, self._revive = reader, quiet, revive
        self._down_since: float | None = None
        self._remarked = False
        self.run_id: int | None = None  # the latest attempt's

    def trigger(self, task: str, **fields: object) -> Row:
        """Return the row of the fire's last attempt."""
        reader, request = self._reader, {"op": "trigger", "task": task, **fields}
        if reader.path == MEMORY:
            return self._wait_blind(task, request)
        run = reader.run(control.ask(reader.locations.socket, request)["run"])
        while (run := self._follow(run))["retried"]:
            while (latest := queries.attempts(reader.db, run))[-1]["id"] == run["id"]:
                self._rest(output.POLL)
            run = next(attempt for attempt in latest if attempt["id"] > run["id"])
        output.remark_on_defaults(reader.db, run)
        return run

    def _follow(self, run: Row) -> Row:
        self.run_id = run["id"]
        if run["status"] == "pending" and run["detail"]:
            remark(output.summary(run))
        follower = output.Follower(self._reader.db, None if self._quiet else output.print_rows)
        follower.watch(run["id"])
        pause = output.POLL / 16  # a short run is seen to end soon
        while follower.poll() == [] and follower.watched:
            self._rest(pause)
            pause = min(output.POLL, pause * 1.3)
        run = self._reader.run(run["id"])
        remark(output.summary(run))
        return run

    def _rest(self, seconds: float) -> None:
        time.sleep(seconds)
        if self._reader.scheduler_is_alive():
            self._down_since, self._remarked = None, False
            return
        self._down_since = self._down_since or time.monotonic()
        down = time.monotonic() - self._down_since
        if down > PATIENCE:
            later = self._reader.command("logs", "-f", self.run_id)
            raise RefusedError(f"the scheduler is still down; once it is back, see: {later}")
        if down > RESTART and self._revive:
            self._revive()
        elif down > RESTART and not self._remarked:
            remark(f"the scheduler has stopped; run {self.run_id} goes on; waiting to hear of it")
            self._remarked = True

    def _wait_blind(self, task: str, request: Row) -> Row:
        for reply in control.replies(self._reader.locations.socket, request | {"wait": True}):
            if "done" in reply:
                remark(f"{task}: {reply['status']}; with no history, there is no more to show")
                return {"id": reply["done"], "task": task, "status": reply["status"]}
            self.run_id = reply["run"]
        raise RefusedError(f"the scheduler stopped before {task} was over")
