"""Handing one alert to one channel. These calls block.

No reason for a failure is built from a library's message, which might quote a URL or a password.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence

from ngnd.core.channels import Channel, Command, Mail
from ngnd.core.locations import SERVICE_USER
from ngnd.core.problem import InvalidError
from ngnd.notify.alert import Alert
from ngnd.system.accounts import find_user, own_user
from ngnd.system.reasons import reason

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class UndeliveredError(Exception):
    """The message says why, and is safe to show."""


class DeclinedError(UndeliveredError):
    """The channel is there, and said no."""


class FinalError(UndeliveredError):
    """Another try would do no good."""


class ContentError(FinalError):
    """The channel said no to what the alert holds."""


class PartlyError(FinalError):
    """Some recipients have it. Of the others, those in `later` may yet take it."""

    def __init__(self, message: str, later: Sequence[str], *, for_good: bool) -> None:
        super().__init__(message)
        self.later, self.for_good = later, for_good


def deliver(
    channel: Channel, alert: Alert, *, service: bool, talk: bool = False, only: str = ""
) -> None:
    """With `talk`, a program's complaints go to our stderr. `only` is one recipient of a mail."""
    quiet = alert._replace(output=alert.output and "[the channel refused this]")
    *fuller, barest = dict.fromkeys([alert, quiet, alert._replace(why="", output="")])
    for version in fuller:
        with contextlib.suppress(ContentError):
            return _deliver(channel, version, service, talk, only)
    return _deliver(channel, barest, service, talk, only)


def _deliver(channel: Channel, alert: Alert, service: bool, talk: bool, only: str) -> None:
    if isinstance(channel, Command):
        user = channel.user or (SERVICE_USER if service else None)
        variables = {
            "NGN_EVENT": alert.event,
            "NGN_HOST": alert.host,
            "NGN_TASK": alert.task or "",
            "NGN_RUN_ID": "" if alert.run_id is None else str(alert.run_id),
            "NGN_SUBJECT": alert.subject,
            "NGN_ALERT_ID": alert.id,
        }
        _pipe(channel.argv, alert.text().encode(), channel.timeout, talk, user, variables)
    elif isinstance(channel, Mail):
        from ngnd.notify import mail

        if channel.smtp:
            return mail.by_smtp(channel, channel.smtp, alert, only)
        sender = ["-f", channel.sender] if channel.sender else []
        argv = [channel.sendmail, "-i", *sender, "--", *channel.to]
        _pipe(argv, bytes(mail.compose(channel, alert)), channel.timeout, talk, None, {})
    else:
        from ngnd.notify import web

        web.call_hook(channel, alert)
    return None


def _pipe(
    argv: Sequence[str],
    data: bytes,
    timeout: int,
    talk: bool,
    user: str | None,
    variables: Mapping[str, str],
) -> None:
    try:
        account = find_user(user) if user else own_user()
    except InvalidError as error:
        raise UndeliveredError(str(error)) from None
    other = account.uid != os.geteuid()
    if other and os.geteuid() != 0:
        raise UndeliveredError(f"only root can run the command as {user}")
    names = {"HOME": account.home, "USER": account.name, "LOGNAME": account.name}
    try:
        process = subprocess.Popen(
            argv,
            stdin=subprocess.PIPE,
            stdout=2 if talk else subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            cwd="/",
            env={"PATH": _PATH, "LANG": "C.UTF-8", **names, **variables},
            start_new_session=True,
            user=account.uid if other else None,
            group=account.gid if other else None,
            extra_groups=account.groups if other else None,
            umask=0o022,
        )
    except OSError as error:
        raise UndeliveredError(f"cannot run {argv[0]}: {reason(error)}") from None
    with process:
        try:
            process.communicate(data, timeout / 1000)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise UndeliveredError("timed out") from None
    if process.returncode:
        advice = "" if talk else "; `ngn notify-test` shows what it prints"
        raise DeclinedError(f"the program ended with status {process.returncode}{advice}")
