"""The table of a run's steps."""

from __future__ import annotations

from collections.abc import Sequence

from ngnd.api.history import Row
from ngnd.cli.table import Cell, print_heading, print_table
from ngnd.cli.terminal import STATUS_STYLES, cut
from ngnd.core import words

_HEADER = ("STEP", "STATUS", "TOOK", "CPU", "EXIT", "")
_MAX_OUTPUT_CHARS = 200


def print_steps(steps: Sequence[Row], now: int) -> None:
    print_heading("Steps")
    rows = [_cells(step, now) for step in steps]
    print_table(_HEADER, rows, right=(2, 3, 4), squeeze=(0, 5), indent="  ")


def _cells(step: Row, now: int) -> list[Cell]:
    is_timed = step["ended_at"] is not None or step["status"] == "running"
    notes = [step["detail"]]
    if step["output_name"]:
        notes.append(f"{step['output_name']}={cut(step['output'], _MAX_OUTPUT_CHARS)}")
    return [
        step["name"],
        (words.run_status(step), STATUS_STYLES.get(step["status"])),
        words.run_duration(step, now) if is_timed else "-",
        "-" if step["cpu_ms"] is None else words.short_duration(step["cpu_ms"]),
        "-" if step["exit_code"] is None else str(step["exit_code"]),
        "; ".join(filter(None, notes)),
    ]
