"""Working out an outcome, as the fields of an `end` message, from how a command ended."""

from __future__ import annotations

import signal
from collections.abc import Collection
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ngnd.core.messages import Message


def failure(reason: str, detail: str) -> Message:
    return {"status": "failure", "reason": reason, "detail": detail}


def exit_fields(returncode: int) -> Message:
    """As in `subprocess`, a negative return code stands for a signal."""
    return {"signal": -returncode} if returncode < 0 else {"exit_code": returncode}


def command_outcome(returncode: int, success_codes: Collection[int]) -> Message:
    if returncode in success_codes:
        return {"status": "success"} | exit_fields(returncode)
    return failure("exit", _describe_exit(returncode)) | exit_fields(returncode)


def condition_outcome(returncode: int) -> Message:
    if returncode == 0:
        return {"status": "success"}
    if returncode == 1:
        return {"status": "skipped", "skip_reason": "condition not met"}
    return failure("exit", _describe_exit(returncode)) | exit_fields(returncode)


def _describe_exit(returncode: int) -> str:
    if returncode >= 0:
        return f"exit code {returncode}"
    number = -returncode
    name = signal.Signals(number).name if number <= signal.SIGSYS else f"signal {number}"
    return f"killed by {name}"
