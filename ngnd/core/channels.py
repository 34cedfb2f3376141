"""The names that `notify.to` accepts. The channels themselves are in `ngnd.notify.channels`."""

from __future__ import annotations

import re
from collections.abc import Collection

from ngnd.core.problem import InvalidError

MAILTO = "mailto:"  # in `notify.to`, an address for the host's sendmail; it needs no channel
SENDMAIL = "/usr/sbin/sendmail"

_MAIL_ADDRESS = r"\w[\w.+=%'#-]{0,63}(@[\w-]+(\.[\w-]+)*)?"
_MAX_ADDRESS_CHARS = 254


def check_channel_name(name: str, channel_names: Collection[str]) -> None:
    """Raise InvalidError unless `name` is one of `channel_names`, or mailto: and an address."""
    if name.startswith(MAILTO):
        parse_mail_address(name.removeprefix(MAILTO))
        return
    if name in channel_names:
        return
    if "@" in name and "/" not in name:
        raise InvalidError(f"{name!r} is not a channel; write {MAILTO}{name}")
    fix = f"use {', '.join(channel_names)}, or add it" if channel_names else "add it"
    shown = "a URL" if "/" in name else repr(name)  # a webhook's URL is a secret
    raise InvalidError(f"{shown} is not a channel; {fix} under `channels` in the settings")


def parse_mail_address(text: str) -> str:
    text = text.strip()
    if len(text) > _MAX_ADDRESS_CHARS or not re.fullmatch(_MAIL_ADDRESS, text, re.ASCII):
        raise InvalidError(f"{text[:80]!r} is not a mail address; write ops@example.com or root")
    return text
