"""Reading a file that a command names, which may be a copy with a meaningless name."""

from __future__ import annotations

import os
import re
from functools import partial
from typing import Literal

from ngnd.core.definitions.definition import Definition, DefinitionError
from ngnd.core.definitions.fields import ALIASES, FIELDS
from ngnd.core.definitions.python_exports import python_definitions
from ngnd.core.definitions.reconcile import Entry
from ngnd.core.definitions.yaml_text import yaml_documents
from ngnd.core.locations import SERVICE
from ngnd.core.problem import InvalidError
from ngnd.core.settings import SourceSettings
from ngnd.sources.files import MAX_FILE_BYTES
from ngnd.sources.folder import TaskFile
from ngnd.sources.lines import LineParser, split_task_lines
from ngnd.sources.loader import Loader
from ngnd.sources.reading import file_entries
from ngnd.sources.settings_file import options

FileFormat = Literal["yaml", "python", "lines", "settings"]

# Stands for the source of a path that is in none of the configured ones. It has full trust.
NO_SOURCE = SourceSettings(name="", type="folder", location="")

_PYTHON_TASK = re.compile(rb"^((async +)?def +task\b|(timing|ngn) *=)", re.MULTILINE)
_TASK_LINE = re.compile(
    rb"^\W{0,3}[@*0-9][^:\n]*\s(handler|api|file):\S", re.MULTILINE | re.IGNORECASE
)
_YAML_TARGET = re.compile(rb"^(- +)?(command|target|steps):", re.MULTILINE)
_TOP_LEVEL_NAME = re.compile(rb"^(?:\xef\xbb\xbf)?(\w+):", re.MULTILINE)


def source_of(path: str, sources: tuple[SourceSettings, ...]) -> SourceSettings:
    """The source that contains a full path."""
    for source in sources:
        if f"{path}/".startswith(f"{source.location}/"):
            return source
    return NO_SOURCE


def read_named_file(path: str) -> bytes:
    with open(path, "rb") as file:  # perhaps a pipe, such as /dev/stdin
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise InvalidError(f"is over {MAX_FILE_BYTES >> 20}M; split it")
    return data


def default_key(path: str, source: SourceSettings) -> str:
    folder = source.location if source.type == "folder" else ""
    key = os.path.splitext(os.path.relpath(path, folder or os.path.dirname(path)))[0]
    # A temporary copy's name says nothing about the key that the real file will give.
    is_copy = not path.lower().endswith((".yaml", ".yml", ".py"))
    return f"task-{key[:90]}" if is_copy and (key.isdigit() or len(key) > 100) else key


def detect_format(path: str, data: bytes, source: SourceSettings) -> FileFormat:
    """By name or else by content: tools such as Ansible check a copy with a meaningless name."""
    extension = os.path.splitext(path)[1].lower()
    if source.type == "file":
        return "lines"
    if extension == ".py":
        return "python"
    if source is NO_SOURCE and (os.path.basename(path) == "ngn.yaml" or _has_settings(data)):
        return "settings"
    if extension in (".yaml", ".yml") or _YAML_TARGET.search(data):
        return "yaml"
    if _PYTHON_TASK.search(data):
        return "python"
    return "lines" if _TASK_LINE.search(data) else "yaml"


def _has_settings(data: bytes) -> bool:
    """Whether it has a setting's name, and no name that only a task can have."""
    try:
        documents = [value for _, value in yaml_documents(data, "")]
        names = {name for value in documents if isinstance(value, dict) for name in value}
    except DefinitionError:
        names = {name.decode() for name in _TOP_LEVEL_NAME.findall(data)}
    setting_names = options(SERVICE).keys()
    task_only_names = (FIELDS.keys() | ALIASES.keys()) - setting_names
    return bool(names & setting_names) and not names & task_only_names


def entries_in_file(path: str, data: bytes, file_format: FileFormat, loader: Loader) -> list[Entry]:
    """The tasks of a file of definitions, or their rejections. Raises InvalidError."""
    key = default_key(os.path.abspath(path), loader.source)
    match file_format:
        case "lines":
            parsers = [partial(_parse_line, line) for line in split_task_lines(data, path)]
            return [entry for parse in parsers for entry in loader.load_entries(path, parse)]
        case "python" if data:
            return loader.load_entries(path, lambda: python_definitions(data, path, key))
        case _:
            return file_entries(loader, TaskFile(path, key, data))


def _parse_line(line: str) -> list[Definition]:
    return [LineParser().parse(line)]
