"""Alerts as mail."""

from __future__ import annotations

import base64
import contextlib
import re
import smtplib
import ssl
from email import policy
from email.message import EmailMessage
from email.utils import formatdate

from ngnd.core.channels import Mail, Smtp
from ngnd.core.text import UNSAFE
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
    where = f"{server.host}:{server.port}"
    try:
        with contextlib.closing(_connect(server, channel.timeout / 1000)) as link:
            if server.security == "starttls":
                link.starttls(context=ssl.create_default_context())
            if server.user:
                _log_in(link, server.user, _password(server))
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
    except smtplib.SMTPResponseException as error:
        raise _answered(error) from None
    except smtplib.SMTPNotSupportedError:
        advice = "does not offer STARTTLS; if it is meant to be unencrypted, write smtp+plain://"
        raise UndeliveredError(f"{where} {advice}") from None
    except smtplib.SMTPServerDisconnected:
        advice = "; that port takes smtps://" * (server.port == 465 and server.security != "tls")
        raise UndeliveredError(f"{where} hung up, or did not answer in time{advice}") from None
    except (OSError, ValueError) as error:
        raise UndeliveredError(f"{where}: {reason(error)}") from None
    if refused:  # the others have it, and must not get it at every try
        later = _for_now(refused)
        raise PartlyError(_refusals(refused), later, for_good=len(later) < len(refused))


def _log_in(link: smtplib.SMTP, user: str, password: str) -> None:
    link.ehlo_or_helo_if_needed()
    ways = set(link.esmtp_features.get("auth", "").upper().split())
    if not ways & {"PLAIN", "LOGIN", "CRAM-MD5"}:
        raise UndeliveredError("the server offers no login by password")
    if (user + password).isascii() or "PLAIN" not in ways:
        link.login(user, password)
        return
    # The library sends only ASCII, though this way to log in is in UTF-8 (RFC 4616).
    login = base64.b64encode(f"\0{user}\0{password}".encode()).decode()
    code, said = link.docmd("AUTH", f"PLAIN {login}")
    if code != 235:
        raise smtplib.SMTPAuthenticationError(code, said)


def _answered(error: smtplib.SMTPResponseException) -> UndeliveredError:
    code, said = error.smtp_code, _words(error.smtp_error)
    is_data = isinstance(error, smtplib.SMTPDataError)
    # A server that knows the size beforehand refuses a large message along with its sender.
    if is_data or (isinstance(error, smtplib.SMTPSenderRefused) and code == 552):
        kind = ContentError if code >= 500 else DeclinedError
        return kind(f"the server refused the message ({code})")
    return UndeliveredError(f"the server answered {code} {said}")


def _words(reply: bytes | str) -> str:
    """Never for a reply to the login or the message, which might quote them."""
    text = reply if isinstance(reply, str) else reply.decode(errors="replace")
    return re.sub(UNSAFE, "", " ".join(text.split()))[:200]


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
    each = (f"{to} ({code} {_words(said)})" for to, (code, said) in refused.items())
    return "the server refused " + ", ".join(each)
