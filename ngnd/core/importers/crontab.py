"""Reading a crontab as Debian's cron reads it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ngnd.core.cron import fields
from ngnd.core.cron.expression import parse_cron
from ngnd.core.importers.remarks import ImportRemark
from ngnd.core.problem import InvalidError

MAX_LINES = 10_000  # cron's own limit
MAX_LINE_CHARS = 10_000
MAX_VARIABLES = 200
TIME_FIELDS = (
    fields.MINUTE,
    fields.HOUR,
    fields.DATE,
    fields.MONTH,
    fields.WEEKDAY,
)
ASSIGNMENT = re.compile(r"""("[^"=]*"|'[^'=]*'|[^\s="']+)\s*=\s*(.*)""", re.ASCII)
_CRON_IGNORES_FILE = "Debian's cron ignores a whole file for this"
_VARIABLE_NOTES = {
    "CRON_TZ": "Debian's cron ignores CRON_TZ and cronie obeys it; Debian's was assumed."
    " If this comes from cronie, change `timezone` in the tasks below it",
    "TZ": "TZ is passed to the jobs, but as under cron it does not move their schedule",
    "RANDOM_DELAY": "Debian's cron ignores RANDOM_DELAY; for a delay, add `jitter`",
    "MAILFROM": "MAILFROM is not carried over; to name a sender, use a mail channel with `from`",
    "CONTENT_TYPE": "CONTENT_TYPE is not carried over; output is mailed as plain UTF-8 text",
    "LOGNAME": "cron does not let LOGNAME be changed, so it is left out",
}


class CrontabJob(NamedTuple):
    """One command line of a crontab, with the variables that are in force there."""

    file: str
    line: int
    schedule: str
    user: str
    command: str
    stdin: str
    cut: bool  # a % ended the command
    variables: Mapping[str, str]
    comments: tuple[str, ...]  # the lines right above it
    ignored_because: str | None = None  # why cron ignores its whole file
    script: str | None = None  # the one script of a run-parts folder that it stands for


def read_crontab(text: str, file: str, user: str | None) -> Iterator[CrontabJob | ImportRemark]:
    """The jobs of a crontab and the warnings about it, in the order of its lines.

    With no `user`, it is a system crontab: each line names its own.
    """
    lines = with_plain_line_ends(text).split("\n")
    if fault := _why_unreadable(text, lines):
        yield ImportRemark(file, 1, fault, fatal=True)
        return
    if "\r\n" in text:
        yield ImportRemark(
            file, 1, "CRLF line ends are read as plain ones; cron would have kept the CR"
        )
    variables: dict[str, str] = {}
    comments: list[str] = []
    for number, line in enumerate(lines, 1):
        line = line.lstrip(" \t")
        if line.startswith("#"):
            comments.append(line)
            continue
        above, comments = tuple(comments), []
        if not line.strip():
            continue
        notes: list[str] = []
        if number == len(lines):
            notes.append(f"the last line has no line end; {_CRON_IGNORES_FILE}")
        try:
            _check_text(line)
            if assignment := ASSIGNMENT.fullmatch(line):
                variables = _with_variable(
                    variables, assignment[1].strip("'\""), assignment[2], notes
                )
            else:
                yield CrontabJob(file, number, *_parse_job(line, user, notes), variables, above)
        except InvalidError as error:
            yield ImportRemark(file, number, str(error), fatal=True)
        else:
            yield from (ImportRemark(file, number, note) for note in notes)


