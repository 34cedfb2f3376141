"""Reading definitions once, without running anything."""

from __future__ import annotations

import os
from collections.abc import Collection

from ngnd.core.definitions.definition import file_error
from ngnd.core.definitions.python_exports import python_definitions
from ngnd.core.definitions.reconcile import Entry, Reconciler, SourceUnit
from ngnd.core.locations import SERVICE_DEFINITIONS_DB
from ngnd.core.problem import InvalidError, Problem
from ngnd.core.settings import Settings
from ngnd.core.task import Task
from ngnd.sources.files import why_unreadable
from ngnd.sources.folder import FolderParser, TaskFile
from ngnd.sources.loader import HostCheck, Loader
from ngnd.sources.named_files import default_key, detect_format, read_named_file, source_of
from ngnd.sources.reading import ListReader, file_entries, folder_of


def check(
    settings: Settings,
    why_cannot_run: HostCheck | None = None,
    sources_with_tasks: Collection[str] = (),
) -> tuple[list[Task], list[Problem]]:
    """Load every source, as a scheduler does when it starts.

    `sources_with_tasks` are those from which it has tasks already, and so may not be empty.
    """
    reconciler = Reconciler()
    for source in settings.sources:
        has_tasks = source.name in sources_with_tasks
        if source.optional and not has_tasks and not os.path.lexists(source.location):
            continue
        try:
            units = read_source(Loader(settings, source, why_cannot_run))
        except (OSError, InvalidError) as error:
            reconciler.fail(source.name, why_unreadable(error))
            continue
        reconciler.update(units)
        if has_tasks and units == {(source.name, ""): []}:
            reconciler.refuse_empty(source.name)
    return sorted(reconciler.tasks.values(), key=lambda task: task.key), reconciler.problems()


def read_source(loader: Loader) -> dict[SourceUnit, list[Entry]]:
    """A source's entries, in the scheduler's order. Raises OSError or InvalidError."""
    source = loader.source
    if source.location == SERVICE_DEFINITIONS_DB and not os.access(source.location, os.R_OK):
        return {}  # the service has not made it yet, or it is for root to check
    if source.type == "folder":
        files = sorted(folder_of(loader).read(), key=lambda file: file.path)
        return {(source.name, file.path): file_entries(loader, file) for file in files}
    reader = ListReader(loader)
    return {(source.name, ""): reader.load(reader.fetch())}


def read_task_file(
    path: str, settings: Settings, *, code: str | None = None, timing: str | None = None
) -> Task:
    """The one task of a file. `code` replaces its content, and `timing` its schedule."""
    path = os.path.abspath(path)
    source = source_of(path, settings.sources)
    try:
        data = read_named_file(path) if code is None else code.encode(errors="surrogatepass")
    except (OSError, InvalidError) as error:
        raise file_error(path, None, why_unreadable(error)) from None
    key = default_key(path, source)
    if detect_format(path, data, source) == "python":
        found = python_definitions(data, path, key, timing)
    else:
        found = FolderParser().parse(TaskFile(path, key, data))
        found = [one.with_schedule(timing) if timing else one for one in found]
    if len(found) != 1:
        what = f"has {len(found)} tasks, not one" if found else "has no task; add `def task(ctx):`"
        raise file_error(path, None, what)
    return Loader(settings, source).build(found[0])
