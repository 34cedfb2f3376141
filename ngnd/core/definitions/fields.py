"""The table of fields, and the way from a definition's fields to a task."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from ngnd.core.definitions import field_kinds as kinds
from ngnd.core.definitions import steps
from ngnd.core.definitions import values as v
from ngnd.core.definitions.assemble import EXCLUSIVE_GROUPS, assemble
from ngnd.core.definitions.blackout_kinds import ACTIVE, EXCEPT
from ngnd.core.definitions.definition import DefinitionError
from ngnd.core.definitions.keys import KEY, check_key
from ngnd.core.definitions.located import FieldError, LocatedDict
from ngnd.core.definitions.param_kinds import PARAMS
from ngnd.core.definitions.redaction import (
    ShownField,
    hidden_checksum,
    hide,
    hide_in_target,
    hide_values,
    passwords_checksum,
    redacted_json,
)
from ngnd.core.definitions.values import ValueType
from ngnd.core.hosts import MAX_LABELS, parse_host_pattern
from ngnd.core.problem import InvalidError
from ngnd.core.suggest import did_you_mean
from ngnd.core.task import Origin, PythonTarget, Task
from ngnd.core.triggers.registry import TRIGGER_FIELDS


class Field(NamedTuple):
    """A row of `FIELDS`: how a field is read, documented and shown in the history."""

    kind: ValueType
    summary: str
    default: str = ""  # in words
    redact: Callable[[Any], object] | None = None  # what the history gets in place of the value


_DURATION_OR_ZERO = v.duration(0)

FIELDS: Mapping[str, Field] = {
    "key": Field(KEY, "The task's identity across edits", "the file's path"),
    "description": Field(v.TEXT, "What the task is for"),
    "enabled": Field(v.FLAG, "False keeps the task known but unscheduled", "true"),
    **{name: Field(field.kind, field.summary) for name, field in TRIGGER_FIELDS.items()},
    "timezone": Field(kinds.ZONE, "The IANA time zone of the schedule, or local", "UTC"),
    "active": Field(ACTIVE, "The span outside which it does not fire"),
    "except": Field(EXCEPT, "Dates, spans, weekly windows and files of them that have no fires"),
    "jitter": Field(_DURATION_OR_ZERO, "A delay up to this long, fixed per task and host", "0s"),
    "grace": Field(_DURATION_OR_ZERO, "How late the latest fire may still run", "60s"),
    "catch_up": Field(v.choice("none", "last", "all"), "Which older missed fires run", "none"),
    "target": Field(kinds.TARGET, "The file, api or handler to run", redact=hide_in_target),
    "command": Field(kinds.COMMAND, "Text for the shell, or a list to run as it is"),
    "steps": Field(
        steps.STEPS, "Commands that run in order, as one run", redact=steps.hide_env_in_steps
    ),
    "finally": Field(
        steps.FINAL_STEP,
        "A command that ends each attempt, whatever happened",
        redact=steps.hide_env_in_step,
    ),
    "shell": Field(v.LINE, "The shell that runs text, with -c", "bash -e -o pipefail"),
    "success_codes": Field(kinds.SUCCESS_CODES, "Exit codes that count as success", "[0]"),
    "condition": Field(kinds.COMMAND, "A command that runs first; exit 1 skips the fire"),
    "user": Field(v.LINE, "The account to run as, or private", "ngn, or the project's starter"),
    "group": Field(v.LINE, "The main group to run with", "the user's own"),
    "cwd": Field(v.LINE, "The working directory", "the project, or the user's home"),
    "env": Field(kinds.ENV, "Variables for the job", redact=hide_values),
    "env_file": Field(v.one_or_many(v.LINE), "Files of NAME=value lines, read at each run"),
    "params": Field(PARAMS, "Values that a run may be given, which become variables"),
    "stdin": Field(v.LONG_TEXT, "Text for the job's standard input", redact=hide),
    "umask": Field(kinds.UMASK, "The mask for new files, in octal", "022"),
    "nice": Field(v.integer(-20, 19), "CPU priority, from -20 (first) to 19 (last)"),
    "ionice": Field(kinds.IONICE, "Disk priority, from 0 (first) to 7 (last), or idle"),
    "python": Field(v.LINE, "The interpreter for a .py or handler target", "the scheduler's"),
    "preload": Field(
        kinds.PRELOAD, "Modules to import once, in a process that runs are forked from"
    ),
    "secrets": Field(kinds.SECRETS, "Variables read from files at each run, and masked"),
    "timeout": Field(
        v.or_none(v.duration()), "How long one attempt may last", "24h; 30s for api and handler"
    ),
    "kill_after": Field(_DURATION_OR_ZERO, "The time between TERM and KILL", "10s"),
    "leftovers": Field(
        v.choice("kill", "wait"), "What becomes of processes that outlive the main one", "kill"
    ),
    "limits": Field(v.record(kinds.LIMIT_PARTS), "The most that a run may use", "output: 1M"),
    "sandbox": Field(kinds.SANDBOX, "What the job may see and change", "none"),
    "allow_setuid": Field(
        v.FLAG,
        "Lets sudo, sendmail and the like gain privileges",
        "true; false in a sandbox or from a confined source",
    ),
    "overlap": Field(
        v.choice("skip", "allow", "queue", "replace"),
        "What a fire does while the last one is still running",
        "skip",
    ),
    "requires": Field(kinds.REQUIRES, "Units that must be active, and paths that must be mounted"),
    "wait": Field(_DURATION_OR_ZERO, "How long a fire waits for what it requires", "10m"),
    "exclusive": Field(v.one_or_many(v.LINE), "Locks to hold for the whole fire"),
    "lock_wait": Field(_DURATION_OR_ZERO, "How long a fire waits for its locks", "0s"),
    "retry": Field(kinds.RETRY, "Extra tries, or attempts, delay, resume and breaker", "0"),
    "budget": Field(v.duration(), "Brings a Python run's cooperative deadline closer"),
    "cascade": Field(
        v.choice("drain", "stop", "keep"), "What happens when the definition disappears", "drain"
    ),
    "notify": Field(v.or_none(v.record(kinds.NOTIFY_PARTS)), "Whom to alert, and when"),
    "ping": Field(v.or_none(v.URL), "A URL told of each start and outcome", redact=hide),
    "access": Field(
        v.or_none(v.record(kinds.ACCESS_PARTS)), "The accounts and %groups that may view or run it"
    ),
    "each_host": Field(v.FLAG, "Under a coordinator, run on every host", "false"),
    "hosts": Field(
        v.one_or_many(v.LINE.then(parse_host_pattern), MAX_LABELS).then(v.not_empty),
        "The labels or names of the hosts that may run it",
        "any host",
    ),
}
MAX_FIELDS = 100
ALIASES = {alias: name for name, field in TRIGGER_FIELDS.items() for alias in field.aliases}

# For hints about unknown fields: what other schedulers call ours, and parts that lost their indent.
_NAMES_ELSEWHERE = {
    "key": ("name", "id"),
    "schedule": ("cron", "when"),
    "every": ("interval",),
    "calendar": ("oncalendar", "on_calendar", "OnCalendar"),
    "except": ("exclude", "holidays", "blackout"),
    "active": ("start_date", "end_date"),
    "command": ("run", "cmd", "exec", "script"),
    "timezone": ("tz",),
    "env": ("environment",),
    "params": ("parameters", "inputs"),
    "cwd": ("dir", "workdir", "working_directory"),
    "retry": ("retries",),
    "enabled: false": ("disabled",),
}
_NESTED_NAMES: Mapping[str, Collection[str]] = {
    "limits": kinds.LIMIT_PARTS,
    "sandbox": kinds.SANDBOX_PARTS,
    "retry": kinds.RETRY_PARTS,
    "notify": ("to", "failures", "recovery", "overrun", "stale", "slow"),
    "target": ("type", "path", "args", "url", "method", "headers", "body"),
    "a step": ("allow_failure",),
}


class FieldDefault(NamedTuple):
    """A field's value from `defaults` in the settings."""

    value: Any
    shown: ShownField
    checksum: int | None  # if a part of it is hidden


