"""An alert, and its words."""

from __future__ import annotations

import os
import re
import shlex
import time
from dataclasses import asdict
from typing import Literal, NamedTuple

from ngnd.core import words
from ngnd.core.run import Run
from ngnd.core.text import UNSAFE

Event = Literal[
    "failure",
    "recovery",
    "overrun",
    "stale",
    "output",
    "rejected",
    "history",
    "coordinator",
    "test",
]

TAIL_LINES = 20
_MAX_WHY = 4000
_COLOURS = "\x1b\\[[0-9;]*[A-Za-z]"


class Alert(NamedTuple):
    id: str  # the same in each try, so that a receiver can drop repeats
    event: Event
    host: str
    at: int
    summary: str
    why: str
    more: str  # the command that shows more
    task: str | None = None
    run_id: int | None = None
    output: str = ""

    @property
    def subject(self) -> str:
        return " ".join(f"[ngn] {self.host}: {self.summary}".split())

    def text(self, limit: int | None = None) -> str:
        """The whole alert. To fit `limit` bytes it loses the start of its output, then of `why`."""
        when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(self.at // 1000))
        rows = {"Task": self.task, "Host": self.host, "Run": self.run_id, "Time": when}
        head = "".join(f"{name}: {value}\n" for name, value in rows.items() if value is not None)
        head, foot = f"{self.subject}\n\n{head}", f"\nSee more: {self.more}\n"
        why, output = self.why, self.output
        if limit is not None:
            room = max(0, limit - len((head + foot).encode()) - 40)
            why = _last_bytes(why, room // 2 if output else room)
            output = _last_bytes(output, room - len(why.encode()))
        return head + (why and f"Why: {why}\n") + (output and f"\nOutput:\n{output}\n") + foot


def _last_bytes(text: str, size: int) -> str:
    data = text.encode()
    if len(data) <= size:
        return text
    return "[...]" + data[len(data) - max(0, size - 5) :].decode(errors="ignore")


class Writer(NamedTuple):
    """Makes the alerts of one scheduler."""

    host: str
    root: str | None

    def alert(
        self,
        event: Event,
        summary: str,
        why: str = "",
        *,
        task: str | None = None,
        run_id: int | None = None,
        output: str = "",
    ) -> Alert:
        if run_id is not None:
            more = ["show", str(run_id)]
        elif task is not None:
            more = ["runs", *["--"] * task.startswith("-"), task]
        else:
            more = ["status"]
        root = ["--root", self.root] if self.root else []
        return Alert(
            id=os.urandom(16).hex(),
            event=event,
            host=plain(self.host),
            at=time.time_ns() // 1_000_000,
            summary=plain(summary),
            why=plain(why[:_MAX_WHY]),
            more=plain(shlex.join(["ngn", *root, *more])),
            task=task and plain(task),
            run_id=run_id,
            output=plain(output).strip("\n"),
        )


def plain(text: str) -> str:
    """Text with nothing that a terminal or a mail reader would obey."""
    text = re.sub(_COLOURS, "", text).replace("\r\n", "\n").replace("\r", "\n")
    return re.sub(UNSAFE, "\N{REPLACEMENT CHARACTER}", text)


def tail(output: str) -> str:
    return "\n".join(output.rstrip("\n").rsplit("\n", TAIL_LINES)[-TAIL_LINES:])[-8000:]


def cause(run: Run) -> str:
    """How a run ended, in words that hold nothing which the job wrote."""
    return words.why(asdict(run) | {"detail": None}) or run.status


def account(run: Run) -> str:
    """How a run ended, in full."""
    notes = [f"attempt {run.attempt}"] * (run.attempt > 1)
    if run.started_at and run.ended_at:
        notes.append(f"after {words.span(run.ended_at - run.started_at)}")
    why = words.why(asdict(run)) or f"it ended in {run.status}"
    return f"{why} ({', '.join(notes)})" if notes else why
