"""What every kind of channel implements, and the help that it gets with its options."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self
from urllib.parse import SplitResult, urlsplit

from ngnd.core.problem import InvalidError
from ngnd.core.units import parse_duration
from ngnd.notify.alert import Alert
from ngnd.notify.errors import ContentRefusedError, DeliveryError

DEFAULT_TIMEOUT_MS = 30_000
_MAX_TIMEOUT_MS = 3_600_000


class ChannelOptions:
    """One channel's entry in the settings, with readers that check each type of value.

    They raise InvalidError, and never repeat a value, which may be a URL or a password.
    """

    def __init__(self, raw: Mapping[str, Any]) -> None:
        self.raw = raw
        self.timeout_ms = DEFAULT_TIMEOUT_MS
        if "timeout" in raw:
            self.timeout_ms = parse_duration(str(raw["timeout"]))
        if not 0 < self.timeout_ms <= _MAX_TIMEOUT_MS:
            raise InvalidError("timeout must be above zero and at most 1h")

    def __contains__(self, option: str) -> bool:
        return option in self.raw

    def texts(self, option: str) -> tuple[str, ...]:
        """One text, or a list of them."""
        given = self.raw[option]
        values = given if isinstance(given, list | tuple) else [given]
        all_text = all(type(value) in (str, int) and "\0" not in str(value) for value in values)
        if not (values and all_text and str(values[0]).strip()):
            raise InvalidError(f"{option} needs text")
        return tuple(map(str, values))

    def text(self, option: str) -> str:
        if isinstance(self.raw[option], list | tuple):
            raise InvalidError(f"{option} takes one value, not a list")
        return self.texts(option)[0].strip()

    def path(self, option: str) -> str:
        path = self.text(option)
        if not path.startswith("/"):
            raise InvalidError(f"{option} must be an absolute path")
        return path

    def url(self, option: str, schemes: Sequence[str]) -> SplitResult:
        text = self.text(option)
        with contextlib.suppress(ValueError):
            url = urlsplit(text)
            one_word = text.isprintable() and " " not in text
            if one_word and url.scheme in schemes and url.hostname and url.port != 0:
                return url
        starts = " or ".join(f"{scheme}://" for scheme in schemes)
        raise InvalidError(f"{option} is not a URL; write {starts}, then a host, with no spaces")


class DeliveryContext(NamedTuple):
    """The circumstances of one delivery."""

    is_service: bool  # sent for the system service, not for a project
    show_output: bool = False  # the caller sees a program's output, and a server's every reply
    only_recipient: str = ""  # set when the channel's other recipients have the alert already


class MissingRequirement(NamedTuple):
    """Something that a channel needs and this host lacks."""

    message: str
    fix: str


class Channel(ABC):
    """A destination for alerts. Each kind is a frozen dataclass, listed in `CHANNEL_KINDS`.

    Leave URLs and passwords out of a subclass's `repr`, and out of its error messages.
    """

    kind: ClassVar[str]  # the option that selects this kind, and holds the destination
    label: ClassVar[str]  # how messages show that option, such as "mail: ADDRESS"
    option_names: ClassVar[tuple[str, ...]] = ()  # its other options; all kinds take `timeout`

    @classmethod
    @abstractmethod
    def parse(cls, options: ChannelOptions) -> Self:
        """Build the channel from its entry in the settings. Raises InvalidError."""

    @abstractmethod
    def send(self, alert: Alert, context: DeliveryContext) -> None:
        """Make one attempt, on a thread that may block. Raises DeliveryError."""

    def deliver(self, alert: Alert, context: DeliveryContext) -> None:
        """Send the alert. If its content is refused, leave out the output, then the details."""
        without_output = alert._replace(output="[the channel refused this]" if alert.output else "")
        summary_only = alert._replace(details="", output="")
        for version in dict.fromkeys([alert, without_output, summary_only]):
            try:
                self.send(version, context)
                return
            except DeliveryError as error:
                # Anyone may read a health error, and a reply can quote what the job wrote.
                if version == summary_only or context.show_output:
                    error.show_reply()
                if version == summary_only or not isinstance(error, ContentRefusedError):
                    raise

    def has_recipient(self, recipient: str) -> bool:
        """For a kind that raises PartialDeliveryError: whether it still sends to `recipient`."""
        return False

    def has_secret(self) -> bool:
        """Whether its entry in the settings holds something that other users must not read."""
        return False

    def missing_requirement(self) -> MissingRequirement | None:
        """What `ngn doctor` should report, if the channel cannot work on this host."""
        return None
