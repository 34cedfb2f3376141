"""A Python task file's definition, read without running it."""

from __future__ import annotations

import ast
import contextlib
import io
import re
import tokenize
from collections.abc import Iterable, Iterator
from importlib.util import decode_source
from typing import Any

from ngnd.core.definitions.definition import Definition, DefinitionError, file_error
from ngnd.core.definitions.located import LocatedDict
from ngnd.core.definitions.redaction import HIDDEN, without_passwords
from ngnd.core.problem import Problem
from ngnd.core.task import PythonTarget
from ngnd.core.triggers.registry import trigger_field_names

MAX_CODE_BYTES = 512 << 10

# Parsing takes far more memory than the text: 50 to 80 MB for MAX_CODE_BYTES of ordinary code, and
# over 400 MB for as many one-letter lines. What each token adds was measured on Python 3.11.
_MAX_PARSE_BYTES = 102_000_000
_PARSE_BYTES_BY_TOKEN = {
    **dict.fromkeys((tokenize.LPAR, tokenize.LSQB, tokenize.LBRACE, tokenize.COLON), 1300),
    **dict.fromkeys((tokenize.NEWLINE, tokenize.SEMI), 1000),
    **dict.fromkeys((tokenize.NAME, tokenize.NUMBER, tokenize.STRING, tokenize.ELLIPSIS), 850),
    **dict.fromkeys((tokenize.RPAR, tokenize.RSQB, tokenize.RBRACE), 200),
    **dict.fromkeys((tokenize.EQUAL, tokenize.INDENT, tokenize.DEDENT), 100),
    **dict.fromkeys((tokenize.DOT, tokenize.COMMENT, tokenize.NL), 0),
}
_OTHER_TOKEN_BYTES = 450
_PLAIN_COLON_BYTES = 150  # one that makes neither a slice nor a lambda
_F_STRING_SIGN_BYTES = 1050
_SAFE_TOKENS = 60_000  # these never add up to _MAX_PARSE_BYTES

EXPORTED_FIELDS = ("timing", "overlap", "budget", "retry", "exclusive")
_EXPORTS = (*EXPORTED_FIELDS, "ngn")
_SECRET_FIELDS = ("env", "stdin", "ping")
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.comprehension)
_IF_A_HELPER = "if the file is a helper, start its name with _"
_F_STRING = re.compile(r"r?f", re.IGNORECASE)
_PUNCTUATION = re.compile(r"[^\w\s]")

# Each is a module-level name, the node that binds it, and the top-level statement around that.
Bindings = list[tuple[str, ast.AST, ast.stmt]]


class _TooManyTokensError(Exception):
    """Parsing the code would take too much memory."""


def python_definitions(
    data: bytes, file: str, key: str, timing: str | None = None
) -> list[Definition]:
    """One definition, or none for a helper. `timing` replaces the file's own schedule."""
    code, module = _parse(data, file)
    bindings = [(name, node, top) for top in module.body for name, node in _names_bound_by(top)]
    names = {name for name, node, _ in bindings if not isinstance(node, ast.alias)}
    if not names & {"timing", "ngn", "task"}:
        return []
    try:
        definition = _read_definition(code, bindings, file, key, needs_timing=not timing)
    except DefinitionError as error:
        error.fields = _constant_fields(top for name, _, top in bindings if name == "ngn")
        raise
    return [definition.with_schedule(timing) if timing else definition]


def _read_definition(
    code: str, bindings: Bindings, file: str, key: str, needs_timing: bool
) -> Definition:
    exports = LocatedDict(None)
    nodes = {}
    for name, node, top in bindings:
        if name in _EXPORTS:
            nodes[name] = _assigned_value(name, node, top, file)
            exports.put(name, _literal_value(nodes[name], file, name), top.lineno)
    fields = _merge_exports(exports, file)
    task = next((top for name, _, top in bindings if name == "task"), None)
    line = min(fields.lines.values(), default=task.lineno if task else 1)
    if task is None:
        raise _field_error(
            file, line, "task", f"is missing; add `def task(ctx):`, or {_IF_A_HELPER}"
        )
    if needs_timing and not fields.keys() & trigger_field_names() and "ngn" not in nodes:
        advice = f'add one such as timing = "*/5 * * * *", or {_IF_A_HELPER}'
        raise _field_error(file, task.lineno, "timing", f"is missing; {advice}")
    script = PythonTarget(file, code, _redacted_code(code, nodes.get("ngn")))
    return Definition(fields, file, line, key, True, script)


def _constant_fields(statements: Iterable[ast.stmt]) -> dict[str, Any]:
    """What can still be read of a rejected `ngn`, for the sake of `enabled`."""
    return {
        str(name.value): value.value
        for top in statements
        if isinstance(top, ast.Assign | ast.AnnAssign) and isinstance(top.value, ast.Dict)
        for name, value in zip(top.value.keys, top.value.values, strict=True)
        if isinstance(name, ast.Constant) and isinstance(value, ast.Constant)
    }


