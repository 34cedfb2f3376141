"""The `command` channel."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Self

from ngnd.core.locations import SERVICE_USER
from ngnd.notify.alert import Alert
from ngnd.notify.channels.base import DEFAULT_TIMEOUT_MS, Channel, ChannelOptions, DeliveryContext
from ngnd.notify.transports.program import pipe_to_program

_SHELL = ("/bin/bash", "-e", "-o", "pipefail", "-c")


@dataclass(frozen=True)
class CommandChannel(Channel):
    """Runs a command, with the alert's text as its input and its fields as variables."""

    kind = "command"
    label = "command: TEXT"
    option_names = ("user",)

    argv: tuple[str, ...] = field(repr=False)
    user: str | None = None
    timeout_ms: int = DEFAULT_TIMEOUT_MS

    @classmethod
    def parse(cls, options: ChannelOptions) -> Self:
        argv = options.texts("command")
        if isinstance(options.raw["command"], str):
            argv = (*_SHELL, *argv)
        user = options.text("user") if "user" in options else None
        return cls(argv, user, options.timeout_ms)

    def send(self, alert: Alert, context: DeliveryContext) -> None:
        default_user = SERVICE_USER if context.is_service else None
        pipe_to_program(
            self.argv,
            alert.text().encode(),
            timeout_ms=self.timeout_ms,
            show_output=context.show_output,
            user=self.user or default_user,
            variables={
                "NGN_EVENT": alert.event,
                "NGN_HOST": alert.host,
                "NGN_TASK": alert.task or "",
                "NGN_RUN_ID": "" if alert.run_id is None else str(alert.run_id),
                "NGN_SUBJECT": alert.subject,
                "NGN_ALERT_ID": alert.id,
            },
        )
