"""Composing a mail, and sending it to an SMTP server."""

from __future__ import annotations

import base64
import contextlib
import re
import smtplib
from collections.abc import Mapping, Sequence
from email import policy
from email.message import EmailMessage
from email.utils import formatdate

from ngnd.notify.alert import Alert
from ngnd.notify.errors import (
    ContentRefusedError,
    DeclinedError,
    DeliveryError,
    PartialDeliveryError,
    PermanentDeliveryError,
    reply_text,
)
from ngnd.notify.transports.smtp_server import SmtpServer
from ngnd.system import tls
from ngnd.system.reasons import reason

_Refusals = Mapping[str, tuple[int, bytes]]  # by recipient: the server's code and text

_MAX_PASSWORD_CHARS = 4096
_LOGIN_ACCEPTED = 235
_MESSAGE_TOO_LARGE = 552


def domain_of(host: str) -> str:
    """A host's name, reduced to what a mail header allows."""
    return ".".join(re.findall("[A-Za-z0-9-]+", host)) or "localhost"


def compose(alert: Alert, sender: str, recipients: Sequence[str]) -> EmailMessage:
    message = EmailMessage(policy.default.clone(cte_type="7bit"))
    message["From"] = sender
    message["To"] = ", ".join(recipients)
    # The library would decode an encoded word, and one can hide a line break.
    message["Subject"] = alert.subject.replace("=?", "= ?")
    message["Date"] = formatdate(alert.created_at / 1000, localtime=True)
    message["Message-ID"] = f"<{alert.id}@{domain_of(alert.host)}>"
    message["Auto-Submitted"] = "auto-generated"
    message["X-Ngn-Event"] = alert.event
    message.set_content(alert.text())
    return message


def send_by_smtp(
    server: SmtpServer,
    message: EmailMessage,
    sender: str,
    recipients: Sequence[str],
    *,
    timeout_ms: int,
    others_have_it: bool,
) -> None:
    """Raises DeliveryError.

    If all recipients are refused, the server's setup may be at fault, so the mail is retried. With
    `others_have_it`, the server is known to work, and a permanent refusal is believed.
    """
    address = f"{server.host}:{server.port}"
    try:
        with contextlib.closing(_connect(server, timeout_ms / 1000)) as client:
            if server.security == "starttls":
                client.starttls(context=tls.client_context())
            if server.user:
                _log_in(client, server.user, _password(server))
            refused = client.send_message(message, sender, recipients)
            with contextlib.suppress(OSError):
                client.quit()
    except smtplib.SMTPAuthenticationError as error:
        raise DeliveryError(f"the server refused the login ({error.smtp_code})") from None
    except smtplib.SMTPRecipientsRefused as error:
        if others_have_it and not _temporarily_refused(error.recipients):
            raise PermanentDeliveryError(_describe_refusals(error.recipients)) from None
        raise DeliveryError(_describe_refusals(error.recipients)) from None
    except smtplib.SMTPResponseException as error:
        raise _delivery_error(error) from None
    except smtplib.SMTPNotSupportedError:
        advice = "does not offer STARTTLS; if it is meant to be unencrypted, write smtp+plain://"
        raise DeliveryError(f"{address} {advice}") from None
    except smtplib.SMTPServerDisconnected:
        needs_tls = server.port == smtplib.SMTP_SSL_PORT and server.security != "tls"
        advice = "; that port takes smtps://" if needs_tls else ""
        raise DeliveryError(f"{address} hung up, or did not answer in time{advice}") from None
    except (OSError, ValueError) as error:
        raise DeliveryError(f"{address}: {reason(error)}") from None
    if refused:  # the others have it, and must not get it again at every retry
        retry_for = _temporarily_refused(refused)
        raise PartialDeliveryError(
            _describe_refusals(refused), retry_for, any_permanent=len(retry_for) < len(refused)
        )


def _connect(server: SmtpServer, timeout_s: float) -> smtplib.SMTP:
    if server.security == "tls":
        context = tls.client_context()
        return smtplib.SMTP_SSL(server.host, server.port, timeout=timeout_s, context=context)
    return smtplib.SMTP(server.host, server.port, timeout=timeout_s)


def _password(server: SmtpServer) -> str:
    if server.password_file is None:
        return server.password or ""
    try:
        with open(server.password_file, encoding="utf-8-sig") as file:
            return file.readline(_MAX_PASSWORD_CHARS).rstrip("\n")
    except OSError as error:
        raise DeliveryError(f"cannot read {server.password_file}: {reason(error)}") from None


def _log_in(client: smtplib.SMTP, user: str, password: str) -> None:
    client.ehlo_or_helo_if_needed()
    mechanisms = set(client.esmtp_features.get("auth", "").upper().split())
    if not mechanisms & {"PLAIN", "LOGIN", "CRAM-MD5"}:
        raise DeliveryError("the server offers no login by password")
    if (user + password).isascii() or "PLAIN" not in mechanisms:
        client.login(user, password)
        return
    # The library sends only ASCII, though the PLAIN mechanism takes UTF-8 (RFC 4616).
    login = base64.b64encode(f"\0{user}\0{password}".encode()).decode()
    code, reply = client.docmd("AUTH", f"PLAIN {login}")
    if code != _LOGIN_ACCEPTED:
        raise smtplib.SMTPAuthenticationError(code, reply)


def _delivery_error(error: smtplib.SMTPResponseException) -> DeliveryError:
    code = error.smtp_code
    # A server that is told the size beforehand refuses a large message at the MAIL FROM command.
    too_large = isinstance(error, smtplib.SMTPSenderRefused) and code == _MESSAGE_TOO_LARGE
    if too_large or isinstance(error, smtplib.SMTPDataError):
        error_class = ContentRefusedError if code >= 500 else DeclinedError
        return error_class(f"the server refused the message ({code})", reply=error.smtp_error)
    return DeliveryError(f"the server answered {code} {reply_text(error.smtp_error)}")


def _temporarily_refused(refused: _Refusals) -> list[str]:
    return [recipient for recipient, (code, _) in refused.items() if code < 500]


def _describe_refusals(refused: _Refusals) -> str:
    parts = (f"{to} ({code} {reply_text(reply)})" for to, (code, reply) in refused.items())
    return "the server refused " + ", ".join(parts)
