"""Reading the field `params`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ngnd.core.definitions import values as v
from ngnd.core.definitions.field_kinds import VARIABLE_NAME_RULE
from ngnd.core.definitions.located import FieldError
from ngnd.core.params import Param
from ngnd.core.problem import InvalidError
from ngnd.core.triggers.base import Trigger

MAX_PARAMS = 100


def _check_pattern(pattern: str) -> str:
    from ngnd.core.patterns import check_pattern  # few tasks have a pattern

    return check_pattern(pattern)


_PARAM_PARTS = {
    "default": v.TEXT,
    "required": v.FLAG,
    "choices": v.one_or_many(v.TEXT).then(v.not_empty),
    "pattern": v.LINE.then(_check_pattern),
    "description": v.TEXT,
}
_PARAM = v.either(v.TEXT.then(lambda default: {"default": default}), v.record(_PARAM_PARTS))


def _build_param(name: str, parts: dict[str, Any]) -> Param:
    if name.upper().startswith("NGN_"):
        raise FieldError((name,), "begins with NGN_, as ngnd's own variables do; rename it")
    required = parts.pop("required", False)
    if required and "default" in parts:
        raise FieldError((name, "required"), "cannot go with a default; keep one")
    param = Param(name, **{"default": None if required else "", **parts})
    try:
        if param.default is not None:
            param.check(param.default)
    except InvalidError as error:
        if "default" in parts:
            raise FieldError.below(name, FieldError.below("default", error)) from None
        raise FieldError((name,), "needs a `default`, or `required: true`") from None
    return param


def _build_params(declared: dict[str, dict[str, Any]]) -> dict[str, Param]:
    if len(declared) > MAX_PARAMS:
        raise InvalidError(f"has over {MAX_PARAMS} names")
    return {name: _build_param(name, parts) for name, parts in declared.items()}


PARAMS = v.mapping(*VARIABLE_NAME_RULE, _PARAM).then(_build_params)


def check_params(values: Mapping[str, Any], timing: Trigger) -> None:
    """The rules between `params` and the other fields."""
    for name, param in values["params"].items():
        for field in ("env", "secrets"):
            if name in values.get(field, ()):
                raise FieldError(("params", name), f"is in {field} too; keep one")
        if param.default is None and not timing.can_be_given_params:
            raise FieldError(
                ("params", name),
                "is required, but a scheduled fire has no value for it; give it a default, or use"
                ' schedule: "@manual"',
            )
