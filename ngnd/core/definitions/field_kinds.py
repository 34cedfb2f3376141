"""The values that are particular to a task's fields."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ngnd.core.cron.zones import resolve_zone
from ngnd.core.definitions import values as v
from ngnd.core.definitions.located import FieldError
from ngnd.core.definitions.values import ValueType
from ngnd.core.json_text import strict_json
from ngnd.core.problem import InvalidError
from ngnd.core.protections import PROTECTIONS
from ngnd.core.requirements import parse_requirement
from ngnd.core.syscalls import check_filter_line
from ngnd.core.task import ApiTarget, Breaker, FileTarget, HandlerTarget, Retry, Sandbox

_RESERVED_VARIABLES = ("NGN_TASK", "NGN_RUN_ID", "NGN_SCHEDULED_FOR", "NGN_ATTEMPT")
# Variables that every job has, or that change what a shell, Python or the loader does.
_SPECIAL_VARIABLES = (
    r"(NGN_|ngn_|LD_|LC_|BASH|PYTHON)\w*"
    r"|HOME|USER|LOGNAME|PATH|LANG|PWD|IFS|SHELLOPTS|CDPATH|GCONV_PATH|PS[0-4]"
)


class Secret(NamedTuple):
    """One of `secrets`, as it was read."""

    path: str
    as_file: bool = False


def secret_arguments(secrets: Mapping[str, Secret]) -> dict[str, Any]:
    """The arguments of a `Task` or a `Step` for its `secrets`."""
    return {
        "secrets": tuple((name, secret.path) for name, secret in secrets.items()),
        "file_secrets": tuple(name for name, secret in secrets.items() if secret.as_file),
    }


def _read_command(raw: object, handwritten: bool) -> str | tuple[str, ...]:
    is_list = isinstance(raw, (list, tuple))
    command = v.items(v.TEXT, raw, handwritten) if is_list else v.text(raw)
    program = command[0] if is_list and command else command
    if not program or not str(program).strip():
        raise InvalidError("is empty; say what to run")
    return command


def _read_umask(raw: object, handwritten: bool) -> int:
    if not isinstance(raw, str) or not re.fullmatch(r"(0o|0)?[0-7]{2,3}|0", raw):
        raise InvalidError('must be octal digits as text, such as "027"')
    return int(raw, 8)


def _check_module_name(name: str) -> str:
    if name.endswith(".py") or not all(part.isidentifier() for part in name.split(".")):
        raise InvalidError("needs modules as `import` names them, such as [requests, shop.setup]")
    return name


def _read_percent(raw: object, handwritten: bool) -> int:
    found = re.fullmatch(r"([0-9]{1,6}) ?%", raw.strip()) if isinstance(raw, str) else None
    if not found or not int(found[1]):
        raise InvalidError("must be a whole share of one core, such as 50% or 200%")
    return int(found[1])


def _refuse_reserved(variables: dict[str, str]) -> dict[str, str]:
    for name in _RESERVED_VARIABLES:
        if name in variables:
            raise FieldError((name,), "is set for each run; choose another name")
    return variables


def _read_output_name(raw: object, handwritten: bool) -> str:
    pattern, rule = VARIABLE_NAME_RULE
    name = v.line(raw)
    if not re.fullmatch(pattern, name):
        raise InvalidError(f"is a variable's name, so it may have only {rule}")
    if re.fullmatch(_SPECIAL_VARIABLES, name):
        raise InvalidError(f"{name} already has a meaning to jobs; choose another name")
    return name


def _build_retry(parts: dict[str, Any]) -> Retry:
    if "delay" in parts and "attempts" not in parts:
        raise FieldError(("delay",), "has nothing to delay; set `attempts` to 2 or more")
    if "resume" in parts and "attempts" not in parts:
        raise FieldError(("resume",), "has no retry to resume; set `attempts` to 2 or more")
    return Retry(**parts)


def _build_api_target(parts: dict[str, Any]) -> ApiTarget:
    headers = tuple(parts.get("headers", {}).items())
    return ApiTarget(parts["url"], parts.get("method", "POST"), headers, parts.get("body"))


def _read_api_url(raw: object, handwritten: bool) -> str:
    """A secret may stand for the whole URL, or for its start."""
    return v.line(raw) if isinstance(raw, str) and raw.startswith("${") else v.web_url(raw)


def _read_filter_lines(raw: object, handwritten: bool) -> tuple[str, ...]:
    """Repeats are kept, since a line can undo an earlier one."""
    if isinstance(raw, list | tuple):
        return v.items(_FILTER_LINE, raw, handwritten)
    return (_FILTER_LINE.read(raw, handwritten),)


def _read_handler_args(raw: object, handwritten: bool) -> str:
    """A mapping, as JSON. It may be written as JSON too, since every value in YAML is text."""
    try:
        args = json.loads(v.text(raw)) if isinstance(raw, str) else raw
        text = strict_json(args)
    except (TypeError, ValueError, RecursionError):
        raise InvalidError("must fit in JSON: text, numbers, lists and mappings") from None
    if not isinstance(args, dict):
        raise InvalidError("needs a mapping of names to values")
    if len(text) > v.MAX_TEXT_BYTES:
        raise InvalidError(f"is over {v.MAX_TEXT_BYTES:,} bytes as JSON; pass an id instead")
    return text


def _build_sandbox(parts: dict[str, Any]) -> Sandbox:
    if "protect" in parts and "network" in parts:
        raise FieldError(("network",), "cannot go with protect; to cut it off, name network there")
    return Sandbox(strict="protect" not in parts, **parts)


def _read_ionice(raw: object, handwritten: bool) -> int | str:
    if isinstance(raw, str) and raw.strip().lower() == "idle":
        return "idle"
    try:
        return int(_IO_LEVEL.read(raw, handwritten))
    except InvalidError:
        raise InvalidError("must be from 0 (first) to 7 (last), or idle") from None


def _read_sandbox_word(raw: object, handwritten: bool) -> Sandbox | None:
    if raw is False or (isinstance(raw, str) and raw.lower() in ("off", "false", "no")):
        return None
    word = v.choice("system", "strict", "none").read(raw, handwritten)
    return None if word == "none" else Sandbox(strict=word == "strict")


ZONE = v.LINE.then(str.strip).then(resolve_zone)

_TEXT_LIST_SCHEMA = {"type": "array", "items": v.TEXT.schema}
COMMAND = ValueType(_read_command, {"anyOf": [v.TEXT.schema, _TEXT_LIST_SCHEMA | {"minItems": 1}]})
_FILE_PARTS = {
    "type": v.choice("file"),
    "path": v.LINE,
    "args": ValueType(
        lambda raw, handwritten: v.items(v.TEXT, raw, handwritten), _TEXT_LIST_SCHEMA
    ),
}
_API_PARTS = {
    "type": v.choice("api"),
    "url": ValueType(_read_api_url, v.LINE.schema),
    "method": v.choice("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "PURGE"),
    "headers": v.HEADERS,
    "body": v.LONG_TEXT,
}
_HANDLER_PARTS = {
    "type": v.choice("handler"),
    "key": v.LINE,
    "args": ValueType(_read_handler_args, {"type": ["object", "string"]}),
}
TARGET = v.variants(
    {
        "file": v.record(_FILE_PARTS, ["type", "path"]).then(
            lambda parts: FileTarget((parts["path"], *parts.get("args", ())))
        ),
        "api": v.record(_API_PARTS, ["type", "url"]).then(_build_api_target),
        "handler": v.record(_HANDLER_PARTS, ["type", "key"]).then(
            lambda parts: HandlerTarget(parts["key"], parts.get("args"))
        ),
    }
)

VARIABLE_NAME_RULE = (r"[A-Za-z_][A-Za-z0-9_]{0,255}", "letters, digits and _, and no digit first")
ENV = v.mapping(*VARIABLE_NAME_RULE, v.TEXT).then(_refuse_reserved)
_SECRET = v.either(
    v.LINE.then(Secret),
    v.record({"path": v.LINE, "as": v.choice("variable", "file")}, ["path"]).then(
        lambda parts: Secret(parts["path"], parts.get("as") == "file")
    ),
)
SECRETS = v.mapping(*VARIABLE_NAME_RULE, _SECRET).then(_refuse_reserved)
OUTPUT_NAME = ValueType(
    _read_output_name, {"type": "string", "pattern": f"^{VARIABLE_NAME_RULE[0]}$"}
)
REQUIRES = v.one_or_many(v.LINE.then(parse_requirement))
PRELOAD = v.one_or_many(v.LINE.then(_check_module_name))
SUCCESS_CODES = v.one_or_many(v.integer(0, 255)).then(v.not_empty)
_IO_LEVEL = v.integer(0, 7)
IONICE = ValueType(_read_ionice, {"anyOf": [_IO_LEVEL.schema, {"const": "idle"}]})
UMASK = ValueType(_read_umask, {"type": ["string", "integer"]})

LIMIT_PARTS = {
    "memory": v.or_none(v.size(1 << 20)),
    "cpu": v.or_none(ValueType(_read_percent, {"type": "string", "pattern": "^[0-9]+ ?%$"})),
    "tasks": v.or_none(v.integer(1, 4_000_000)),
    "io_weight": v.or_none(v.integer(1, 10_000)),
    "open_files": v.or_none(v.integer(8, 1 << 30)),
    "output": v.size(0, 32 << 20),
}

_PATHS = v.one_or_many(v.LINE)
_FILTER_LINE = v.LINE.then(check_filter_line)
_FILTER_LINES = ValueType(_read_filter_lines, v.one_or_many(_FILTER_LINE).schema).then(v.not_empty)
SANDBOX_PARTS = {
    "writable": _PATHS,
    "readable": _PATHS,
    "network": v.FLAG,
    "syscalls": _FILTER_LINES,
    "protect": v.one_or_many(v.choice(*PROTECTIONS)),
}
SANDBOX = v.either(
    ValueType(_read_sandbox_word, {"enum": ["system", "strict", "none"]}),
    v.record(SANDBOX_PARTS).then(_build_sandbox),
)

_BREAKER = v.record({"after": v.integer(1, 10_000), "max_skip": v.integer(1, 10_000)}, ["after"])
RETRY_PARTS = {
    "attempts": v.integer(1, 1001),
    "delay": v.duration(0),
    "resume": v.FLAG,
    "breaker": _BREAKER.then(lambda parts: Breaker(**parts)),
}
RETRY = v.either(
    v.integer(0, 1000).then(lambda extra: Retry(extra + 1)),
    v.record(RETRY_PARTS).then(_build_retry),
).cached()

ACCESS_PARTS = {"view": v.one_or_many(v.LINE), "run": v.one_or_many(v.LINE)}
NOTIFY_PARTS = {
    "to": v.one_or_many(v.LINE).then(v.not_empty),
    "failures": v.integer(1, 10_000),
    "recovery": v.FLAG,
    "overrun": v.FLAG,
    "stale": v.or_none(v.duration()),
    "output": v.FLAG,
    "repeat": v.or_none(v.duration(1000)),
    "slow": v.or_none(v.duration()),
}
