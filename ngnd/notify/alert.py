"""An alert, its text and its JSON."""

from __future__ import annotations

import os
import re
import shlex
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from ngnd.core.text import UNSAFE_CHARS

AlertEvent = Literal[
    "failure",
    "behind",
    "recovery",
    "slow",
    "overrun",
    "stale",
    "dead",
    "incomplete",
    "output",
    "rejected",
    "history",
    "coordinator",
    "test",
]

_MAX_DETAILS_CHARS = 8000
_MAX_NAME_CHARS = 2000  # of the summary and the key, which a command gets as variables
_MAX_LISTED_ITEMS = 15
_MAX_ITEM_CHARS = 250
_LABEL_BYTES = 40  # room for "Why:", "Output:" and their line breaks
_CUT_MARK = "[...]"
_COLOUR_CODES = "\x1b\\[[0-9;]*[A-Za-z]"


class Alert(NamedTuple):
    """Something that people are told of. Its text has no control characters."""

    id: str  # the same in each retry, so that a receiver can drop repeats
    event: AlertEvent
    host: str
    created_at: int  # Unix milliseconds
    summary: str
    details: str
    command: str  # the ngn command that shows more
    task: str | None = None
    run_id: int | None = None
    output: str = ""

    @property
    def subject(self) -> str:
        return " ".join(f"[ngn] {self.host}: {self.summary}".split())

    def text(self, max_bytes: int | None = None) -> str:
        """The whole alert. To fit `max_bytes`, the output and details lose their beginnings."""
        when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(self.created_at // 1000))
        rows = {"Task": self.task, "Host": self.host, "Run": self.run_id, "Time": when}
        table = "".join(f"{name}: {value}\n" for name, value in rows.items() if value is not None)
        header = f"{self.subject}\n\n{table}"
        footer = f"\nSee more: {self.command}\n"
        details, output = self.details, self.output
        if max_bytes is not None:
            room = max(0, max_bytes - len((header + footer).encode()) - _LABEL_BYTES)
            details = _last_bytes(details, room // 2 if output else room)
            output = _last_bytes(output, room - len(details.encode()))
        text = header
        if details:
            text += f"Why: {details}\n"
        if output:
            text += f"\nOutput:\n{output}\n"
        return text + footer

    def to_json(self) -> dict[str, object]:
        """The form that the outbox stores and webhooks send. These keys must never change."""
        return {
            "id": self.id,
            "event": self.event,
            "host": self.host,
            "at": self.created_at,
            "summary": self.summary,
            "why": self.details,
            "more": self.command,
            "task": self.task,
            "run_id": self.run_id,
            "output": self.output,
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Alert:
        return cls(
            id=stored["id"],
            event=stored["event"],
            host=stored["host"],
            created_at=stored["at"],
            summary=stored["summary"],
            details=stored["why"],
            command=stored["more"],
            task=stored["task"],
            run_id=stored["run_id"],
            output=stored["output"],
        )


SendAlert = Callable[[Sequence[str], Alert], None]  # takes the names of the channels


class AlertFactory(NamedTuple):
    """Makes the alerts of one scheduler, filling in their id, host, time and command."""

    host: str
    root: str | None  # the project's folder; None for the service

    def create(
        self,
        event: AlertEvent,
        summary: str,
        details: str = "",
        *,
        task: str | None = None,
        run_id: int | None = None,
        output: str = "",
        command: str | None = None,
    ) -> Alert:
        """`command` replaces the one that shows the run, or else the task."""
        return Alert(
            id=os.urandom(16).hex(),
            event=event,
            host=_plain_text(self.host),
            created_at=time.time_ns() // 1_000_000,
            summary=_plain_text(summary[:_MAX_NAME_CHARS]),
            details=_plain_text(details[:_MAX_DETAILS_CHARS]),
            command=_plain_text(command or self._command(task, run_id)),
            task=task and _plain_text(task[:_MAX_NAME_CHARS]),
            run_id=run_id,
            output=_plain_text(output).strip("\n"),
        )

    def command_line(self, command: str, *arguments: str) -> str:
        """An ngn command about this scheduler, for the reader to type."""
        root = ["--root", self.root] if self.root else []
        dashes = ["--"] if any(argument.startswith("-") for argument in arguments) else []
        return shlex.join(["ngn", *root, command, *dashes, *arguments])

    def _command(self, task: str | None, run_id: int | None) -> str:
        if run_id is not None:
            return self.command_line("show", str(run_id))
        return self.command_line("status") if task is None else self.command_line("runs", task)


def listing(items: Sequence[str]) -> list[str]:
    """As many of the items as an alert has room for, and then a count of the rest."""
    shown = [item[:_MAX_ITEM_CHARS] for item in items[:_MAX_LISTED_ITEMS]]
    left_out = len(items) - len(shown)
    return [*shown, f"and {left_out} more"] if left_out else shown


def _last_bytes(text: str, size: int) -> str:
    data = text.encode()
    if len(data) <= size:
        return text
    kept = max(0, size - len(_CUT_MARK))
    return _CUT_MARK + data[len(data) - kept :].decode(errors="ignore")


def _plain_text(text: str) -> str:
    """Remove the codes that a terminal or a mail reader would act on."""
    text = re.sub(_COLOUR_CODES, "", text).replace("\r\n", "\n").replace("\r", "\n")
    return re.sub(UNSAFE_CHARS, "\N{REPLACEMENT CHARACTER}", text)
