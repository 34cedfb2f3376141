"""The `sources` and `match` settings."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from glob import escape
from typing import Any

from ngnd.core.definitions import values as v
from ngnd.core.definitions.located import FieldError
from ngnd.core.definitions.values import ValueType
from ngnd.core.globs import expand_braces
from ngnd.core.locations import SERVICE_DEFINITIONS_DB, SERVICE_USER, Locations
from ngnd.core.problem import InvalidError
from ngnd.core.settings import SourceSettings
from ngnd.core.urls import is_postgres

_MAX_SOURCES = 50


def full_path(path: str, locations: Locations) -> str:
    if locations.root is not None:
        return os.path.normpath(os.path.join(locations.root, os.path.expanduser(path)))
    if not path.startswith("/"):
        raise InvalidError("must be a full path, starting with /")
    return os.path.normpath(path)


def source_options(locations: Locations) -> Mapping[str, Mapping[str, ValueType]]:
    """The options that each type of source takes."""
    path = {"path": v.LINE.then(lambda text: full_path(text, locations))}
    remote = {"sync": v.duration(100), "timeout": v.duration(100)}
    by_type = {
        "folder": path,
        "file": path,
        "sqlite": path | {"query": v.TEXT, "timeout": remote["timeout"]},
        "postgres": {"url": v.LINE.then(_postgres_url), "query": v.TEXT} | remote,
        "http": {"url": v.URL, "headers": v.HEADERS.then(lambda h: tuple(h.items()))} | remote,
    }
    names = v.one_or_many(v.LINE)
    common = {"name": v.LINE, "users": names.then(v.not_empty)}
    common |= {"channels": names, "locks": names, "ping": v.FLAG}
    return {kind: {"type": v.choice(kind)} | parts | common for kind, parts in by_type.items()}


def source_list(locations: Locations) -> ValueType:
    source = v.variants(
        {
            kind: v.record(parts, ["path" if "path" in parts else "url"])
            for kind, parts in source_options(locations).items()
        }
    ).then(lambda parts: _build_source(parts, locations))
    return ValueType(lambda raw, handwritten: v.items(source, raw, handwritten, _MAX_SOURCES), {})


def _postgres_url(url: str) -> str:
    if not is_postgres(url):
        raise InvalidError("must start with postgresql://")
    return url


def public_name(location: str) -> str:
    """A location that is safe to show: a path, or a URL without its user, password and query."""
    if not (found := re.match(r"(\w+://)(?:[^?#]*@)?([^?#]*)(.*)", location, re.DOTALL)):
        return location
    # An @ further on may end a password that has a ? in it, so nothing before it can be shown.
    return found[1] + ("..." if "@" in found[3] else found[2])


def _build_source(parts: dict[str, Any], locations: Locations) -> SourceSettings:
    location = parts.pop("path", None) or parts.pop("url")
    parts.setdefault("name", public_name(location))
    if locations.root is None and parts["type"] != "folder":
        parts.setdefault("users", (SERVICE_USER,))
    for grant in ("channels", "locks", "ping"):
        if grant in parts and "users" not in parts:
            raise FieldError((grant,), "is for a source with `users`; this one may do anything")
    return SourceSettings(location=location, **parts)


MATCH = (
    v.one_or_many(v.LINE.then(lambda pattern: tuple(expand_braces(pattern))))
    .then(v.not_empty)
    .then(lambda groups: sum(groups, ()))
)


def all_sources(
    locations: Locations, match: Sequence[str], configured: Sequence[SourceSettings]
) -> tuple[SourceSettings, ...]:
    """The built-in sources, followed by those in the `sources` setting."""
    sources = [
        SourceSettings(
            name=folder,
            type="folder",
            location=folder,
            match=tuple(patterns),
            optional=bool(configured) and not match and locations.root is not None,
        )
        for folder, patterns in _folders_for_patterns(locations, match).items()
    ]
    if locations.root is None:
        database = SERVICE_DEFINITIONS_DB
        sources.append(SourceSettings(name=database, type="sqlite", location=database))
    for index, source in enumerate(configured):
        if any(source.name == other.name for other in sources):
            message = f"{source.name} is a source already; drop this one, or give it a `name`"
            raise FieldError(("sources", index), message)
        sources.append(source)
    return tuple(sources)


def _folders_for_patterns(locations: Locations, match: Sequence[str]) -> dict[str, list[str]]:
    """Group the `match` patterns by top folder. Keys are relative to it, not to the pattern."""
    base = locations.root or locations.definitions
    folders: dict[str, list[str]] = {} if match else {locations.definitions: []}
    for pattern in match:
        relative = os.path.normpath(pattern).removeprefix(f"{base}/")
        if relative.startswith(("/", "..", "!")):
            raise FieldError(("match",), f"must name files below {base}")
        top, slash, _ = relative.partition("/")
        top_is_literal = locations.root is not None and slash and top == escape(top)
        folder = os.path.join(base, top) if top_is_literal else base
        if locations.root is not None and not top_is_literal:
            message = "must start with a folder of the project, as in tasks/**/*.py"
            raise FieldError(("match",), message)
        folders.setdefault(folder, []).append(f"{escape(base)}/{relative}")
    return folders
