"""The kinds of alert channel. Each is a subclass of `Channel`, in a module of its own."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ngnd.core.channels import MAILTO, check_channel_name, parse_mail_address
from ngnd.core.problem import InvalidError
from ngnd.notify.channels.base import Channel, ChannelOptions
from ngnd.notify.channels.command import CommandChannel
from ngnd.notify.channels.mail import MailChannel
from ngnd.notify.channels.webhook import WebhookChannel

CHANNEL_KINDS: list[type[Channel]] = [
    MailChannel,
    WebhookChannel,
    CommandChannel,
]


def parse_channel(name: str, raw: object) -> Channel:
    """Read one entry of the `channels` setting. Raises InvalidError."""
    if not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise InvalidError("a channel's name is up to 100 letters, digits and . _ -")
    options = raw if isinstance(raw, Mapping) else {}
    matching = [each for each in CHANNEL_KINDS if each.kind in options]
    if len(matching) != 1:
        *others, last = (f"`{each.label}`" for each in CHANNEL_KINDS)
        raise InvalidError(f"give exactly one of {', '.join(others)} or {last}")
    [channel_class] = matching
    known = (*channel_class.option_names, "timeout")
    for option in options:
        if option != channel_class.kind and option not in known:
            raise InvalidError(
                f"a {channel_class.kind} channel has no option {option!r}; "
                f"it takes {', '.join(known)}"
            )
    return channel_class.parse(ChannelOptions(options))


def find_channel(name: str, channels: Mapping[str, Channel]) -> Channel:
    """The channel that a name in `notify.to` stands for. Raises InvalidError."""
    if name.startswith(MAILTO):
        return MailChannel((parse_mail_address(name.removeprefix(MAILTO)),))
    check_channel_name(name, channels)
    return channels[name]
