"""`watch: /srv/in/*.csv`: fires once for each file that arrives."""

from __future__ import annotations

import glob
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from ngnd.core.definitions import values as v
from ngnd.core.triggers.base import Trigger, TriggerField
from ngnd.core.watch import FilePattern, FileWatch

_LABEL_PREFIX = "watch "


def _read_glob(path: str) -> str:
    path = path.strip()
    path += "*" if path.endswith("/") else ""
    FilePattern(path)  # raises if it is no good
    return path


_GLOB = v.LINE.then(_read_glob)
_LONG_FORM = v.record({"path": _GLOB, "settle": v.duration()}, ["path"])


class WatchTrigger(Trigger):
    """Fires for each file that matches a glob. The scheduler's `FileWatches` finds them."""

    __slots__ = ("_watch",)
    field = TriggerField(
        "watch",
        v.either(
            _GLOB.then(FileWatch),
            _LONG_FORM.then(lambda parts: FileWatch(parts["path"], parts.get("settle"))),
        ),
        "A glob; each file that arrives fires a run with NGN_FILE",
    )
    # A run that a restart has interrupted before its start still runs, however late.
    implied_fields: ClassVar[Mapping[str, object]] = {"each_host": True, "catch_up": "last"}
    must_remember = "which files have had their run"

    def __init__(self, watch: FileWatch) -> None:
        self._watch = watch

    @classmethod
    def from_field(cls, value: FileWatch, fields: Mapping[str, Any]) -> Trigger:
        return cls(value)

    def why_ineffective(self, name: str, value: Any) -> str | None:
        if name == "each_host" and not value:
            return "is always true for watch; leave it out"
        if name in ("grace", "catch_up"):
            return "is about missing a fixed time; a file waits until it has had its run"
        if name == "overlap" and value == "replace":
            return "would kill one file's run for the next; use queue, or allow for several at once"
        return None

    def with_full_paths(self, resolve: Callable[[str], str]) -> Trigger:
        path = self._watch.glob
        if path.startswith("/"):
            return self
        # The folder that it counts from is no pattern, whatever characters its name has.
        start, rest = ("~", path[2:]) if path.startswith("~/") else (".", path)
        full = f"{glob.escape(resolve(start)).rstrip('/')}/{rest.removeprefix('./')}"
        return WatchTrigger(self._watch._replace(glob=full))

    @property
    def label(self) -> str:
        return _LABEL_PREFIX + self._watch.glob

    @classmethod
    def from_label(cls, label: str, timezone: str) -> Trigger | None:
        if not label.startswith(_LABEL_PREFIX):
            return None
        return cls(FileWatch(label.removeprefix(_LABEL_PREFIX)))

    def describe(self) -> str:
        return f"for each file {self._watch.glob}"

    @property
    def file_watch(self) -> FileWatch:
        return self._watch

    def _identity(self) -> object:
        return self._watch
