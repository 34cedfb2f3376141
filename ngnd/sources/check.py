"""Reading definitions once, without running anything."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from functools import partial

from ngnd.core.definitions.definition import Definition, DefinitionError, file_error
from ngnd.core.definitions.fields import ALIASES, FIELDS
from ngnd.core.definitions.python_exports import python_definitions
from ngnd.core.definitions.reconcile import Entry, Reconciler, Rejected
from ngnd.core.locations import SERVICE_DEFINITIONS_DB, project
from ngnd.core.problem import InvalidError, Problem
from ngnd.core.settings import Settings, SourceSettings
from ngnd.core.task import Task
from ngnd.sources.files import MAX_FILE, why_unreadable
from ngnd.sources.folder import FolderParser, FolderSource, TaskFile
from ngnd.sources.lines import LineParser, lines_of
from ngnd.sources.loader import Loader, Veto
from ngnd.sources.reading import ListReader, file_entries, folder_of
from ngnd.sources.settings_file import options, parse_settings

_PYTHON = re.compile(rb"^((async +)?def +task\b|(timing|ngn) *=)", re.MULTILINE)
_LINES = re.compile(rb"^\W{0,3}[@*0-9][^:\n]*\s(handler|api|file):\S", re.MULTILINE | re.IGNORECASE)
_TOP_NAME = re.compile(rb"^(?:\xef\xbb\xbf)?(\w+):", re.MULTILINE)


def check(
    settings: Settings, paths: Sequence[str] = (), veto: Veto | None = None
) -> tuple[list[Task], list[Problem]]:
    """Every source, or else only the named files and folders, apart from the rest."""
    reconciler = Reconciler(anything_exists=bool(paths))
    loaders = [Loader(settings, source, veto) for source in settings.sources]
    for loader in () if paths else loaders:
        _check_source(loader, reconciler)
    for path in dict.fromkeys(paths):
        loader = _loader_for(os.path.abspath(path), settings, loaders, veto)
        if loader.source.location == os.path.abspath(path) and loader.source.type != "file":
            _check_source(loader, reconciler)
        else:
            reconciler.update({(loader.source.name, path): _named(path, loader)})
    return sorted(reconciler.tasks.values(), key=lambda task: task.key), reconciler.problems()


def read_task_file(
    path: str, settings: Settings, *, code: str | None = None, timing: str | None = None
) -> Task:
    """The one task of a file. `code` stands in for its content, and `timing` for its schedule."""
    path = os.path.abspath(path)
    loader = _loader_for(path, settings, [Loader(settings, s) for s in settings.sources], None)
    try:
        data = _read(path) if code is None else code.encode(errors="surrogatepass")
    except (OSError, InvalidError) as error:
        raise file_error(path, None, why_unreadable(error)) from None
    key = _key(path, loader)
    if _kind(path, data, loader) == "python":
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


def _loader_for(path: str, settings: Settings, loaders: list[Loader], veto: Veto | None) -> Loader:
    """That of the source which holds the path, or else one that trusts it."""
    for loader in loaders:
        if f"{path}/".startswith(f"{loader.source.location}/"):
            return loader
    return Loader(settings, SourceSettings(name="", type="folder", location=""), veto)


def _key(path: str, loader: Loader) -> str:
    folder = loader.source.location if loader.source.type == "folder" else ""
    key = os.path.splitext(os.path.relpath(path, folder or os.path.dirname(path)))[0]
    # A temporary copy's name says nothing about the key that the real file will give.
    is_copy = not path.lower().endswith((".yaml", ".yml", ".py"))
    return f"task-{key[:90]}" if is_copy and (key.isdigit() or len(key) > 100) else key


def _read(path: str) -> bytes:
    with open(path, "rb") as file:  # perhaps a pipe, such as /dev/stdin
        data = file.read(MAX_FILE + 1)
    if len(data) > MAX_FILE:
        raise InvalidError(f"is over {MAX_FILE >> 20}M; split it")
    return data


def _named(path: str, loader: Loader) -> list[Entry]:
    full = os.path.abspath(path)
    inside = loader.source.type == "folder" and loader.source.location
    try:
        if os.path.isdir(full):
            top = folder_of(loader) if inside else FolderSource(full)
            files = [file for file in top.read() if file.path.startswith(f"{full}/")]
            return [entry for file in files for entry in file_entries(loader, file)]
        data = _read(path)
        if inside and (fault := folder_of(loader).file(full).fault):
            raise InvalidError(fault)
        return _entries(path, data, loader)
    except DefinitionError as error:
        return [Rejected(error.problems)]
    except (OSError, InvalidError) as error:
        return [Rejected([Problem(path, None, None, why_unreadable(error))])]


def _entries(path: str, data: bytes, loader: Loader) -> list[Entry]:
    full, locations = os.path.abspath(path), loader.settings.locations
    match _kind(full, data, loader):
        case "settings":
            is_elsewhere = os.path.basename(full) == "ngn.yaml" and not full.startswith("/etc/")
            parse_settings(
                data, project(os.path.dirname(full)) if is_elsewhere else locations, path
            )
            return []
        case "lines":
            parsers = [partial(_one_line, line) for line in lines_of(data, path)]
            return [entry for parse in parsers for entry in loader.entries(path, parse)]
        case "python" if data:
            return loader.entries(path, lambda: python_definitions(data, path, _key(full, loader)))
        case _:
            return file_entries(loader, TaskFile(path, _key(full, loader), data))


def _one_line(line: str) -> list[Definition]:
    return [LineParser().parse(line)]


def _kind(path: str, data: bytes, loader: Loader) -> str:
    """Tools such as Ansible check a copy, whose name tells nothing."""
    extension = os.path.splitext(path)[1].lower()
    if loader.source.type == "file":
        return "lines"
    if extension == ".py":
        return "python"
    if not loader.source.location:
        names = {name.decode() for name in _TOP_NAME.findall(data)}
        of_settings = options(loader.settings.locations).keys() - {"env_file"}
        of_tasks = (FIELDS.keys() | ALIASES.keys()) - {"env_file"}
        if os.path.basename(path) == "ngn.yaml" or (names & of_settings and not names & of_tasks):
            return "settings"
    if extension in (".yaml", ".yml"):
        return "yaml"
    if re.search(rb"^(- +)?(command|target):", data, re.MULTILINE):
        return "yaml"
    return "python" if _PYTHON.search(data) else "lines" if _LINES.search(data) else "yaml"
