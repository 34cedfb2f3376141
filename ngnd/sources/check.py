"""Reading definitions once, without running anything."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from functools import partial
from typing import Literal

from ngnd.core.definitions.definition import Definition, DefinitionError, file_error
from ngnd.core.definitions.fields import ALIASES, FIELDS
from ngnd.core.definitions.python_exports import python_definitions
from ngnd.core.definitions.reconcile import Entry, Reconciler, Rejected
from ngnd.core.locations import SERVICE_DEFINITIONS_DB, project
from ngnd.core.problem import InvalidError, Problem
from ngnd.core.settings import Settings, SourceSettings
from ngnd.core.task import Task
from ngnd.sources.files import MAX_FILE_BYTES, why_unreadable
from ngnd.sources.folder import FolderParser, FolderSource, TaskFile
from ngnd.sources.lines import LineParser, split_task_lines
from ngnd.sources.loader import HostCheck, Loader
from ngnd.sources.reading import ListReader, file_entries, folder_of
from ngnd.sources.settings_file import options, parse_settings

_Format = Literal["yaml", "python", "lines", "settings"]

_PYTHON_TASK = re.compile(rb"^((async +)?def +task\b|(timing|ngn) *=)", re.MULTILINE)
_TASK_LINE = re.compile(
    rb"^\W{0,3}[@*0-9][^:\n]*\s(handler|api|file):\S", re.MULTILINE | re.IGNORECASE
)
_YAML_TARGET = re.compile(rb"^(- +)?(command|target):", re.MULTILINE)
_TOP_LEVEL_NAME = re.compile(rb"^(?:\xef\xbb\xbf)?(\w+):", re.MULTILINE)


def check(
    settings: Settings, paths: Sequence[str] = (), why_cannot_run: HostCheck | None = None
) -> tuple[list[Task], list[Problem]]:
    """Load every source or, given `paths`, only those files and folders, in isolation."""
    reconciler = Reconciler(anything_exists=bool(paths))
    loaders = [Loader(settings, source, why_cannot_run) for source in settings.sources]
    if not paths:
        for loader in loaders:
            _check_source(loader, reconciler)
    for path in dict.fromkeys(paths):
        loader = _loader_for(os.path.abspath(path), settings, loaders, why_cannot_run)
        if loader.source.location == os.path.abspath(path) and loader.source.type != "file":
            _check_source(loader, reconciler)
        else:
            reconciler.update({(loader.source.name, path): _entries_at_path(path, loader)})
    return sorted(reconciler.tasks.values(), key=lambda task: task.key), reconciler.problems()


def read_task_file(
    path: str, settings: Settings, *, code: str | None = None, timing: str | None = None
) -> Task:
    """The one task of a file. `code` replaces its content, and `timing` its schedule."""
    path = os.path.abspath(path)
    loader = _loader_for(path, settings, [Loader(settings, s) for s in settings.sources], None)
    try:
        data = _read(path) if code is None else code.encode(errors="surrogatepass")
    except (OSError, InvalidError) as error:
        raise file_error(path, None, why_unreadable(error)) from None
    key = _default_key(path, loader)
    if _detect_format(path, data, loader) == "python":
        found = python_definitions(data, path, key, timing)
    else:
        found = FolderParser().parse(TaskFile(path, key, data))
        found = [one.with_schedule(timing) if timing else one for one in found]
    if len(found) != 1:
        what = f"has {len(found)} tasks, not one" if found else "has no task; add `def task(ctx):`"
        raise file_error(path, None, what)
    return loader.build(found[0])


def _check_source(loader: Loader, reconciler: Reconciler) -> None:
    source = loader.source
    if source.location == SERVICE_DEFINITIONS_DB and not os.access(source.location, os.R_OK):
        return  # the service has not made it yet, or it is for root to check
    if source.optional and not os.path.lexists(source.location):
        return
    try:
        if source.type == "folder":
            files = folder_of(loader).read()
            reconciler.update({(source.name, f.path): file_entries(loader, f) for f in files})
        else:
            reader = ListReader(loader)
            reconciler.replace(source.name, reader.load(reader.fetch()))
    except (OSError, InvalidError) as error:
        reconciler.fail(source.name, why_unreadable(error))


def _loader_for(
    path: str, settings: Settings, loaders: list[Loader], why_cannot_run: HostCheck | None
) -> Loader:
    """The loader of the source that contains the path, or else a loader with full trust."""
    for loader in loaders:
        if f"{path}/".startswith(f"{loader.source.location}/"):
            return loader
    return Loader(settings, SourceSettings(name="", type="folder", location=""), why_cannot_run)


def _default_key(path: str, loader: Loader) -> str:
    folder = loader.source.location if loader.source.type == "folder" else ""
    key = os.path.splitext(os.path.relpath(path, folder or os.path.dirname(path)))[0]
    # A temporary copy's name says nothing about the key that the real file will give.
    is_copy = not path.lower().endswith((".yaml", ".yml", ".py"))
    return f"task-{key[:90]}" if is_copy and (key.isdigit() or len(key) > 100) else key


def _read(path: str) -> bytes:
    with open(path, "rb") as file:  # perhaps a pipe, such as /dev/stdin
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise InvalidError(f"is over {MAX_FILE_BYTES >> 20}M; split it")
    return data


def _entries_at_path(path: str, loader: Loader) -> list[Entry]:
    full_path = os.path.abspath(path)
    in_folder_source = loader.source.type == "folder" and bool(loader.source.location)
    try:
        if os.path.isdir(full_path):
            top = folder_of(loader) if in_folder_source else FolderSource(full_path)
            files = [file for file in top.read() if file.path.startswith(f"{full_path}/")]
            return [entry for file in files for entry in file_entries(loader, file)]
        data = _read(path)
        if in_folder_source and (fault := folder_of(loader).read_one(full_path).fault):
            raise InvalidError(fault)
        return _entries_in_file(path, data, loader)
    except DefinitionError as error:
        return [Rejected(error.problems)]
    except (OSError, InvalidError) as error:
        return [Rejected([Problem(path, None, None, why_unreadable(error))])]


def _entries_in_file(path: str, data: bytes, loader: Loader) -> list[Entry]:
    full_path, locations = os.path.abspath(path), loader.settings.locations
    match _detect_format(full_path, data, loader):
        case "settings":
            if os.path.basename(full_path) == "ngn.yaml" and not full_path.startswith("/etc/"):
                locations = project(os.path.dirname(full_path))  # it is some project's own
            parse_settings(data, locations, path)
            return []
        case "lines":
            parsers = [partial(_parse_line, line) for line in split_task_lines(data, path)]
            return [entry for parse in parsers for entry in loader.load_entries(path, parse)]
        case "python" if data:
            return loader.load_entries(
                path, lambda: python_definitions(data, path, _default_key(full_path, loader))
            )
        case _:
            return file_entries(loader, TaskFile(path, _default_key(full_path, loader), data))


def _parse_line(line: str) -> list[Definition]:
    return [LineParser().parse(line)]


def _detect_format(path: str, data: bytes, loader: Loader) -> _Format:
    """By name or else by content: tools such as Ansible check a copy with a meaningless name."""
    extension = os.path.splitext(path)[1].lower()
    if loader.source.type == "file":
        return "lines"
    if extension == ".py":
        return "python"
    if not loader.source.location:
        names = {name.decode() for name in _TOP_LEVEL_NAME.findall(data)}
        setting_names = options(loader.settings.locations).keys() - {"env_file"}
        field_names = (FIELDS.keys() | ALIASES.keys()) - {"env_file"}
        if os.path.basename(path) == "ngn.yaml" or (
            names & setting_names and not names & field_names
        ):
            return "settings"
    if extension in (".yaml", ".yml"):
        return "yaml"
    if _YAML_TARGET.search(data):
        return "yaml"
    if _PYTHON_TASK.search(data):
        return "python"
    return "lines" if _TASK_LINE.search(data) else "yaml"
