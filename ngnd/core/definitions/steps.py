"""Reading `steps` and `finally`, and the rules between them and a task's other fields."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ngnd.core.definitions import field_kinds as kinds
from ngnd.core.definitions import values as v
from ngnd.core.definitions.located import FieldError, ValuePath
from ngnd.core.definitions.redaction import hide_values
from ngnd.core.definitions.values import ValueType
from ngnd.core.problem import InvalidError
from ngnd.core.spec import CONDITION, FINALLY, TARGET
from ngnd.core.task import Step

FINALLY_TIMEOUT_MS = 60_000
MAX_OUTPUTS = 100  # each later step gets them all, and Linux limits the size of an environment

_NAME_PATTERN = r"\w[\w .:-]{0,63}"
_VARIABLE_FIELDS = ("env", "secrets", "params")

Command = str | tuple[str, ...]


class StepFields(NamedTuple):
    """A step as it was read, before the task's `shell` is applied to its command."""

    name: str
    command: Command
    options: Mapping[str, Any]  # the other arguments of `Step`

    def build(
        self, to_argv: Callable[[Command], tuple[str, ...]], success_codes: tuple[int, ...] = (0,)
    ) -> Step:
        """`success_codes` applies unless the step has its own."""
        pairs = kinds.secret_arguments(self.options.get("secrets", {}))
        pairs["env"] = tuple(self.options.get("env", {}).items())
        return Step(
            self.name,
            to_argv(self.command),
            **{"success_codes": success_codes, **self.options, **pairs},
        )


def _check_name(name: str) -> str:
    if not re.fullmatch(_NAME_PATTERN, name):
        raise InvalidError("may have up to 64 letters, digits, spaces and _ . : -")
    if name in (CONDITION, TARGET, FINALLY):
        raise InvalidError(f"{name} is what the history calls the task's own; choose another name")
    return name


def _step_fields(parts: dict[str, Any]) -> StepFields:
    return StepFields(parts.pop("name"), parts.pop("command"), parts)


def _finally_fields(parts: dict[str, Any]) -> StepFields:
    return _step_fields({"name": FINALLY, "timeout": FINALLY_TIMEOUT_MS} | parts)


FINALLY_PARTS = {
    "command": kinds.COMMAND,
    "user": v.LINE,
    "cwd": v.LINE,
    "env": kinds.ENV,
    "secrets": kinds.SECRETS,
    "timeout": v.duration(),
    "success_codes": kinds.SUCCESS_CODES,
}
STEP_PARTS = {
    "name": v.LINE.then(_check_name),
    **FINALLY_PARTS,
    "timeout": v.or_none(v.duration()),
    "allow_failure": v.FLAG,
    "output": kinds.OUTPUT_NAME,
}
_STEP = v.record(STEP_PARTS, ["name", "command"]).then(_step_fields)


def _read_steps(raw: object, handwritten: bool) -> tuple[StepFields, ...]:
    steps: tuple[StepFields, ...] = v.items(_STEP, raw, handwritten)
    v.not_empty(steps)
    names = set()
    for index, step in enumerate(steps):
        if step.name in names:
            raise FieldError((index, "name"), f"{step.name} is an earlier step's too; change one")
        names.add(step.name)
    if sum("output" in step.options for step in steps) > MAX_OUTPUTS:
        raise InvalidError(f"has over {MAX_OUTPUTS} outputs; pass the rest on in a file")
    return steps


STEPS = ValueType(_read_steps, {"type": "array", "items": _STEP.schema, "minItems": 1})
FINAL_STEP = v.either(
    kinds.COMMAND.then(lambda command: _finally_fields({"command": command})),
    v.record(FINALLY_PARTS, ["command"]).then(_finally_fields),
)


def hide_env_in_step(raw: object) -> object:
    if isinstance(raw, dict) and raw.get("env"):
        return {**raw, "env": hide_values(raw["env"])}
    return raw


def hide_env_in_steps(raw: Sequence[object]) -> object:
    return [hide_env_in_step(step) for step in raw]


def given_steps(values: Mapping[str, Any]) -> Iterator[tuple[ValuePath, StepFields]]:
    """A definition's steps and its `finally`, each with the path that leads to it."""
    for index, step in enumerate(values.get("steps", ())):
        yield ("steps", index), step
    if "finally" in values:
        yield ("finally",), values["finally"]


def check_step_variables(values: Mapping[str, Any]) -> None:
    """Refuse a variable that would get its value in two ways. A step may override its task's."""
    task_fields = {name: field for field in _VARIABLE_FIELDS for name in values.get(field, ())}
    taken = {name: f"in {field}" for name, field in task_fields.items()}
    for path, step in given_steps(values):
        own_fields: dict[str, str] = {}
        for field in ("env", "secrets"):
            for name in step.options.get(field, ()):
                other = own_fields.get(name) or task_fields.get(name, field)
                if other != field:
                    raise FieldError((*path, field, name), f"is in {other} too; keep one")
                own_fields[name] = field
                taken[name] = f"in the {field} of {step.name}"
    for path, step in given_steps(values):
        if name := step.options.get("output"):
            if name in taken:
                message = f"{name} is {taken[name]} too; choose another name"
                raise FieldError((*path, "output"), message)
            taken[name] = f"the output of {step.name}"
