"""A file with one task a line: a schedule, a target, then options."""

from __future__ import annotations

import io
import os
import re
import shlex

from ngnd.core.definitions.definition import Definition, DefinitionError, file_error
from ngnd.core.definitions.located import LocatedDict
from ngnd.core.problem import InvalidError, Problem
from ngnd.core.suggest import did_you_mean
from ngnd.sources.files import owned_file, read_file
from ngnd.sources.source_settings import public_name
from ngnd.sources.sqlite_query import MAX_ROWS

_OPTION_FIELDS = {
    "name": "key",
    "tz": "timezone",
    "retry": "retry",
    "timeout": "timeout",
    "enabled": "enabled",
}
MAX_LINE_CHARS = 8192

_TARGET_VALUE_FIELD = {"handler": "key", "api": "url", "file": "path"}
_SHELL_SYNTAX = re.compile(r"""["'\\#]""")
_TARGET = re.compile(r"(?<!\S)(handler|api|file):", re.IGNORECASE)


class TaskLine(str):
    """A line's text, with its file and line number for error messages."""

    file: str
    number: int


def split_task_lines(data: bytes, file: str) -> list[TaskLine]:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidError("this is not UTF-8 text; save the file as UTF-8") from None
    lines = []
    for number, raw in enumerate(io.StringIO(text, newline=None), 1):
        if (line := TaskLine(raw.strip())) and not line.startswith("#"):
            line.file, line.number = file, number
            lines.append(line)
            if len(lines) > MAX_ROWS:
                raise InvalidError(f"has over {MAX_ROWS:,} tasks; split it")
    return lines


class FileSource:
    """Reads a file with one task a line.

    If it is `foreign`, its owner is not trusted, so it may not be a link to another user's file.
    """

    def __init__(self, path: str | os.PathLike[str], *, foreign: bool = False) -> None:
        self.path, self._foreign = os.path.abspath(path), foreign

    def read(self) -> list[TaskLine]:
        """Its lines, without blank ones and comments."""
        if not self._foreign:
            return split_task_lines(read_file(self.path)[0], self.path)
        with owned_file(self.path) as (file, _):
            return split_task_lines(read_file(file.fd_path)[0], self.path)


def _split_words(text: str) -> list[str]:
    if text.isprintable() and not _SHELL_SYNTAX.search(text):
        return text.split()  # shlex would be half the cost of loading the line
    return shlex.split(re.sub(r"\s#(\s.*)?$", "", text))


class LineParser:
    """Turns one line of a `FileSource` into a definition."""

    def parse(self, entry: str) -> Definition:
        file, number = (entry.file, entry.number) if isinstance(entry, TaskLine) else ("line", None)
        if len(entry) > MAX_LINE_CHARS:
            raise file_error(file, number, f"the line is over {MAX_LINE_CHARS:,} characters")
        if not (found := _TARGET.search(entry)):
            message = "no target; after the schedule, write handler:KEY, api:URL or file:PATH"
            raise file_error(file, number, message)
        try:
            value, *options = _split_words(entry[found.end() :]) or [""]
        except ValueError:
            raise file_error(file, number, "a quote is not closed; close it") from None
        kind, fields, faults = found[1].lower(), LocatedDict(number), []
        fields.put("schedule", entry[: found.start()].strip(), number or 0)
        fields.put("target", {"type": kind, _TARGET_VALUE_FIELD[kind]: value}, number or 0)
        for option in options:
            name, equals, setting = option.partition("=")
            if equals and name.lower() in _OPTION_FIELDS:
                fields.put(_OPTION_FIELDS[name.lower()], setting, number or 0)
            else:
                hint = did_you_mean(name, _OPTION_FIELDS) or "; quote a path with spaces"
                faults.append(f"only {'= '.join(_OPTION_FIELDS)}= may follow the target{hint}")
        if faults:
            problem = Problem(file, number, None, faults[0], fields.get("key"))
            raise DefinitionError([problem], fields)
        return Definition(fields, file, number, public_name(value), handwritten=True)