Defaults = Mapping[str, FieldDefault]


class _ParsedFields(NamedTuple):
    """The fields of one definition, each read by itself and under its proper name."""

    values: dict[str, Any]
    shown: dict[str, ShownField]  # what the history may hold of each
    aliases_used: dict[str, str]  # the name as written, where that was an alias
    errors: list[FieldError]
    checksums: dict[str, int]  # of those that have a hidden part


def build_task(
    fields: Mapping[str, Any],
    origin: Origin,
    *,
    defaults: Defaults | None = None,
    key: str | None = None,
    handwritten: bool = False,
    script: PythonTarget | None = None,
    finish: Callable[[dict[str, Any], Mapping[str, Any]], None] | None = None,
) -> Task:
    """Check a definition's fields and make its task. Raises DefinitionError with every problem.

    `key` is used if the fields have none. `script` is a task file's code. `finish` gets the task's
    arguments and the values of its own fields, to amend them or raise FieldError.
    """
    own, shown, aliases_used, errors, checksums = _read_fields(
        fields, origin.file, origin.line, handwritten
    )
    if "key" not in own and not any(error.path == ("key",) for error in errors):
        try:
            own["key"] = _fallback_key(key)
        except FieldError as error:
            errors.append(error)
    if not errors:
        try:
            values = _with_defaults(own, shown, defaults, script) if defaults else own.copy()
            arguments = assemble(values, own, script)
            if finish:
                finish(arguments, own)
            if defaults:
                for name in shown.keys() - values.keys():  # defaults that would have no effect
                    del shown[name]
            for name, default in (defaults or {}).items():
                is_used = name in shown and (name not in own or isinstance(own[name], dict))
                if is_used and default.checksum is not None:
                    checksums[name] = checksums.get(name, 0) + default.checksum
            if script and script.code != script.redacted_code:
                checksums["code"] = passwords_checksum(script.code)
            arguments["hidden_checksums"] = tuple(sorted(checksums.items()))
            return Task(origin=origin, redacted_fields=redacted_json(shown), **arguments)
        except FieldError as error:
            error.path = tuple(aliases_used.get(str(step), step) for step in error.path)
            errors.append(error)
    raise DefinitionError(
        error.problem(fields, origin.file, origin.line, own.get("key")) for error in errors
    )


