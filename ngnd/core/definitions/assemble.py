"""The rules between fields, which turn their values into a task's."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from ngnd.core.access import Access
from ngnd.core.definitions.blackout_kinds import take_blackout
from ngnd.core.definitions.field_kinds import secret_arguments
from ngnd.core.definitions.located import FieldError
from ngnd.core.definitions.param_kinds import check_params
from ngnd.core.definitions.steps import check_step_variables, given_steps
from ngnd.core.definitions.values import intern_value
from ngnd.core.problem import InvalidError
from ngnd.core.spec import DEFAULT_SHELL
from ngnd.core.task import (
    ApiTarget,
    FileTarget,
    HandlerTarget,
    Limits,
    Notify,
    PythonTarget,
    StepsTarget,
    Target,
)
from ngnd.core.triggers.base import Trigger
from ngnd.core.triggers.registry import TRIGGER_FIELDS, trigger_from_field

_TRIGGER_FIELD_NAMES = tuple(TRIGGER_FIELDS)
_TARGET_FIELD_NAMES = ("command", "steps", "target")
# A task has exactly one field of each group. This gives the group of each such field.
EXCLUSIVE_GROUPS = {
    name: group for group in (_TRIGGER_FIELD_NAMES, _TARGET_FIELD_NAMES) for name in group
}

_CALL_TIMEOUT_MS = 30_000  # the default for api and handler targets

Values = dict[str, Any]


def assemble(values: Values, own: Mapping[str, Any], script: PythonTarget | None) -> Values:
    """The arguments of `Task` for `values`, of which `own` are those not taken from defaults.

    A field that could have no effect is refused. If it came from a default, it is removed from
    `values` instead.
    """
    timing = _build_trigger(values)
    target = _build_target(values, script)
    task: Values = {"timing": timing, "target": target}
    for name in list(values):
        if name in EXCLUSIVE_GROUPS:
            continue
        if not (reason := _why_ineffective(name, values, timing, target)):
            task[name] = values[name]
        elif name in own:
            raise FieldError((name,), reason)
        else:
            del values[name]
    _check_combinations(values, target)
    if "retry" in own and own["retry"].resume is not None and "steps" not in values:
        raise FieldError(("retry", "resume"), "is only for a task with steps")
    if "steps" in values or "finally" in values:
        check_step_variables(values)

    shell = task.pop("shell", None)
    if "condition" in task:
        task["condition"] = _argv(task["condition"], shell)
    if final_step := task.pop("finally", None):
        task["final_step"] = final_step.build(lambda command: _argv(command, shell))
    if isinstance(target, FileTarget):
        if "python" in task:
            task["target"] = FileTarget((task["python"], *target.argv))
    elif isinstance(target, ApiTarget | HandlerTarget):
        task.setdefault("timeout", _CALL_TIMEOUT_MS)
    if "env" in task:
        task["env"] = tuple(task["env"].items())
    if "secrets" in task:
        task.update(secret_arguments(task["secrets"]))
    if task.get("sandbox"):
        task["allow_setuid"] = False
    if "params" in task:
        check_params(values, timing)
        task["params"] = tuple(task["params"].values())
    if "limits" in task:
        task["limits"] = intern_value(Limits(**task["limits"]))
    if "notify" in task:
        task["notify"] = intern_value(Notify(**task["notify"] or {"to": ()}))
    if "access" in task:
        task["access"] = Access(**task["access"]) if task["access"] else None
    if "active" in task or "except" in task:
        take_blackout(task)
    if timing.default_catch_up and "grace" not in own and "catch_up" not in own:
        task["catch_up"] = timing.default_catch_up
    task.update(timing.implied_fields)
    return task


def _the_one_given(group: tuple[str, ...], values: Values, example: str) -> str:
    """The name of the only field of `group` that has a value."""
    given = [name for name in values if name in group]
    if not given:
        raise FieldError(group[:1], f"is missing; {example}")
    if len(given) > 1:
        raise FieldError(given[1:2], f"cannot go with {given[0]}; keep one")
    return given[0]


def _build_trigger(values: Values) -> Trigger:
    name = _the_one_given(
        _TRIGGER_FIELD_NAMES, values, 'give one such as "30 2 * * *" or "@manual", or use every'
    )
    try:
        return trigger_from_field(name, values)
    except InvalidError as error:
        raise FieldError.below(name, error) from None


def _build_target(values: Values, script: PythonTarget | None) -> Target:
    if script:
        for name in _TARGET_FIELD_NAMES:
            if name in values:
                raise FieldError((name,), "cannot be set in a task file, which is its own target")
        return script
    given = _the_one_given(_TARGET_FIELD_NAMES, values, "say what to run, or give a target")
    if given == "command":
        return FileTarget(_argv(values["command"], values.get("shell")))
    if given == "steps":
        shell, codes = values.get("shell"), values.get("success_codes", (0,))
        steps = (
            step.build(lambda command: _argv(command, shell), codes) for step in values["steps"]
        )
        return StepsTarget(tuple(steps))
    target: Target = values["target"]
    return target


def _argv(command: str | tuple[str, ...], shell: str | None) -> tuple[str, ...]:
    if isinstance(command, tuple):
        return command
    return (*shell.split(), "-c", command) if shell else (*DEFAULT_SHELL, command)


def _why_ineffective(name: str, values: Values, timing: Trigger, target: Target) -> str | None:
    """Why a field would have no effect on this task, if it would not."""
    value = values[name]
    is_code = isinstance(target, (PythonTarget, HandlerTarget))
    match name:
        case "shell" if not _has_command_as_text(values):
            return "is only for a command written as text; a list needs no shell"
        case "python" if not is_code and not is_python_file(target):
            return "is only for a .py target; name the interpreter in the command instead"
        case "preload" if not is_code:
            return "is only for Python task files and handlers; remove it"
        case "budget" if not is_code:
            return "is only for Python task files and handlers; use timeout"
        case "success_codes" if not isinstance(target, FileTarget | StepsTarget | PythonTarget):
            return "is only for a command, a file target or a task file"
        case "stdin" if isinstance(target, ApiTarget):
            return "is not sent by an api target; use the target's body"
        case "wait" if value and not values.get("requires"):
            return "has nothing to wait for; name a unit or a mount point in requires"
        case "lock_wait" if value and not values.get("exclusive"):
            return "has no lock to wait for; name one in exclusive"
    return timing.why_ineffective(name, value)


def _has_command_as_text(values: Values) -> bool:
    commands = [values.get("command"), values.get("condition")]
    commands += [step.command for _, step in given_steps(values)]
    return any(isinstance(command, str) for command in commands)


def is_python_file(target: Target) -> bool:
    return isinstance(target, FileTarget) and target.argv[0].endswith(".py")


def _check_combinations(values: Values, target: Target) -> None:
    sandbox = values.get("sandbox")
    if sandbox and values.get("allow_setuid"):
        raise FieldError(("allow_setuid",), "cannot go with a sandbox; turn one of them off")
    if (notify := values.get("notify")) is not None and "to" not in notify:
        raise FieldError(("notify",), "needs `to`, the channels to tell")
    secrets = values.get("secrets", {})
    for name in secrets:
        if name in values.get("env", ()):
            raise FieldError(("secrets", name), "is in env too; keep one")
    if not isinstance(target, ApiTarget):
        return
    if sandbox and sandbox.strict and not sandbox.network:
        raise FieldError(("sandbox",), "leaves an api target no network; add {network: true}")
    for text in (target.url, *(value for _, value in target.headers)):
        for name in re.findall(r"\$\{(\w{1,64})\}", text):
            if name not in secrets:
                raise FieldError(("target",), f"uses ${{{name}}}, which is not in secrets; add it")
            if secrets[name].as_file:
                raise FieldError(("secrets", name), "is sent by the target; leave out `as: file`")
