"""Sending a command's requests to the scheduler, with a hint if it is not running."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from ngnd.api.client import ControlClient, DaemonDownError
from ngnd.api.messages import StatusReply, StatusRequest
from ngnd.api.wire import ControlRequest, ReplyT
from ngnd.cli.context import CommandContext
from ngnd.cli.terminal import print_stderr
from ngnd.core.problem import RefusedError

HINT_TIMEOUT_S = 1  # for an answer that a command can do without


def client(context: CommandContext) -> ControlClient:
    return ControlClient(context.locations.socket)


def send(context: CommandContext, request: ControlRequest[ReplyT]) -> ReplyT:
    with start_hint(context):
        return client(context).send(request)


@contextlib.contextmanager
def start_hint(context: CommandContext) -> Iterator[None]:
    """Say how to start a scheduler that turns out to be down."""
    try:
        yield
    except DaemonDownError as error:
        raise RefusedError(f"{error}; start it with: {context.start_command}") from None


def status_or_none(context: CommandContext) -> StatusReply | None:
    try:
        return client(context).send(StatusRequest(), HINT_TIMEOUT_S)
    except RefusedError:
        return None


def is_alive(context: CommandContext) -> bool:
    """Going by the history, which costs the scheduler nothing, unless none is kept."""
    if context.keeps_history:
        return context.scheduler_is_alive()
    return status_or_none(context) is not None


def warn_if_settings_not_reloaded(context: CommandContext) -> None:
    """Definitions apply when they are saved, so people expect it of the settings too."""
    settings = context.locations.settings
    with contextlib.suppress(OSError):
        saved_at = os.stat(settings).st_ctime_ns // 1_000_000
        status = status_or_none(context)
        if status and saved_at > status.settings_read_at:
            reload = context.command("reload")
            print_stderr(
                f"{settings} has changed since the scheduler read it; to apply it: {reload}"
            )