def parse_defaults(fields: Mapping[str, Any], file: str, handwritten: bool = False) -> Defaults:
    """Check the `defaults` of the settings."""
    values, shown, _, errors, checksums = _read_fields(
        fields, f"defaults in {file}", None, handwritten
    )
    if "key" in values:
        errors.append(FieldError(("key",), "cannot have a default, since each task needs its own"))
    if errors:
        raise DefinitionError(error.problem(fields, file, None) for error in errors)
    return {
        name: FieldDefault(value, shown[name], checksums.get(name))
        for name, value in values.items()
    }


def _read_fields(
    fields: Mapping[str, Any], file: str, line: int | None, handwritten: bool
) -> _ParsedFields:
    parsed = _ParsedFields({}, {}, {}, [], {})
    values, shown, aliases_used, errors, checksums = parsed
    if len(fields) > MAX_FIELDS:
        errors.append(FieldError((), f"this is not a task: it has over {MAX_FIELDS} fields"))
        return parsed
    lines = {}
    if isinstance(fields, LocatedDict):
        lines = fields.lines
        if fields.repeats:
            errors.extend(v.duplicate_name_errors(fields))
    for written, raw in fields.items():
        name = ALIASES.get(written, written)
        if (field := FIELDS.get(name)) is None:
            hint = _hint_for_unknown(name)
            errors.append(v.unknown_name_error(fields, written, FIELDS, hint))
            continue
        if raw is None and not handwritten:
            continue
        if name in values:
            first = aliases_used.get(name, name)
            at = f" on line {lines[first]}" if first in lines else ""
            errors.append(FieldError((written,), f"means the same as {first}{at}; keep one"))
            continue
        try:
            values[name] = v.read_field(written, field.kind, raw, handwritten)
        except FieldError as error:
            errors.append(error)
            continue
        if name != written:
            aliases_used[name] = written
        number = lines.get(written, line)
        shown[name] = (
            field.redact(raw) if field.redact else raw,
            f"{file}:{number}" if number else file,
        )
        if (checksum := hidden_checksum(raw, shown[name][0])) is not None:
            checksums[name] = checksum
    return parsed


def _hint_for_unknown(name: str) -> str:
    """The end of the message about a field that does not exist."""
    for field, names in _NESTED_NAMES.items():
        if name in names:
            return f" here; it goes under {field}"
    if field_meant := field_meant_by(name):
        return f"; did you mean {field_meant}?"
    return did_you_mean(str(name), FIELDS) or "; see ngn help ngn.d"


def field_meant_by(name: str) -> str | None:
    """The field that has this name, here or in another scheduler."""
    if name in FIELDS or name in ALIASES:
        return ALIASES.get(name, name)
    return next((field for field, names in _NAMES_ELSEWHERE.items() if name in names), None)


def _fallback_key(key: str | None) -> str:
    if key is None:
        raise FieldError(("key",), "is missing; only a task alone in its file may go without")
    try:
        return check_key(v.line(key))
    except InvalidError as error:
        raise FieldError.below("key", error) from None


def _with_defaults(
    own: Mapping[str, Any], shown: dict[str, ShownField], defaults: Defaults, script: object
) -> dict[str, Any]:
    """A task's own value wins. Mappings such as `limits` and `env` are joined name by name."""
    values = dict(own)
    for name, default in defaults.items():
        if name not in own:
            group = EXCLUSIVE_GROUPS.get(name, ())
            is_own_target = script is not None and "command" in group
            if not is_own_target and not any(other in own for other in group):
                values[name], shown[name] = default.value, default.shown
        elif isinstance(own[name], dict) and isinstance(default.value, dict):
            values[name] = default.value | own[name]
            own_value, own_place = shown[name]
            default_value, default_place = default.shown
            shown[name] = (default_value | own_value, f"{own_place}, and {default_place}")
    return values
