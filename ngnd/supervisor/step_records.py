"""Telling the history what becomes of each step."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from ngnd.core.spec import StepSpec
from ngnd.supervisor.monitor import JobMonitor

if TYPE_CHECKING:
    from ngnd.core.messages import Message

_OUTCOME_KEYS = ("status", "reason", "detail", "exit_code", "signal")


class StepRecorder:
    """Emits a `step` record at each change of a step's status. Each record is a whole row."""

    def __init__(
        self,
        steps: list[StepSpec],
        emit: Callable[[Message], None],
        monitor: JobMonitor,
        *,
        enabled: bool,
    ) -> None:
        self._steps = steps if enabled else []
        self._emit = emit
        self._monitor = monitor
        self._rows: dict[str, Message] = {}  # by name
        self._clock_offset_ms = 0.0  # from the monotonic clock to the wall clock
        self._cpu_ms = 0  # used by the steps that have ended

    def begin(self, started_at: int, started_monotonic: float, outputs: Mapping[str, str]) -> None:
        """List every step. One that an earlier run has done keeps its output."""
        self._clock_offset_ms = started_at - started_monotonic * 1000
        for position, step in enumerate(self._steps, 1):
            name = step["name"]
            self._rows[name] = {"op": "step", "position": position, "name": name}
            if step.get("done"):
                output = _output_fields(step, outputs)
                self._update(name, status="skipped", detail="left to an earlier run", **output)
            else:
                self._update(name, status="pending")

    def start(self, step: StepSpec, monotonic: float) -> None:
        if self._rows:
            self._update(step["name"], status="running", started_at=self._wall_time(monotonic))

    def end(self, step: StepSpec, outcome: Message, outputs: Mapping[str, str]) -> None:
        if not self._rows:
            return
        cpu_before_ms, self._cpu_ms = self._cpu_ms, self._monitor.cpu_ms()
        self._update(
            step["name"],
            ended_at=self._wall_time(time.monotonic()),
            cpu_ms=self._cpu_ms - cpu_before_ms,
            **{key: outcome[key] for key in _OUTCOME_KEYS if key in outcome},
            **_output_fields(step, outputs),
        )

    def skip_the_rest(self) -> None:
        for name, row in self._rows.items():
            if row["status"] == "pending":
                self._update(name, status="skipped")

    def _update(self, name: str, **fields: object) -> None:
        self._rows[name].update(fields)
        self._emit(self._rows[name].copy())

    def _wall_time(self, monotonic: float) -> int:
        """Counted from the run's start, as its end is, so a change of the clock has no effect."""
        return round(monotonic * 1000 + self._clock_offset_ms)


def _output_fields(step: StepSpec, outputs: Mapping[str, str]) -> Message:
    name = step.get("output")
    return {"output_name": name, "output": outputs[name]} if name and name in outputs else {}
