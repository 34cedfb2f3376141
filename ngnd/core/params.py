"""A task's parameters, and checking the values that a run is given for them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ngnd.core.problem import InvalidError
from ngnd.core.suggest import did_you_mean

MAX_VALUE_BYTES = 4096
_MAX_CHOICES_SHOWN = 20


@dataclass(frozen=True, slots=True)
class Param:
    """A value that may be given to a run, and that reaches its job as a variable."""

    name: str
    default: str | None = None  # None if it is required
    choices: tuple[str, ...] = ()
    pattern: str | None = None
    description: str = ""

    def check(self, value: str) -> None:
        """Raises InvalidError if the value is not allowed. The message does not repeat it."""
        try:
            size = len(value.encode())
        except UnicodeEncodeError:
            raise InvalidError("is not valid UTF-8") from None
        if size > MAX_VALUE_BYTES:
            raise InvalidError(f"is over {MAX_VALUE_BYTES:,} bytes; pass the name of a file")
        if "\0" in value:
            raise InvalidError("has a NUL character, which no variable can hold")
        if self.choices and value not in self.choices:
            more = ", ..." if len(self.choices) > _MAX_CHOICES_SHOWN else ""
            listed = ", ".join(self.choices[:_MAX_CHOICES_SHOWN])
            raise InvalidError(f"must be one of {listed}{more}")
        if self.pattern is not None:
            from ngnd.core.patterns import matches  # few tasks have a pattern

            if not matches(self.pattern, value):
                raise InvalidError(f"must match the pattern {self.pattern}")


def default_values(params: Sequence[Param]) -> dict[str, str]:
    return {param.name: param.default for param in params if param.default is not None}


def bind_params(params: Sequence[Param], given: Mapping[str, str]) -> dict[str, str]:
    """The value of each parameter. Raises InvalidError for one that is unknown, bad or missing."""
    names = [param.name for param in params]
    for name in given:
        if name not in names:
            same_letters = [known for known in names if known.lower() == name.lower()]
            hint = did_you_mean(same_letters[0] if same_letters else name, names)
            declared = f"; it has {', '.join(names)}" if names else "; declare it under `params`"
            raise InvalidError(f"there is no parameter {name[:60]}{hint or declared}")
    values = {}
    for param in params:
        value = given.get(param.name, param.default)
        if value is None:
            raise InvalidError(f"the parameter {param.name} is required")
        if value != param.default:  # which was checked with the definition
            try:
                param.check(value)
            except InvalidError as error:
                raise InvalidError(f"the parameter {param.name} {error}") from None
        values[param.name] = value
    return values
