"""Firing a task and following it to its end. Its output comes from the history."""

from __future__ import annotations

import contextlib
import threading
from queue import Empty, SimpleQueue

from ngnd.cli import output
from ngnd.cli.history import Reader
from ngnd.cli.terminal import remark
from ngnd.core.problem import RefusedError
from ngnd.store import queries
from ngnd.store.queries import Row
from ngnd.system import control


class Watch:
    def __init__(self, reader: Reader, *, quiet: bool) -> None:
        self._reader = reader
        self._quiet = quiet
        self.run_id: int | None = None  # the latest attempt's

    def trigger(self, task: str, trigger: str) -> Row:
        """Return the row of the fire's last attempt."""
        reader, self.run_id = self._reader, None
        request = {"op": "trigger", "task": task, "wait": True, "trigger": trigger}
        inbox: SimpleQueue[Row | Exception] = SimpleQueue()
        threading.Thread(target=self._listen, args=(request, inbox), daemon=True).start()
        first = inbox.get()
        if isinstance(first, Exception):
            raise first
        follower = output.Follower(
            reader.db, (lambda _: None) if self._quiet else output.print_rows
        )
        reply: Row | Exception = first
        while not isinstance(reply, Exception):
            if "run" in reply:
                self.run_id = reply["run"]
                follower.watch(reply["run"])
                self._remark_if_waiting(reply["run"])
            for ended in follower.poll():
                remark(output.summary(ended))
            if "done" in reply:
                return reader.run(reply["done"])
            reply = {}
            with contextlib.suppress(Empty):
                reply = inbox.get(timeout=output.POLL)
        raise RefusedError(
            f"the scheduler stopped before run {self.run_id} was over; once it is back, see:"
            f" {reader.command('logs', '-f', self.run_id)}"
        )

    def _listen(self, request: Row, inbox: SimpleQueue[Row | Exception]) -> None:
        try:
            for reply in control.replies(self._reader.place.socket, request):
                inbox.put(reply)
            inbox.put(control.DaemonDownError("the scheduler stopped before it answered"))
        except (RefusedError, OSError, ValueError) as error:
            inbox.put(error)

    def _remark_if_waiting(self, run_id: int) -> None:
        run = queries.run(self._reader.db, run_id)
        if run and run["status"] == "pending" and run["detail"]:
            remark(output.summary(run))
