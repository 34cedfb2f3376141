"""The ways in which a delivery fails. The dispatcher decides by the class whether to retry.

Never build a message from a library's, which might quote a URL or a password.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from ngnd.core.text import UNSAFE_CHARS

_MAX_REPLY_CHARS = 200


def reply_text(reply: bytes | str) -> str:
    """A server's words, as one short line that a terminal will not act on."""
    text = reply if isinstance(reply, str) else reply.decode(errors="replace")
    return re.sub(UNSAFE_CHARS, "", " ".join(text.split()))[:_MAX_REPLY_CHARS]


class DeliveryError(Exception):
    """A message was not delivered, and should be retried. The text is safe to show.

    `reply` is the server's own words. They may quote the alert, so `Channel.deliver` decides
    whether they are shown. `retry_after_ms` is how long the server has asked us to wait.
    """

    def __init__(self, message: str, *, reply: bytes | str = "", retry_after_ms: int = 0) -> None:
        super().__init__(message)
        self.reply = reply_text(reply)
        self.retry_after_ms = retry_after_ms

    def show_reply(self) -> None:
        """Add the server's words to the text."""
        if self.reply:
            self.args = (f"{self}: {self.reply}",)


class DeclinedError(DeliveryError):
    """The channel was reached and refused this message. Other messages may get through."""


class ContentRefusedError(DeclinedError):
    """The refusal may be for the alert's content or size, so a shorter version is worth a try."""


class PermanentDeliveryError(DeliveryError):
    """A retry would fail too, so the message is dropped."""


class PartialDeliveryError(PermanentDeliveryError):
    """Only some recipients got the alert. It is retried for those in `retry_for` alone."""

    def __init__(self, message: str, retry_for: Sequence[str], *, any_permanent: bool) -> None:
        super().__init__(message)
        self.retry_for = retry_for
        self.any_permanent = any_permanent
