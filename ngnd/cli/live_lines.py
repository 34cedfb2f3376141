"""A line on the terminal for each run, while a scheduler works in the foreground."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import threading
import time
from collections.abc import Sequence
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from ngnd.cli import output, times
from ngnd.cli.terminal import STATUS_STYLES, columns, cut, one_line, styled_for_stdout
from ngnd.core import words
from ngnd.core.events import EventListener
from ngnd.core.run import Outcome, Run, TaskState
from ngnd.core.task import Task
from ngnd.core.terminal_text import plain_text

if TYPE_CHECKING:
    from ngnd.core.messages import Message

_MAX_QUEUED_TEXTS = 2000  # past this, lines for a slow or stopped terminal are dropped
_ANNOUNCE_AFTER_S = 1.0  # a quicker run gets only the line for its end
_FAILURE_TAIL_LINES = 10
_MARKS = {"success": "✓", "failure": "✗", "skipped": "-"}


class LiveLines(EventListener):
    """Prints a line as each run ends, and as tasks change.

    The engine only queues the text. A thread prints it, so Ctrl-S or a full pipe delays no fire.
    """

    def __init__(self, *, all_output: bool = False) -> None:
        self.tasks: dict[str, Task] = {}
        self._all_output = all_output
        self._queue: SimpleQueue[str | None] = SimpleQueue()
        # By run id: when to print its "started" line, and that line.
        self._unannounced: dict[int, tuple[float, str]] = {}
        self._dropped = 0
        self._thread = threading.Thread(target=self._print_all, name="lines", daemon=True)

    def begin(self) -> None:
        """Start printing. Not sooner than this, as the scheduler forks while it starts up."""
        self._thread.start()

    def close(self) -> None:
        if self._thread.is_alive():
            self._queue.put(None)
            self._thread.join(5)

    def defined(self, task: Task) -> None:
        change = "changed" if task.key in self.tasks else "added"
        self.tasks[task.key] = task
        if self._thread.is_alive():
            when = words.for_reader(task.schedule_words) if task.enabled else "disabled"
            self._enqueue(_line("•", task.key, one_line(f"{change}: {when}")))

    def undefined(self, key: str) -> None:
        if self.tasks.pop(key, None):
            self._enqueue(_line("•", key, "removed"))

    def started(self, task: Task, run: Run) -> None:
        line = _run_line(run, styled_for_stdout("▸", "cyan"), "started")
        if self._all_output:
            self._enqueue(line)
        else:
            self._unannounced[run.id] = time.monotonic() + _ANNOUNCE_AFTER_S, line
            self._enqueue("")  # wakes the printer

    def logged(self, task: Task, run: Run, records: Sequence[Message]) -> None:
        if self._all_output:
            self._enqueue("".join(output.render(record, " " * 11) for record in records))

    def ended(self, task: Task, run: Run, outcome: Outcome, task_state: TaskState) -> None:
        self._unannounced.pop(run.id, None)
        row = {field.name: getattr(run, field.name) for field in dataclasses.fields(run)}
        text = words.run_explanation(row).partition("\n")[0]
        if run.status == "skipped":
            text = f"skipped: {text}"
        elif run.status == "failure":
            again = ", will try again" if run.retried else ""
            text = f"failed after {words.run_duration(row, times.now())}{again}: {text}"
        else:
            result = f" → {run.result[:500]}" if run.result else ""
            text = f"done in {words.run_duration(row, times.now())}{result}"
        line = _run_line(
            run, styled_for_stdout(_MARKS[run.status], STATUS_STYLES[run.status]), text
        )
        if run.status == "failure" and not self._all_output:
            for output_line in (
                plain_text(outcome.tail).rstrip().splitlines()[-_FAILURE_TAIL_LINES:]
            ):
                line += f"{' ' * 11}{styled_for_stdout(output_line, 'dim')}\n"
        self._enqueue(line)

    def _enqueue(self, text: str) -> None:
        if self._queue.qsize() >= _MAX_QUEUED_TEXTS:
            if text:
                self._dropped += 1
            return
        if self._dropped:
            text = f"({self._dropped:,} left out, as the terminal was not reading)\n{text}"
            self._dropped = 0
        self._queue.put(text)

    def _print_all(self) -> None:
        # Not through sys.stdout: a thread that is blocked inside it would keep its lock at exit.
        encoding = sys.stdout.encoding
        with contextlib.suppress(OSError), open(os.dup(1), "wb") as stream:
            while (text := self._next_text()) is not None:
                stream.write(text.encode(encoding, "backslashreplace"))
                stream.flush()

    def _next_text(self) -> str | None:
        """Wait for queued text, or for a "started" line to come due. None means stop."""
        timeout_s = None
        for run_id, (due, line) in self._unannounced.copy().items():
            remaining_s = due - time.monotonic()
            if remaining_s > 0:
                timeout_s = remaining_s
                break
            if self._unannounced.pop(run_id, None):
                return line
        try:
            return self._queue.get(timeout=timeout_s)
        except Empty:
            return ""


def _run_line(run: Run, mark: str, text: str) -> str:
    attempt = f", try {run.attempt}" if run.attempt > 1 else ""
    key = one_line(run.task)
    number = f"(run {run.id}{attempt})"
    text = one_line(text)
    if run.status == "success" and (room := columns()):  # a result may be cut; a cause may not
        text = cut(text, max(30, room - len(key) - len(number) - 13))
    return _line(mark, key, f"{styled_for_stdout(number, 'dim')} {text}")


def _line(mark: str, key: str, safe_text: str) -> str:
    clock = styled_for_stdout(times.local(times.now(), "%T"), "dim")
    return f"{clock} {mark} {styled_for_stdout(one_line(key), 'bold')} {safe_text}\n"
