"""Checking named files and folders: first by themselves, then with the tasks they would join."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ngnd.core.definitions.definition import DefinitionError, file_error
from ngnd.core.definitions.dependencies import NO_SUCH_KEY
from ngnd.core.definitions.reconcile import Entry, Reconciler, Rejected, SourceUnit
from ngnd.core.globs import matcher
from ngnd.core.locations import SERVICE_DEFINITIONS_DB, Locations, project
from ngnd.core.problem import InvalidError, Problem
from ngnd.core.settings import Settings, SourceSettings
from ngnd.core.task import Task
from ngnd.sources.check import check, read_source
from ngnd.sources.files import why_unreadable
from ngnd.sources.folder import FolderSource
from ngnd.sources.host_lookups import HostLookups, OfflineLookups
from ngnd.sources.loader import Loader
from ngnd.sources.named_files import (
    NO_SOURCE,
    FileFormat,
    detect_format,
    entries_in_file,
    read_named_file,
    source_of,
)
from ngnd.sources.reading import file_entries, folder_of
from ngnd.sources.settings_file import parse_settings

_Units = dict[SourceUnit, list[Entry]]


class CheckResult(NamedTuple):
    """The valid tasks, what would be rejected, and what may be a mistake."""

    tasks: list[Task]
    errors: list[Problem]
    warnings: list[Problem]


class _NamedFile(NamedTuple):
    """A named file that has been read. It may be a pipe, so that is done only once."""

    data: bytes
    format: FileFormat


def check_paths(settings: Settings, paths: Sequence[str], *, offline: bool = False) -> CheckResult:
    """Check files and folders. A file of settings among them applies to the others.

    With `offline`, nothing but those paths is looked at.
    """
    return _PathCheck(settings, offline).run(list(dict.fromkeys(paths)))


def read_named_settings(path: str, locations: Locations) -> Settings:
    """The settings that a scheduler at `locations` would have with this file as its own."""
    try:
        return _parse_named_settings(path, read_named_file(path), locations)
    except DefinitionError:
        raise
    except (OSError, InvalidError) as error:
        raise file_error(path, None, why_unreadable(error)) from None


def _parse_named_settings(path: str, data: bytes, locations: Locations) -> Settings:
    return parse_settings(data, locations._replace(settings=path), path)


class _PathCheck:
    """The state of one call of `check_paths`."""

    def __init__(self, settings: Settings, offline: bool) -> None:
        self._settings = settings
        self._offline = offline
        self._errors: list[Problem] = []
        self._warnings: list[Problem] = []
        self._named: _Units = {}
        self._replaced: set[SourceUnit] = set()  # the units of which named ones are new versions
        self._keys_in_folders: set[str | None] = set()  # of named folders and whole sources
        self._all_keys_known = True

    def run(self, paths: list[str]) -> CheckResult:
        files = self._read_files(paths)
        for path, file in files.items():
            if file.format == "settings":
                self._adopt_settings(path, file.data)
        for path in paths:
            try:
                if path not in files:
                    self._add_folder_or_source(path)
                elif files[path].format != "settings":
                    self._add_file(path, files[path])
            except (OSError, InvalidError) as error:
                self._errors.append(Problem(path, None, None, why_unreadable(error)))
        alone = Reconciler(anything_exists=True)
        self._errors += alone.update(self._named).problems
        if self._named:
            self._check_with_other_tasks(alone.tasks)
        rejected = {error.key for error in self._errors if error.field == "after"}
        tasks = [alone.tasks[key] for key in sorted(alone.tasks) if key not in rejected]
        return CheckResult(tasks, self._errors, self._warnings)

    # Reading what is named

    def _read_files(self, paths: list[str]) -> dict[str, _NamedFile]:
        """Those that are plain files. One that cannot be read is reported, and leaves `paths`."""
        files = {}
        for path in paths.copy():
            full_path = os.path.abspath(path)
            source = source_of(full_path, self._settings.sources)
            if os.path.isdir(path) or (source.location == full_path and source.type == "sqlite"):
                continue
            try:
                data = read_named_file(path)
                files[path] = _NamedFile(data, detect_format(full_path, data, source))
            except (OSError, InvalidError) as error:
                self._errors.append(Problem(path, None, None, why_unreadable(error)))
                paths.remove(path)
        return files

    def _adopt_settings(self, path: str, data: bytes) -> None:
        """Use these settings from now on, and warn of the tasks that they would break."""
        current, full_path = self._settings, os.path.abspath(path)
        locations = current.locations
        is_in_a_project = full_path.endswith("/ngn.yaml") and not full_path.startswith("/etc/")
        if is_in_a_project and not self._offline:
            locations = project(os.path.dirname(full_path))
        try:
            self._settings = _parse_named_settings(path, data, locations)
        except DefinitionError as error:
            self._errors += error.problems
            return
        if self._offline or locations.root != current.locations.root:
            return
        if problems := check(self._settings)[1]:
            known = {(one.file, one.line, one.field) for one in check(current)[1]}
            self._warnings += [
                problem._replace(message=f"with these settings: {problem.message}")
                for problem in problems
                if (problem.file, problem.line, problem.field) not in known
            ]

    def _loader_for(self, full_path: str) -> Loader:
        source = source_of(full_path, self._settings.sources)
        lookups = OfflineLookups() if self._offline else HostLookups()
        return Loader(self._settings, source, lookups=lookups)

    def _add_file(self, path: str, file: _NamedFile) -> None:
        full_path = os.path.abspath(path)
        loader = self._loader_for(full_path)
        source = loader.source
        if source is NO_SOURCE:
            self._replaced.add(self._default_folder_unit(os.path.basename(path)))
        elif source.type == "folder" and not self._offline:
            fault = folder_of(loader).read_one(full_path).fault
            if fault:
                raise InvalidError(fault)
        unit = (source.name, full_path if source.type == "folder" else "")
        self._named[unit] = entries_in_file(path, file.data, file.format, loader)

    def _add_folder_or_source(self, path: str) -> None:
        full_path = os.path.abspath(path)
        loader = self._loader_for(full_path)
        if loader.source.type != "folder":
            units = read_source(loader)
        elif loader.source is NO_SOURCE:
            units = self._read_copy_of_default_folder(full_path, loader)
        else:
            source = loader.source
            folder = FolderSource(source.location, source.match)
            units = {
                (source.name, file.path): file_entries(loader, file)
                for file in (folder if self._offline else folder_of(loader)).read()
                if file.path.startswith(f"{full_path}/")
            }
        self._named |= dict(sorted(units.items()))
        self._keys_in_folders.update(entry.key for entries in units.values() for entry in entries)

    def _read_copy_of_default_folder(self, folder: str, loader: Loader) -> _Units:
        """A folder outside the sources, which is to become the default one or a part of it."""
        patterns = self._settings.sources[0].match
        is_matched = matcher(patterns) if patterns and self._offline else None
        settings_file = os.path.abspath(self._settings.locations.settings)
        units = {}
        for file in FolderSource(folder).read():
            relative_path = os.path.relpath(file.path, folder)
            installed = self._default_folder_unit(relative_path)
            if file.path == settings_file or (is_matched and not is_matched(installed[1])):
                continue
            as_subfolder = os.path.join(os.path.basename(folder), relative_path)
            self._replaced |= {installed, self._default_folder_unit(as_subfolder)}
            units[NO_SOURCE.name, file.path] = file_entries(loader, file)
        return units

    def _default_folder_unit(self, relative_path: str) -> SourceUnit:
        folder = self._settings.locations.definitions
        return folder, os.path.join(folder, relative_path)

    # Comparing it with the other tasks

    def _check_with_other_tasks(self, named_tasks: dict[str, Task]) -> None:
        current = self._read_sources()
        others = {
            unit: entries
            for unit, entries in current.items()
            if unit not in self._named and unit not in self._replaced
        }
        for entries in others.values():
            for entry in entries:
                if isinstance(entry, Task) and entry.key in named_tasks:
                    self._report_duplicate(named_tasks[entry.key], entry)
        remaining = {
            unit: [entry for entry in entries if entry.key not in named_tasks]
            for unit, entries in others.items()
        }
        reported = {error.key for error in self._errors if error.field == "after"}
        # A scheduler keeps the keys of a file that it cannot read, so others still find them.
        has_rejections = any(
            isinstance(entry, Rejected) for entries in self._named.values() for entry in entries
        )
        unmet_before = {problem.key for problem in _unmet_dependencies(current)}
        for problem in _unmet_dependencies(remaining | self._named):
            is_named = problem.key in named_tasks
            is_new = is_named or not (has_rejections or problem.key in unmet_before)
            if is_new and problem.key not in reported:
                is_certain = self._all_keys_known or not problem.message.startswith(NO_SUCH_KEY)
                self._report(problem, is_certain and problem.key in self._keys_in_folders)

    def _report_duplicate(self, named: Task, other: Task) -> None:
        is_in_folder = named.key in self._keys_in_folders
        file, line = other.origin.file, other.origin.line
        message = (
            f"{named.key} is already defined at {file if line is None else f'{file}:{line}'};"
            " unless this replaces it, give one of them another key"
        )
        origin = named.origin
        self._report(Problem(origin.file, origin.line, "key", message, named.key), is_in_folder)

    def _report(self, problem: Problem, is_error: bool) -> None:
        (self._errors if is_error else self._warnings).append(problem)

    def _read_sources(self) -> _Units:
        """What the sources define now, as far as they can be read."""
        units: _Units = {}
        for source in self._settings.sources:
            if self._offline:
                self._all_keys_known &= self._is_built_in(source)
                continue
            try:
                units |= read_source(Loader(self._settings, source))
            except FileNotFoundError:
                pass
            except (OSError, InvalidError):
                self._all_keys_known = False
        return units

    def _is_built_in(self, source: SourceSettings) -> bool:
        return source.location in (self._settings.locations.definitions, SERVICE_DEFINITIONS_DB)


def _unmet_dependencies(units: _Units) -> Iterator[Problem]:
    reconciler = Reconciler()
    reconciler.update(units)
    return reconciler.dependency_problems()
