"""A task's parameters, as the fields of its Run form."""

from __future__ import annotations

from typing import Any, NamedTuple

from ngnd.api.history import History, Row, field_values
from ngnd.core.definitions.values import flag
from ngnd.core.words import field_value


class ParameterField(NamedTuple):
    """What the form shows of one parameter. The scheduler checks the value."""

    name: str
    default: str | None  # None if it is required
    choices: list[str]
    hint: str


def declared_parameters(history: History, task: Row | None) -> list[ParameterField]:
    declared = field_values(task and history.version(task["version_id"])).get("params") or {}
    return [
        _field(name, value if isinstance(value, dict) else {"default": value})
        for name, value in declared.items()
    ]


def _field(name: str, options: dict[str, Any]) -> ParameterField:
    default = None if flag(options.get("required", False)) else _text(options.get("default"))
    pattern = f"Must match {options['pattern']}" if options.get("pattern") else ""
    hint = " · ".join(filter(None, [_text(options.get("description")), pattern]))
    choices = options.get("choices") or []
    choices = choices if isinstance(choices, list) else [choices]
    return ParameterField(name, default, [_text(choice) for choice in choices], hint)


def _text(value: object) -> str:
    return "" if value in (None, "") else field_value(value)
