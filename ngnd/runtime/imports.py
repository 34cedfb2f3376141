"""How users' modules are found, and how library modules are adjusted without importing them."""

from __future__ import annotations

import os
import sys
from importlib import machinery

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from types import CodeType, ModuleType
    from typing import Any

    from ngnd.runtime.channel import Channel


def add_folder(folder: str) -> None:
    """Search `folder` after the standard library, which a `queue.py` there must not replace."""
    packages = (at for at, entry in enumerate(sys.path) if _installed(entry))
    library = os.path.dirname(os.__file__)
    start = sys.path.index(library) if library in sys.path else -1
    sys.path.insert(next((at for at in packages if at > start), len(sys.path)), folder)


def is_taken(name: str) -> bool:
    """Whether importing `name` would already find something."""
    known = name in sys.modules or name in sys.builtin_module_names
    return known or machinery.PathFinder.find_spec(name) is not None


def read_afresh(folder: str, root_only: Channel | None = None) -> None:
    """Keep no bytecode for modules below `folder`: it is litter, and can hide a quick edit.

    With `root_only`, one that anyone but root can change is refused, as a definition would be.
    It is the way to the supervisor, which sees owners that a sandbox hides.
    """

    def finder(path: str) -> machinery.FileFinder:
        if not f"{path}/".startswith(f"{folder}/") or _installed(path) or not os.path.isdir(path):
            raise ImportError
        found = _Finder(
            path,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (_SourceOnly, machinery.SOURCE_SUFFIXES),
        )
        found.root_only = root_only
        return found

    if root_only and _root():  # asking needs these, and a finder must not wait for an import
        for name in ("select", "threading"):
            __import__(name)
    sys.path_hooks.insert(0, finder)
    sys.path_importer_cache.pop(folder, None)


def after_import(name: str, adjust: Callable[[], None]) -> None:
    """Call `adjust` once the standard module `name` is loaded, which most runs never pay for."""
    if name in sys.modules:
        adjust()
    else:
        sys.meta_path.insert(0, _Watcher(name, adjust))


def _root() -> int:
    """Root's number. In a sandbox it is not 0, and all other users have it too."""
    return os.stat("/").st_uid


def _installed(path: str) -> bool:
    return "/site-packages" in path or "/dist-packages" in path


class _SourceOnly(machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


class _Finder(machinery.FileFinder):
    root_only: Channel | None = None

    def find_spec(
        self, fullname: str, target: ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        spec = super().find_spec(fullname, target)
        if spec and spec.origin and (channel := self.root_only):
            from ngnd.system.trust import only_root_can_change

            if (root := _root()) and not channel.forked:
                why = channel.answer(channel.ask({"op": "vet", "path": spec.origin}))
            else:
                why = only_root_can_change(spec.origin, root)
            if why:
                raise PermissionError(f"the helper {fullname} is refused: {why}")
        return spec


class _Watcher:
    def __init__(self, name: str, adjust: Callable[[], None]) -> None:
        self._name = name
        self._adjust = adjust

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        if name != self._name or not (spec := machinery.PathFinder.find_spec(name)):
            return None
        loader: Any = spec.loader
        load = loader.exec_module

        def load_and_adjust(module: ModuleType) -> None:
            load(module)
            self._adjust()

        loader.exec_module = load_and_adjust
        return spec
