"""The settings' last good version, which stands in for an ngn.yaml that cannot be used."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace

from ngnd.core.definitions.definition import DefinitionError
from ngnd.core.definitions.fields import FIELDS
from ngnd.core.locations import Locations
from ngnd.core.problem import Problem, RefusedError
from ngnd.core.settings import Retention, Settings
from ngnd.core.suggest import closest
from ngnd.core.units import MAX_DURATION_MS
from ngnd.sources.settings_file import (
    SettingsError,
    load_settings,
    options,
    parse_settings,
    read_settings,
)

# Options that change neither which tasks run, nor how, where or as whom.
_DISPENSABLE_OPTIONS = ("max_running", "metrics_listen", "port", "retention")
_KEEP_EVERYTHING = Retention(age=MAX_DURATION_MS, size=1 << 60)


def usable_settings(locations: Locations) -> Settings:
    """The settings that a scheduler would start on. Raises SettingsError if there are none.

    If they are not those of the file, their `problem` says so.
    """
    try:
        return load_settings(locations)
    except SettingsError as error:
        if settings := _last_good(locations):
            consequence = "the last good settings are in use"
        elif settings := _without_mistakes(locations, error):
            consequence = "the other settings are in use"
        else:
            raise
        return replace(settings, text=None, problem=settings_problem(locations, consequence, error))


def settings_problem(locations: Locations, consequence: str, error: RefusedError) -> Problem:
    """One problem for all that is wrong with the file."""
    reason = str(error).removeprefix(locations.settings).lstrip(": ")
    reason = f"line {reason}" if reason[:1].isdigit() else reason
    return Problem(locations.settings, None, None, f"{consequence}: {reason}")


def save_last_good(settings: Settings) -> None:
    """Keep a copy of the file that the settings were read from. Raises OSError."""
    if settings.text is None:
        return
    path = settings.locations.last_good_settings
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as saved:
        if saved.read() == settings.text:
            return
    # It holds passwords and webhooks.
    fd = os.open(f"{path}.part", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    with open(fd, "wb") as file:
        file.write(settings.text)
        file.flush()
        os.fsync(fd)
    os.rename(f"{path}.part", path)


def has_run_before(locations: Locations) -> bool:
    return os.path.exists(os.path.join(locations.state, "ledger.sqlite"))


def _last_good(locations: Locations) -> Settings | None:
    path = locations.last_good_settings
    if not os.path.exists(path):
        return None
    try:
        return parse_settings(read_settings(locations, path), locations, locations.settings)
    except DefinitionError:  # a later release may refuse what an earlier one took
        return None


def _without_mistakes(locations: Locations, error: SettingsError) -> Settings | None:
    """For a scheduler that has run here and left no last good version, as release 0.1.0 did.

    Only mistakes that cannot change what runs are left out. Without its `coordinator`, `sources`
    or `defaults`, a scheduler would run fires twice, remove tasks or drop their limits.
    """
    wrong_names = {(problem.field or "").partition(".")[0] for problem in error.problems}
    if "" in wrong_names or not has_run_before(locations):
        return None
    # A task's field is here if it has lost its indent under `defaults`.
    known_names = [*FIELDS, *options(locations)]
    if any(closest(name, known_names) not in (None, *_DISPENSABLE_OPTIONS) for name in wrong_names):
        return None
    try:
        text = read_settings(locations, locations.settings)
        settings = parse_settings(text, locations, locations.settings, ignored=wrong_names)
    except DefinitionError:
        return None
    return replace(settings, retention=_KEEP_EVERYTHING)  # the mistake may be in `retention`
