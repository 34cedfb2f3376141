"""Likely mistakes in a valid task, which its definition alone shows.

The scheduler loads such a task, so only `ngn check` names them.
"""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ngnd.core.definitions.fields import FIELDS, field_meant_by
from ngnd.core.definitions.python_exports import EXPORTED_FIELDS
from ngnd.core.hosts import is_pinned
from ngnd.core.steps import steps_and_finally
from ngnd.core.task import FileTarget, Pairs, PythonTarget, Step, Task

_SHELLS = ("bash", "sh", "dash")
_SHELL_OPERATORS = frozenset(("|", "||", "&&", ">", ">>", "2>&1"))
_VARIABLE_REFERENCE = re.compile(r"\$\{?([A-Za-z_]\w*)")
_STANDARD_VARIABLES = frozenset(("PATH", "HOME", "USER", "LOGNAME", "LANG"))
# Each hook of a task file, and the names that people try for it, in lower case and without _.
_HOOK_SPELLINGS = {
    "on_error(error, ctx)": ("onerror", "onfailure", "onfail", "onfailed", "onexception"),
    "on_success(ctx)": ("onsuccess", "onsucceeded", "onsucces"),
    "on_complete(ctx)": ("oncomplete", "oncompleted", "onfinish", "onfinished", "ondone", "onexit"),
    "should_skip(ctx)": ("shouldskip", "skipif"),
    "should_retry(error, ctx)": ("shouldretry", "retryif"),
}


class Mistake(NamedTuple):
    """Something in a task that does not do what its author meant."""

    field: str
    message: str  # the fault, then the likely fix
    fails_every_run: bool = False
    line: int | None = None  # if it is not the field's


def find_mistakes(task: Task) -> Iterator[Mistake]:
    programs = [argv[0] for _, argv in commands_of(task)]
    yield from _unexpanded_variables(task, "env", task.env, programs)
    for field, step in steps_by_field(task):
        yield from _unexpanded_variables(task, f"{field}.env", step.env, [step.argv[0]])
    for field, argv in commands_of(task):
        yield from _mistakes_in_list(field, argv)
    if isinstance(task.target, PythonTarget):
        yield from _mistakes_in_code(task.target.code)


def mistakes_in_a_fleet(task: Task, labels: Sequence[str]) -> Iterator[Mistake]:
    """`labels` are this host's. Other hosts may have them too, so they pin no task."""
    has_one_host = is_pinned(task.hosts) and task.hosts[0] not in labels
    if task.each_host or has_one_host or not isinstance(task.target, PythonTarget):
        return
    for node in ast.walk(ast.parse(task.target.code)):
        match node:
            case ast.Attribute(value=ast.Name(id="ctx"), attr="sqlite" | "queue" as name):
                message = (
                    f"ctx.{name} is a file on each host, and any host may run this task;"
                    " set `hosts` to one host's name, or keep its state in ctx.kv"
                )
                yield Mistake("", message, line=node.lineno)
                return


def commands_of(task: Task) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each command that a run may start, with the name of its field."""
    if task.condition:
        yield "condition", task.condition
    if isinstance(task.target, FileTarget):
        yield "command", task.target.argv
    for field, step in steps_by_field(task):
        yield field, step.argv


def steps_by_field(task: Task) -> Iterator[tuple[str, Step]]:
    """Each step and `finally`, with the name that messages give it."""
    for step in steps_and_finally(task):
        yield "finally" if step is task.final_step else f"steps.{step.name}", step


def shell_of(argv: tuple[str, ...]) -> str | None:
    """The name of the POSIX shell that runs the last argument as a script, if one does."""
    name = os.path.basename(argv[0])
    is_script = len(argv) > 2 and argv[-2] == "-c"
    options = (word for word in argv[1:-2] if word != "pipefail")
    return name if name in _SHELLS and is_script and all(o[:1] == "-" for o in options) else None


def _unexpanded_variables(
    task: Task, field: str, env: Pairs, programs: list[str]
) -> Iterator[Mistake]:
    """Only names that the job has are looked for, since a password may well have a $ in it."""
    known = _STANDARD_VARIABLES.union(name for name, _ in (*task.env, *task.secrets, *env))
    for name, value in env:
        references = _VARIABLE_REFERENCE.findall(value)
        used = next((one for one in references if one in known or one.startswith("NGN_")), None)
        if used is None:
            continue
        example = ", as in /opt/bin:/usr/local/bin:/usr/bin:/bin" if name == "PATH" else ""
        message = f"${used} is not expanded here; write the value out{example}"
        folders = {os.path.normpath(folder) for folder in value.split(":")}
        hides_shell = name == "PATH" and not folders & {"/usr/bin", "/bin"}
        needs_shell = any(program in _SHELLS for program in programs)
        yield Mistake(f"{field}.{name}", message, fails_every_run=hides_shell and needs_shell)


def _mistakes_in_list(field: str, argv: tuple[str, ...]) -> Iterator[Mistake]:
    """A shell's `[ -d /srv ]` is a list of one item to YAML."""
    program = argv[0]
    first_word, *other_words = program.split() or [""]
    is_path = "/" in first_word and not first_word.startswith("$")
    if program.startswith("-") or (other_words and not is_path):
        message = (
            "is a list to YAML, and its first item is no program; put commas between the words,"
            ' or quote it for the shell, as in "[ -d /srv ]"'
        )
        yield Mistake(field, message, fails_every_run=True)
    elif operator := next((word for word in argv[1:] if word in _SHELL_OPERATORS), None):
        message = f"is a list, so no shell reads its {operator}; write the command as text"
        yield Mistake(field, message)


def _mistakes_in_code(code: str) -> Iterator[Mistake]:
    """Module-level names that look like fields or hooks, and that the file itself never uses."""
    module = ast.parse(code)
    try:
        compile(module, "<task>", "exec", dont_inherit=True)
    except SyntaxError as error:  # such as a `return` outside a function, which parsing allows
        yield Mistake("", f"not valid Python: {error.msg}", True, error.lineno)
    except RecursionError:
        yield Mistake("", "not valid Python: it is nested too deeply", True)
    used = {
        node.id
        for node in ast.walk(module)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
    }
    for statement in module.body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                fix = _field_spelling(name)
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                fix = None if statement.decorator_list else _hook_spelling(name)
            case _:
                continue
        if fix and name not in used:
            yield Mistake(name, f"is ignored; write {fix}", line=statement.lineno)


def _field_spelling(name: str) -> str | None:
    """How to set the field that a module-level name seems to mean, unless it does set it."""
    if name in EXPORTED_FIELDS:
        return None
    field = field_meant_by(name.lower())
    if field == "schedule":
        field = "timing"
    if field in EXPORTED_FIELDS:
        return f"{field} = ..."
    is_allowed = field in FIELDS and field not in ("command", "steps", "target")
    return f'ngn = {{"{field}": ...}}' if is_allowed else None


def _hook_spelling(name: str) -> str | None:
    """The hook that a function seems to be meant as, unless it is that hook."""
    simplified = name.lower().replace("_", "")
    for signature, spellings in _HOOK_SPELLINGS.items():
        if simplified in spellings and not signature.startswith(f"{name}("):
            return f"def {signature}"
    return None
