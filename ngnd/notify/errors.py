"""The ways in which a delivery fails. The dispatcher decides by the class whether to retry.

Never build a message from a library's, which might quote a URL or a password.
"""

from __future__ import annotations

from collections.abc import Sequence


class DeliveryError(Exception):
    """A message was not delivered, and should be retried. The text is safe to show."""


class DeclinedError(DeliveryError):
    """The channel was reached and refused this message. Other messages may get through."""


class PermanentDeliveryError(DeliveryError):
    """A retry would fail too, so the message is dropped."""


class ContentRefusedError(PermanentDeliveryError):
    """The channel refused the alert for its content or size."""


class PartialDeliveryError(PermanentDeliveryError):
    """Only some recipients got the alert. It is retried for those in `retry_for` alone."""

    def __init__(self, message: str, retry_for: Sequence[str], *, any_permanent: bool) -> None:
        super().__init__(message)
        self.retry_for = retry_for
        self.any_permanent = any_permanent
