"""The lines that Debian's cron rejects. One of them makes it ignore their whole file."""

from __future__ import annotations

import re
from collections.abc import Callable

from ngnd.core.cron import fields
from ngnd.core.importers.crontab import ASSIGNMENT, TIME_FIELDS
from ngnd.core.problem import InvalidError

_MAX_COMMAND_BYTES = 998
_MACRO = re.compile("@(reboot|yearly|annually|monthly|weekly|daily|midnight|hourly)")
_VALUE = r"([0-9]+|[A-Za-z]{3})"
_STEP = r"(?:/0*[1-9][0-9]*)?"
_ITEM = re.compile(rf"\*{_STEP}|{_VALUE}(?:-{_VALUE}{_STEP})?")


def why_cron_rejects(
    text: str, *, is_user: Callable[[str], bool] | None, needs_values: bool
) -> str | None:
    """The first line of a crontab that cron rejects, and why.

    `is_user` is for a system crontab, whose lines name a user. `needs_values` is for Debian 12,
    which rejects `NAME=`.
    """
    lines = text.split("\n")
    for number, line in enumerate(lines, 1):
        line = line.lstrip(" \t")
        if not line or line.startswith("#"):
            continue
        if number == len(lines):
            return f"line {number} has no line end"
        if assignment := ASSIGNMENT.fullmatch(line):
            fault = _fault_in_value(assignment[2].rstrip(), needs_values)
        else:
            fault = _fault_in_job(line, is_user)
        if fault:
            return f"line {number} has {fault}"
    return None


def _fault_in_value(value: str, needs_values: bool) -> str | None:
    if not value:
        return 'nothing after its =, where "" is needed' if needs_values else None
    if value[0] in "'\"" and value.find(value[0], 1) != len(value) - 1:
        return "quotes that do not close at the end of the value"
    return None


def _fault_in_job(line: str, is_user: Callable[[str], bool] | None) -> str | None:
    if line.startswith(("\r", "\ufeff")):
        return "a CRLF line end" if line[0] == "\r" else "a byte order mark"
    count = 1 if line.startswith("@") else len(TIME_FIELDS)
    words_before_command = count + 1 if is_user else count
    *head, command = re.split(r"[ \t]+", line, maxsplit=words_before_command)
    if len(head) < words_before_command or not command:
        return "too few fields"
    if count == 1:
        if not _MACRO.fullmatch(head[0]):
            return "an unknown @ word"
    else:
        for field, written in zip(TIME_FIELDS, head, strict=False):
            if not _is_valid(field, written):
                return f"a bad {field.name}"
    if (head[-1] if is_user else command).startswith("*"):
        return "a sixth time field"
    if is_user and not is_user(head[-1]):
        return "a user who does not exist"
    if len(command.encode(errors="surrogateescape")) > _MAX_COMMAND_BYTES:
        return f"a command of over {_MAX_COMMAND_BYTES} bytes"
    return None


def _is_valid(field: fields.CronField, written: str) -> bool:
    for item in written.partition("#")[0].split(","):  # cron skips what follows a #
        if not (found := _ITEM.fullmatch(item)):
            return False
        try:
            for value in filter(None, found.groups()):
                fields.parse_value(field, value)
        except InvalidError:
            return False
    return True