def with_plain_line_ends(text: str) -> str:
    """Without what an editor on Windows adds."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def _why_unreadable(text: str, lines: list[str]) -> str | None:
    if "\0" in text:
        return "this is not UTF-8 text (UTF-16, perhaps); save it as UTF-8"
    if re.search("\r[^\n]", text) and len(lines) <= 2:
        return "its lines end in a bare CR; save it with LF line ends"
    if len(lines) > MAX_LINES + 1:
        return f"it has over {MAX_LINES:,} lines, more than cron reads; split it"
    return None


def _check_text(line: str) -> None:
    if len(line) > MAX_LINE_CHARS:
        raise InvalidError(f"the line is over {MAX_LINE_CHARS:,} characters; move it into a script")
    if re.search("[\ud800-\udfff]", line):
        raise InvalidError("the line is not UTF-8; convert the file with iconv")


def _with_variable(
    variables: dict[str, str], name: str, text: str, notes: list[str]
) -> dict[str, str]:
    """The variables after an assignment. Adds to `notes` whatever may surprise its author."""
    value = text.rstrip(" \t")
    if not value:
        notes.append(f'{name}= is read as empty; the cron of Debian 12 wants {name}=""')
    elif value[0] in "'\"":
        if value.find(value[0], 1) != len(value) - 1:
            raise InvalidError(
                f"the quotes do not close at the end of the value; {_CRON_IGNORES_FILE}"
            )
        value = value[1:-1]
        if value != value.rstrip():
            notes.append(f"{name} keeps the blanks at its end, which Debian 12's cron drops")
    elif re.search(r"\s#", value):
        notes.append(f"the # and what follows are part of {name}, as under cron")
    if re.search(r"\$[A-Za-z_{(]|(^|:)~", value):
        notes.append(f"$ and ~ are not expanded in {name}, as under cron; write the value out")
    if name in _VARIABLE_NOTES:
        notes.append(_VARIABLE_NOTES[name])
    if len(variables) >= MAX_VARIABLES and name not in variables:
        raise InvalidError(f"there are over {MAX_VARIABLES} variables; move some into a script")
    return variables if name == "LOGNAME" else variables | {name: value}


def _parse_job(line: str, user: str | None, notes: list[str]) -> tuple[str, str, str, str, bool]:
    """A line's schedule, user, command and input, and whether a % ended the command."""
    count = 1 if line.startswith("@") else 5
    words_before_command = count + 1 if user is None else count
    *head, rest = re.split(r"[ \t]+", line, maxsplit=words_before_command)
    if len(head) < words_before_command or not rest:
        then = "a user, then a command" if user is None else "a command"
        raise InvalidError(f"this is neither NAME=value nor five time fields and {then}")
    schedule = _convert_schedule(head[:count], notes)
    if re.match(r"\*(\s|$|/[0-9])", rest if user else head[-1]):
        raise InvalidError("there is a sixth time field; cron takes five")
    command, stdin, cut = split_input(rest)
    if not command.strip():
        raise InvalidError("there is no command before the %")
    return schedule, user or head[-1], command, stdin, cut


def split_input(text: str) -> tuple[str, str, bool]:
    """The command, its standard input, and whether a bare % parted them."""
    parts = [""]
    for token in re.findall(r"\\.?|%|[^\\%]+", text):
        if token == "%":
            parts.append("")
        elif token == "\\%" or (token == "\\\\" and len(parts) == 1):
            parts[-1] += token[1]
        else:
            parts[-1] += token
    stdin = "\n".join(parts[1:])
    if stdin and not stdin.endswith("\n"):
        stdin += "\n"
    command = parts[0].rstrip(" \t")
    if command.endswith("\\"):  # the blank after a backslash is part of the command
        command = parts[0]
    return command, stdin, len(parts) > 1


def _convert_schedule(texts: list[str], notes: list[str]) -> str:
    if texts[0].lower() == "@reboot":
        return "@reboot"
    if len(texts) > 1:
        texts = [
            _convert_field(field, text, notes)
            for field, text in zip(TIME_FIELDS, texts, strict=True)
        ]
    return parse_cron(" ".join(texts)).expression


def _convert_field(field: fields.CronField, text: str, notes: list[str]) -> str:
    """The field, written so that it means to us what it meant to cron."""
    items = []
    size = field.high - field.low + 1
    for item in text.split(","):
        span, slash, step = item.partition("/")
        first, dash, last = span.partition("-")
        # An L that stands for "last", which is not the end of "jul" or "april".
        if "#" in item or re.fullmatch(r"(?i)l\w*|\w+(?<!ju)(?<!apri)l", item):
            raise InvalidError(f"Debian's cron has no L or #, so {item} did not mean what it says")
        if slash and not dash and span != "*":
            raise InvalidError(
                f"write {first}-{field.high}/{step} for {item}; {_CRON_IGNORES_FILE}"
            )
        if dash and fields.parse_value(field, first) > fields.parse_value(field, last):
            notes.append(f"{field.name} range {span} runs backward, so it matched nothing")
            continue
        if step.isascii() and step.isdigit() and len(step) < 10 and int(step) > size:
            once = first if dash else f"*/{size}"
            notes.append(f"{field.name} {item} only ever matched its first value; see `every`")
            item = once
        items.append(item)
    if not items:
        raise InvalidError(f"{field.name} range {text} runs backward, so cron never matched it")
    return ",".join(items)
