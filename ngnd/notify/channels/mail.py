"""The `mail` channel."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Literal, Self
from urllib.parse import unquote

from ngnd.core.channels import SENDMAIL, parse_mail_address
from ngnd.core.problem import InvalidError
from ngnd.notify.alert import Alert
from ngnd.notify.channels.base import (
    DEFAULT_TIMEOUT_MS,
    Channel,
    ChannelOptions,
    DeliveryContext,
    MissingRequirement,
)
from ngnd.notify.transports.program import pipe_to_program
from ngnd.notify.transports.smtp_server import SmtpServer

_SMTP_SCHEMES = ("smtp", "smtps", "smtp+plain")
_DEFAULT_PORTS = {"starttls": 587, "tls": 465, "none": 25}


@dataclass(frozen=True)
class MailChannel(Channel):
    """Mails each alert, through an SMTP server or else the host's sendmail."""

    kind = "mail"
    label = "mail: ADDRESS"
    option_names = ("from", "smtp", "password_file", "sendmail")

    recipients: tuple[str, ...]
    sender: str | None = None
    smtp: SmtpServer | None = None
    sendmail: str = SENDMAIL
    timeout_ms: int = DEFAULT_TIMEOUT_MS

    @classmethod
    def parse(cls, options: ChannelOptions) -> Self:
        addresses = ",".join(options.texts("mail")).split(",")
        recipients = tuple(map(parse_mail_address, addresses))
        sender = parse_mail_address(options.text("from")) if "from" in options else None
        if "smtp" in options and "sendmail" in options:
            raise InvalidError("give `smtp` or `sendmail`, not both")
        if "password_file" in options and "smtp" not in options:
            raise InvalidError("password_file is for `smtp`; add that, or drop it")
        smtp = _parse_smtp(options) if "smtp" in options else None
        sendmail = options.path("sendmail") if "sendmail" in options else SENDMAIL
        return cls(recipients, sender, smtp, sendmail, options.timeout_ms)

    def send(self, alert: Alert, context: DeliveryContext) -> None:
        # Imported late, so that an idle daemon does not hold the mail and TLS libraries in memory.
        from ngnd.notify.transports import mail

        if self.smtp:
            sender = self.sender or f"ngn@{mail.domain_of(alert.host)}"
            mail.send_by_smtp(
                self.smtp,
                mail.compose(alert, sender, self.recipients),
                sender,
                [context.only_recipient] if context.only_recipient else self.recipients,
                timeout_ms=self.timeout_ms,
                others_have_it=bool(context.only_recipient),
            )
        else:
            # The host's own mailer knows which domain to add to a bare name.
            message = mail.compose(alert, self.sender or "ngn", self.recipients)
            sender_option = ["-f", self.sender] if self.sender else []
            pipe_to_program(
                [self.sendmail, "-i", *sender_option, "--", *self.recipients],
                bytes(message),
                timeout_ms=self.timeout_ms,
                show_output=context.show_output,
            )

    def has_recipient(self, recipient: str) -> bool:
        return recipient in self.recipients

    def has_secret(self) -> bool:
        return bool(self.smtp and self.smtp.password)

    def missing_requirement(self) -> MissingRequirement | None:
        if self.smtp or os.access(self.sendmail, os.X_OK):
            return None
        return MissingRequirement(
            f"alerts need {self.sendmail}, which is missing",
            "apt install default-mta, or use a mail channel with `smtp`",
        )


def _parse_smtp(options: ChannelOptions) -> SmtpServer:
    url = options.url("smtp", _SMTP_SCHEMES)
    if url.path.strip("/") or url.query or url.fragment:
        raise InvalidError("smtp takes only user, password, host and port; percent-encode / ? #")
    host = url.hostname or ""
    is_local = host in ("localhost", "127.0.0.1", "::1")
    security: Literal["tls", "starttls", "none"]
    if url.scheme == "smtps":
        security = "tls"
    elif url.scheme == "smtp+plain" or is_local:
        security = "none"
    else:
        security = "starttls"
    password_file = options.path("password_file") if "password_file" in options else None
    passwords = [given for given in (url.password, password_file) if given]
    if len(passwords) != (1 if url.username else 0):
        raise InvalidError("smtp needs a user and one password, in the URL or in password_file")
    if url.username and security == "none" and not is_local:
        raise InvalidError("smtp+plain would send the password unencrypted; use smtp or smtps")
    return SmtpServer(
        host=host,
        port=url.port or _DEFAULT_PORTS[security],
        security=security,
        user=unquote(url.username) if url.username else None,
        password=unquote(url.password) if url.password else None,
        password_file=password_file,
    )
