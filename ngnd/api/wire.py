"""Typed messages, and their form as JSON objects on the control socket.

Each field spells out its name on the wire, because a command and a running scheduler may be of
different releases. These are not dataclasses, whose import would slow the start of every command.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic, Self, TypeVar, dataclass_transform

_REQUIRED: Any = object()


class WireField:
    """One field of a message: its name on the wire, its JSON types and its default."""

    def __init__(
        self,
        name: str,
        types: tuple[type, ...],
        default: Any,
        decode: Callable[[Any], Any] | None,
    ) -> None:
        self.name = name
        self.types = types
        self.default = default
        self.decode = decode

    def read(self, message: Mapping[str, Any]) -> Any:
        """This field's value in a decoded JSON object. Null counts as absent."""
        value = message.get(self.name)
        if value is None:
            if self.default is _REQUIRED:
                raise ValueError(f"{self.name} is missing")
            return self.default
        if type(value) not in self.types:
            expected = " or ".join(each.__name__ for each in self.types)
            raise ValueError(f"{self.name} must be {expected}")
        return self.decode(value) if self.decode else value


def wire_field(
    name: str, *types: type, default: Any = _REQUIRED, decode: Callable[[Any], Any] | None = None
) -> Any:
    """Declare a field in the body of a `WireMessage`."""
    return WireField(name, types, default, decode)


@dataclass_transform(kw_only_default=True, field_specifiers=(wire_field,))
class _Record:
    """Takes the `wire_field`s of its class as keyword arguments."""

    _fields: ClassVar[dict[str, WireField]]  # by attribute name

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        members = vars(cls).items()
        cls._fields = {name: field for name, field in members if isinstance(field, WireField)}

    def __init__(self, **values: Any) -> None:
        for attribute, field in self._fields.items():
            value = values.pop(attribute, field.default)
            if value is _REQUIRED:
                raise TypeError(f"{type(self).__name__} needs {attribute}")
            setattr(self, attribute, value)
        if values:
            raise TypeError(f"{type(self).__name__} has no field {', '.join(values)}")


class WireMessage(_Record):
    """A request or a reply."""

    def to_wire(self) -> dict[str, Any]:
        return {field.name: getattr(self, attribute) for attribute, field in self._fields.items()}

    def given_fields(self) -> list[str]:
        """The attributes whose values are not their defaults."""
        fields = self._fields.items()
        return [name for name, field in fields if getattr(self, name) != field.default]

    @classmethod
    def from_wire(cls, message: Mapping[str, Any]) -> Self:
        """Raises ValueError for a missing or mistyped field. Unknown fields are ignored."""
        return cls(**{attribute: field.read(message) for attribute, field in cls._fields.items()})


ReplyT = TypeVar("ReplyT", bound=WireMessage)


class ControlRequest(WireMessage, Generic[ReplyT]):
    """A request to the scheduler, which answers it with a `ReplyT`."""

    OP: ClassVar[str]  # the request's name on the wire
    REPLY: ClassVar[type[Any]]

    def to_wire(self) -> dict[str, Any]:
        return {"op": self.OP, **super().to_wire()}
