"""Alerts as mail."""

from __future__ import annotations

import contextlib
import re
import smtplib
import ssl
from email import policy
from email.message import EmailMessage
from email.utils import formatdate

from ngnd.core.channels import Mail, Smtp
from ngnd.notify.alert import Alert
from ngnd.notify.senders import (
    ContentError,
    DeclinedError,
    FinalError,
    PartlyError,
    UndeliveredError,
)
from ngnd.system.reasons import reason


def compose(channel: Mail, alert: Alert) -> EmailMessage:
    message = EmailMessage(policy.default.clone(cte_type="7bit"))
    message["From"] = _sender(channel, alert)
    message["To"] = ", ".join(channel.to)
    # The library would decode an encoded word, and one can hide a line break.
    message["Subject"] = alert.subject.replace("=?", "= ?")
    message["Date"] = formatdate(alert.at / 1000, localtime=True)
    message["Message-ID"] = f"<{alert.id}@{_domain(alert)}>"
    message["Auto-Submitted"] = "auto-generated"
    message["X-Ngn-Event"] = alert.event
    message.set_content(alert.text())
    return message


def _domain(alert: Alert) -> str:
    return ".".join(re.findall("[A-Za-z0-9-]+", alert.host)) or "localhost"


def _sender(channel: Mail, alert: Alert) -> str:
    # A bare name is for the host's own mailer, which knows the domain to add.
    return channel.sender or (f"ngn@{_domain(alert)}" if channel.smtp else "ngn")


def by_smtp(channel: Mail, server: Smtp, alert: Alert, only: str = "") -> None:
    try:
        with contextlib.closing(_connect(server, channel.timeout / 1000)) as link:
            if server.security == "starttls":
                link.starttls(context=ssl.create_default_context())
            if server.user:
                link.login(server.user, _password(server))
            message = compose(channel, alert)
            to = [only] if only else channel.to
            refused = link.send_message(message, _sender(channel, alert), to)
            with contextlib.suppress(OSError):
                link.quit()
    except smtplib.SMTPAuthenticationError as error:
        raise UndeliveredError(f"the server refused the login ({error.smtp_code})") from None
    except smtplib.SMTPRecipientsRefused as error:
        final = only and not _for_now(error.recipients)
        raise (FinalError if final else UndeliveredError)(_refusals(error.recipients)) from None
    except smtplib.SMTPDataError as error:
        kind = ContentError if error.smtp_code >= 500 else DeclinedError
        raise kind(f"the server refused the message ({error.smtp_code})") from None
    except smtplib.SMTPResponseException as error:
        raise UndeliveredError(f"the server answered {error.smtp_code}") from None
    except smtplib.SMTPNotSupportedError:
        raise UndeliveredError("the server does not offer STARTTLS, or a login") from None
    except smtplib.SMTPServerDisconnected:
        raise UndeliveredError("the server hung up, or did not answer in time") from None
    except (OSError, ValueError) as error:
        raise UndeliveredError(reason(error)) from None
    if refused:  # the others have it, and must not get it at every try
        later = _for_now(refused)
        raise PartlyError(_refusals(refused), later, for_good=len(later) < len(refused))


def _for_now(refused: dict[str, tuple[int, bytes]]) -> list[str]:
    return [to for to, (code, _) in refused.items() if code < 500]


def _connect(server: Smtp, timeout: float) -> smtplib.SMTP:
    if server.security == "tls":
        context = ssl.create_default_context()
        return smtplib.SMTP_SSL(server.host, server.port, timeout=timeout, context=context)
    return smtplib.SMTP(server.host, server.port, timeout=timeout)


def _password(server: Smtp) -> str:
    if server.password_file is None:
        return server.password or ""
    try:
        with open(server.password_file, encoding="utf-8-sig") as file:
            return file.readline(4096).rstrip("\n")
    except OSError as error:
        raise UndeliveredError(f"cannot read {server.password_file}: {reason(error)}") from None


def _refusals(refused: dict[str, tuple[int, bytes]]) -> str:
    return "the server refused " + ", ".join(f"{to} ({code})" for to, (code, _) in refused.items())
