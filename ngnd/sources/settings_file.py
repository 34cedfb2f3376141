"""Reading ngn.yaml."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from ngnd.core.channels import check_channel_name
from ngnd.core.definitions import values as v
from ngnd.core.definitions.definition import DefinitionError, file_error
from ngnd.core.definitions.fields import parse_defaults
from ngnd.core.definitions.located import FieldError, LocatedDict
from ngnd.core.definitions.values import ValueType
from ngnd.core.definitions.yaml_text import yaml_documents
from ngnd.core.hosts import MAX_LABELS, parse_label
from ngnd.core.locations import Locations
from ngnd.core.problem import InvalidError, RefusedError
from ngnd.core.settings import Retention, Settings
from ngnd.core.urls import is_postgres, sqlite_path
from ngnd.sources.files import read_file, why_unreadable
from ngnd.sources.source_settings import MATCH, all_sources, full_path, source_list
from ngnd.system.sqlite import MEMORY
from ngnd.system.trust import only_root_can_change

LIVE_PORT = 4545

RETENTION_PARTS = {"age": v.duration(1000), "size": v.size(1 << 20), "keep": v.integer(1, 100_000)}


class SettingsError(RefusedError):
    """The settings file cannot be used. `problems` lists each mistake in it."""

    def __init__(self, cause: DefinitionError) -> None:
        super().__init__(str(cause))
        self.problems = cause.problems


def load_settings(locations: Locations, only: str | None = None) -> Settings:
    """Read the settings file, if there is one. With `only`, all other options are ignored."""
    try:
        data = read_settings(locations, locations.settings, check_owner=not only)
        settings = parse_settings(data, locations, locations.settings, only)
    except DefinitionError as error:
        raise SettingsError(error) from None
    return settings if only else replace(settings, text=data)


def read_settings(locations: Locations, path: str, *, check_owner: bool = True) -> bytes:
    """Raises DefinitionError. The service takes only a file that none but root can change."""
    try:
        data, _ = read_file(path)
        if check_owner and locations.root is None and (reason := only_root_can_change(path)):
            raise InvalidError(reason)
    except (OSError, InvalidError) as error:
        if isinstance(error, FileNotFoundError) and not os.path.islink(path):
            return b""  # the file is optional, but a broken link is a mistake
        raise file_error(path, None, why_unreadable(error)) from None
    return data


def parse_settings(
    data: bytes,
    locations: Locations,
    file: str,
    only: str | None = None,
    ignored: Collection[str] = (),
) -> Settings:
    found = yaml_documents(data, file) or [(1, LocatedDict(1))]
    line, mapping = found[-1]
    if len(found) > 1 or not isinstance(mapping, LocatedDict):
        raise file_error(file, line, "settings are one mapping, of lines such as `max_running: 4`")
    value_types = options(locations)
    values: dict[str, Any] = {}
    errors = [] if only else list(v.duplicate_name_errors(mapping))
    problems = []
    for name, raw in mapping.items():
        if only not in (None, name) or name in ignored:
            continue
        try:
            if name not in value_types:
                raise v.unknown_name_error(mapping, name, value_types)
            if name == "defaults" and isinstance(raw, LocatedDict):
                values[name] = parse_defaults(raw, file, handwritten=True)
            else:
                values[name] = v.read_field(name, value_types[name], raw, True)
        except DefinitionError as error:
            problems += [p._replace(field=f"defaults.{p.field or ''}") for p in error.problems]
        except FieldError as error:
            errors.append(error)
    if not errors and not problems:
        try:
            return _build_settings(values, locations)
        except FieldError as error:
            errors.append(error)
    raise DefinitionError([*(error.problem(mapping, file, None) for error in errors), *problems])


def options(locations: Locations) -> Mapping[str, ValueType]:
    """Each option of the settings file, with the type of its value."""

    def project_only(value: object) -> object:
        if locations.root is None and value not in ("scope", None):
            raise InvalidError("is for projects only; the service runs scopes, and opens no editor")
        return value

    return {
        "db_path": v.LINE.then(lambda text: _parse_db_path(text, locations)),
        "match": MATCH,
        "env_file": v.or_none(v.LINE.then(lambda path: full_path(path, locations))),
        "executor": v.choice("auto", "scope", "process").then(project_only),
        "sources": source_list(locations),
        "handlers": v.LINE.then(_parse_handlers),
        "defaults": v.record({"FIELD": v.TEXT}),  # a mapping is read as a task's fields are
        "max_running": v.or_none(v.integer(1, 100_000)),
        "retention": v.either(
            RETENTION_PARTS["age"].then(Retention),
            v.record(RETENTION_PARTS).then(lambda parts: Retention(**parts)),
        ),
        "channels": v.mapping(
            r"\w[\w.-]{0,99}", "letters, digits and . _ -", ValueType(_parse_channel, {})
        ),
        "coordinator": v.LINE.then(lambda url: _parse_coordinator(url, locations)),
        "labels": v.one_or_many(v.LINE.then(parse_label), MAX_LABELS),
        "metrics_listen": v.or_none(v.LINE.then(_parse_listen_address)),
        "port": v.or_none(v.integer(0, 65535)).then(project_only),
    }


def _build_settings(values: dict[str, Any], locations: Locations) -> Settings:
    defaults: dict[str, Any] = {"db_path": locations.history, "executor": "scope"}
    if locations.root is not None:
        defaults |= {"executor": "auto", "port": LIVE_PORT, "env_file": f"{locations.root}/.env"}
    values["sources"] = all_sources(locations, values.get("match", ()), values.get("sources", ()))
    notify = values.get("defaults", {}).get("notify")
    default_channels = notify.value.get("to", ()) if notify and notify.value else ()
    for name in default_channels:
        try:
            check_channel_name(name, values.get("channels", {}))
        except InvalidError as error:
            raise FieldError(("defaults", "notify", "to"), str(error)) from None
    return Settings(locations=locations, **defaults | values)


def _parse_db_path(text: str, locations: Locations) -> str:
    if text in (MEMORY, f"file:{MEMORY}"):
        if locations.root is None:
            raise InvalidError("must be a file, since the service always keeps a history")
        return MEMORY
    if url := re.fullmatch(r"file:(?://(?:localhost)?(?=/))?(.*)", text):
        if "?" in text or url[1].startswith("//"):
            raise InvalidError("takes no host or options; write file:./ngn.sqlite, or a plain path")
        text = v.line(unquote(url[1]))
    elif "://" in text:
        raise InvalidError("must be an SQLite file; for many hosts, see `coordinator`")
    return full_path(text, locations)


def _parse_handlers(name: str) -> str:
    module, _, attribute = name.partition(":")
    if not all(part.isidentifier() for part in f"{module}.{attribute}".split(".")):
        raise InvalidError("must name a registry as module:attribute, such as app.jobs:registry")
    return name


def _parse_channel(raw: object, handwritten: bool) -> object:
    for mapping in (raw, *(raw.values() if isinstance(raw, LocatedDict) else ())):
        for error in v.duplicate_name_errors(mapping):
            raise error
    # Imported late: most settings have no channel, and every command's start-up would pay for it.
    from ngnd.notify.channels import parse_channel

    return parse_channel("channel", raw)


def _parse_coordinator(url: str, locations: Locations) -> str:
    if is_postgres(url):
        return url
    if path := sqlite_path(url):
        return f"sqlite:{full_path(path, locations)}"
    raise InvalidError("must be a postgresql:// URL, or sqlite:PATH")


def _parse_listen_address(text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):)?([0-9]{1,5})", text)
    if not found or int(found[3]) > 65535:
        raise InvalidError("must be PORT or HOST:PORT, such as 127.0.0.1:9464 or 0.0.0.0:9464")
    return found[1] or found[2] or "127.0.0.1", int(found[3])
