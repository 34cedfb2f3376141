"""A Python task file's definition, read without running it."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from importlib.util import decode_source
from typing import Any

from ngnd.core.definitions.blocks import Block
from ngnd.core.definitions.definition import Definition, DefinitionError, file_error
from ngnd.core.definitions.redaction import HIDDEN, without_passwords
from ngnd.core.problem import Problem
from ngnd.core.task import PythonTarget
from ngnd.core.triggers.registry import trigger_field_names

MAX_CODE = 512 << 10  # bytes

_FIELD_NAMES = ("timing", "overlap", "budget", "retry", "exclusive")
_EXPORTS = (*_FIELD_NAMES, "ngn")
_SECRET_FIELDS = ("env", "stdin", "ping")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.comprehension)
_IF_A_HELPER = "if the file is a helper, start its name with _"

Bound = list[tuple[str, ast.AST, ast.stmt]]  # a name, what binds it, and the statement around that


def python_definitions(
    data: bytes, file: str, key: str, timing: str | None = None
) -> list[Definition]:
    """One definition, or none for a helper. `timing` replaces the file's own schedule."""
    code, module = _parse(data, file)
    bound = [(name, node, top) for top in module.body for name, node in _bindings(top)]
    names = {name for name, node, _ in bound if not isinstance(node, ast.alias)}
    if not names & {"timing", "ngn", "task"}:
        return []
    try:
        definition = _definition(code, bound, file, key, needs_timing=not timing)
    except DefinitionError as error:
        error.fields = _plain_fields(top for name, _, top in bound if name == "ngn")
        raise
    return [definition.with_schedule(timing) if timing else definition]


def _definition(code: str, bound: Bound, file: str, key: str, needs_timing: bool) -> Definition:
    exports = Block(None)
    nodes = {}
    for name, node, top in bound:
        if name in _EXPORTS:
            nodes[name] = _assigned(name, node, top, file)
            exports.put(name, _literal(nodes[name], file, name), top.lineno)
    fields = _join(exports, file)
    task = next((top for name, _, top in bound if name == "task"), None)
    line = min(fields.lines.values(), default=task.lineno if task else 1)
    if task is None:
        raise _fault(file, line, "task", f"is missing; add `def task(ctx):`, or {_IF_A_HELPER}")
    if needs_timing and not fields.keys() & trigger_field_names() and "ngn" not in nodes:
        advice = f'add one such as timing = "*/5 * * * *", or {_IF_A_HELPER}'
        raise _fault(file, task.lineno, "timing", f"is missing; {advice}")
    script = PythonTarget(file, code, _shown_code(code, nodes.get("ngn")))
    return Definition(fields, file, line, key, True, script)


def _plain_fields(statements: Iterable[ast.stmt]) -> dict[str, Any]:
    """What can still be read of a rejected `ngn`, for the sake of `enabled`."""
    return {
        str(name.value): value.value
        for top in statements
        if isinstance(top, ast.Assign | ast.AnnAssign) and isinstance(top.value, ast.Dict)
        for name, value in zip(top.value.keys, top.value.values, strict=True)
        if isinstance(name, ast.Constant) and isinstance(value, ast.Constant)
    }


def _parse(data: bytes, file: str) -> tuple[str, ast.Module]:
    if len(data) > MAX_CODE:
        raise file_error(file, None, f"is over {MAX_CODE >> 10}K; move code to a _helper.py")
    try:
        code = decode_source(data)
        # Not under its own name, or a warning would quote a line, which may hold a secret.
        return code, ast.parse(code, f"<{file}>")
    except SyntaxError as error:
        advice = "" if error.lineno else "; save the file as UTF-8"
        raise file_error(file, error.lineno, f"not valid Python: {error.msg}{advice}") from None
    except (ValueError, LookupError):
        raise file_error(file, None, "this is not UTF-8 text; save the file as UTF-8") from None
    except (RecursionError, MemoryError):
        raise file_error(file, None, "not valid Python: it is nested too deeply") from None


def _bindings(statement: ast.stmt) -> Iterator[tuple[str, ast.AST]]:
    """The module's names that a statement sets or changes."""
    ahead: list[ast.AST] = [statement]
    while ahead:
        match node := ahead.pop():
            case ast.AnnAssign(value=None):
                continue
            case (
                ast.FunctionDef(name="task" as name)
                | ast.AsyncFunctionDef(name="task" as name)
                | ast.Name(id=name, ctx=ast.Store() | ast.Del())
                | ast.Subscript(value=ast.Name(id="ngn" as name), ctx=ast.Store() | ast.Del())
                | ast.Attribute(value=ast.Name(id="ngn" as name), attr="update" | "setdefault")
            ):
                yield name, node
            case ast.ImportFrom(names=aliases):
                # A `retry` from a library is a decorator, and no export.
                for alias in aliases:
                    if (name := alias.asname or alias.name) in ("task", "timing", "ngn"):
                        yield name, alias
        if not isinstance(node, _SCOPES):
            ahead += ast.iter_child_nodes(node)


def _assigned(name: str, node: ast.AST, top: ast.stmt, file: str) -> ast.expr:
    if isinstance(node, ast.Name):
        if isinstance(top, ast.Assign) and node in top.targets:
            return top.value
        if isinstance(top, ast.AnnAssign) and top.value and node is top.target:
            return top.value
    message = f"is read without running the file; set it once, unindented, as {name} = a literal"
    raise _fault(file, getattr(node, "lineno", top.lineno), name, message)


def _literal(node: ast.expr, file: str, field: str) -> Any:
    if isinstance(node, ast.Dict) and all(isinstance(name, ast.Constant) for name in node.keys):
        block = Block(node.lineno)
        for name, value in zip(node.keys, node.values, strict=True):
            assert isinstance(name, ast.Constant)
            block.put(str(name.value), _literal(value, file, field), name.lineno)
        return block
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError, RecursionError):
        message = "is not a literal; it is read without running the file, so write the value out"
        raise _fault(file, node.lineno, field, message) from None


def _join(exports: Block, file: str) -> Block:
    """The module-level names and those in `ngn`, as one block."""
    if exports.repeats and "ngn" in exports.repeats:
        raise _fault(file, exports.repeats["ngn"], "ngn", "is set twice; keep one")
    more = exports.pop("ngn", Block(None))
    if not isinstance(more, Block):
        raise _fault(file, exports.lines["ngn"], "ngn", "must be a dict of fields")
    fields = Block(None)
    for block in (exports, more):
        for name, value in block.items():
            fields.put(name, value, block.lines[name])
        for name, line in (block.repeats or {}).items():
            fields.put(name, fields[name], line)
    return fields


def _shown_code(code: str, ngn: ast.expr | None) -> str:
    secrets = []
    if isinstance(ngn, ast.Dict):
        for name, value in zip(ngn.keys, ngn.values, strict=True):
            if isinstance(name, ast.Constant) and name.value in _SECRET_FIELDS:
                secrets += value.values if isinstance(value, ast.Dict) else [value]
    if secrets:
        lines = code.encode().split(b"\n")  # columns count bytes
        for node in reversed(secrets):
            first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
            start, end = lines[first][: node.col_offset], lines[last][node.end_col_offset :]
            lines[first : last + 1] = [b""] * (last + 1 - first)
            lines[first] = start + f'"{HIDDEN}"'.encode()
            lines[last] += end
        code = b"\n".join(lines).decode()
    return without_passwords(code)


def _fault(file: str, line: int, field: str, message: str) -> DefinitionError:
    return DefinitionError([Problem(file, line, field, message)])