def _parse(data: bytes, file: str) -> tuple[str, ast.Module]:
    if len(data) > MAX_CODE_BYTES:
        raise file_error(file, None, f"is over {MAX_CODE_BYTES >> 10}K; move code to a _helper.py")
    try:
        code = decode_source(data)
        if _has_too_many_tokens(code):
            raise _TooManyTokensError
        # Not under its own name, or a warning would quote a line, which may hold a secret.
        return code, ast.parse(code, f"<{file}>")
    except _TooManyTokensError:
        message = (
            f"has over {_SAFE_TOKENS:,} tokens of Python, packed so densely that parsing them"
            " would take too much memory; move code to a _helper.py"
        )
        raise file_error(file, None, message) from None
    except SyntaxError as error:
        advice = "" if error.lineno else "; save the file as UTF-8"
        raise file_error(file, error.lineno, f"not valid Python: {error.msg}{advice}") from None
    except (ValueError, LookupError):
        raise file_error(file, None, "this is not UTF-8 text; save the file as UTF-8") from None
    except (RecursionError, MemoryError):
        raise file_error(file, None, "not valid Python: it is nested too deeply") from None


def _has_too_many_tokens(code: str) -> bool:
    if len(code) <= _SAFE_TOKENS:
        return False
    memory_bytes, previous = 0, ""
    brackets: list[str] = []  # those that are open
    with contextlib.suppress(tokenize.TokenError, SyntaxError):  # the parser stops there too
        for token in tokenize.generate_tokens(io.StringIO(code).readline):
            kind = token.exact_type
            if token.string in ("(", "[", "{"):
                brackets.append(token.string)
            elif token.string in (")", "]", "}") and brackets:
                brackets.pop()
            if kind == tokenize.COLON and brackets[-1:] != ["["] and previous != "lambda":
                memory_bytes += _PLAIN_COLON_BYTES
            else:
                memory_bytes += _PARSE_BYTES_BY_TOKEN.get(kind, _OTHER_TOKEN_BYTES)
            previous = token.string
            if token.type == tokenize.STRING and _F_STRING.match(token.string):
                # Before Python 3.12 it is one token, however many expressions it holds.
                signs = sum(1 for _ in _PUNCTUATION.finditer(token.string))
                memory_bytes += signs * _F_STRING_SIGN_BYTES
            if memory_bytes > _MAX_PARSE_BYTES:
                return True
    return False


def _names_bound_by(statement: ast.stmt) -> Iterator[tuple[str, ast.AST]]:
    """The module's names that a statement sets or changes."""
    to_visit: list[ast.AST] = [statement]
    while to_visit:
        match node := to_visit.pop():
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
            to_visit += ast.iter_child_nodes(node)


def _assigned_value(name: str, node: ast.AST, top: ast.stmt, file: str) -> ast.expr:
    """The right-hand side of an export, which must be a plain top-level assignment."""
    if isinstance(node, ast.Name):
        if isinstance(top, ast.Assign) and node in top.targets:
            return top.value
        if isinstance(top, ast.AnnAssign) and top.value and node is top.target:
            return top.value
    message = f"is read without running the file; set it once, unindented, as {name} = a literal"
    raise _field_error(file, getattr(node, "lineno", top.lineno), name, message)


def _literal_value(node: ast.expr, file: str, field: str) -> Any:
    """The value of a literal. A dict keeps the line of each name."""
    if isinstance(node, ast.Dict) and all(isinstance(name, ast.Constant) for name in node.keys):
        block = LocatedDict(node.lineno)
        for name, value in zip(node.keys, node.values, strict=True):
            assert isinstance(name, ast.Constant)
            block.put(str(name.value), _literal_value(value, file, field), name.lineno)
        return block
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError, RecursionError):
        message = "is not a literal; it is read without running the file, so write the value out"
        raise _field_error(file, node.lineno, field, message) from None


def _merge_exports(exports: LocatedDict, file: str) -> LocatedDict:
    """The module-level names and those in `ngn`, as one block."""
    if exports.repeats and "ngn" in exports.repeats:
        raise _field_error(file, exports.repeats["ngn"], "ngn", "is set twice; keep one")
    ngn_fields = exports.pop("ngn", LocatedDict(None))
    if not isinstance(ngn_fields, LocatedDict):
        raise _field_error(file, exports.lines["ngn"], "ngn", "must be a dict of fields")
    fields = LocatedDict(None)
    for block in (exports, ngn_fields):
        for name, value in block.items():
            fields.put(name, value, block.lines[name])
        for name, line in (block.repeats or {}).items():
            fields.put(name, fields[name], line)
    return fields


def _redacted_code(code: str, ngn: ast.expr | None) -> str:
    """The code with the values of secret fields hidden, and every line at its old number."""
    if secrets := list(_secret_values(ngn)):
        lines = code.encode().split(b"\n")  # columns count bytes
        for node in reversed(secrets):
            first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
            start, end = lines[first][: node.col_offset], lines[last][node.end_col_offset :]
            lines[first : last + 1] = [b""] * (last + 1 - first)
            lines[first] = start + f'"{HIDDEN}"'.encode()
            lines[last] += end
        code = b"\n".join(lines).decode()
    return without_passwords(code)


def _secret_values(fields: ast.expr | None) -> Iterator[ast.expr]:
    """The values in a dict of fields that the history must not hold, in order."""
    if not isinstance(fields, ast.Dict):
        return
    for name, value in zip(fields.keys, fields.values, strict=True):
        if isinstance(name, ast.Constant) and name.value in _SECRET_FIELDS:
            yield from value.values if isinstance(value, ast.Dict) else [value]
        elif isinstance(name, ast.Constant) and name.value == "finally":
            yield from _secret_values(value)


def _field_error(file: str, line: int, field: str, message: str) -> DefinitionError:
    return DefinitionError([Problem(file, line, field, message)])
