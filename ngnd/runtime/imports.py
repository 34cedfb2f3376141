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

    from ngnd.runtime.supervisor_client import SupervisorClient


def add_to_search_path(folder: str) -> None:
    """Search `folder` after the standard library, which a `queue.py` there must not replace."""
    library = os.path.dirname(os.__file__)
    index = sys.path.index(library) + 1 if library in sys.path else 0
    while index < len(sys.path) and not is_installed_package(sys.path[index]):
        index += 1
    sys.path.insert(index, folder)


def is_importable(name: str) -> bool:
    """Whether importing `name` would already find something."""
    known = name in sys.modules or name in sys.builtin_module_names
    return known or machinery.PathFinder.find_spec(name) is not None


def disable_bytecode_cache(folder: str, root_only: SupervisorClient | None = None) -> None:
    """Keep no bytecode for modules below `folder`: it is clutter, and can hide a quick edit.

    With `root_only`, a module that anyone but root can change is refused, as a definition would
    be. In a sandbox, which hides files' owners, the supervisor is asked to check.
    """

    def finder(path: str) -> machinery.FileFinder:
        if (
            not f"{path}/".startswith(f"{folder}/")
            or is_installed_package(path)
            or not os.path.isdir(path)
        ):
            raise ImportError
        found = _TaskFolderFinder(
            path,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (_SourceOnlyLoader, machinery.SOURCE_SUFFIXES),
        )
        found.root_only = root_only
        return found

    # Asking the supervisor needs these modules, and a finder must not start an import itself.
    if root_only and _root_uid():
        for name in ("select", "threading"):
            __import__(name)
    sys.path_hooks.insert(0, finder)
    sys.path_importer_cache.pop(folder, None)


def after_import(name: str, adjust: Callable[[], None]) -> None:
    """Call `adjust` once the standard module `name` is loaded, which most runs never pay for."""
    if name in sys.modules:
        adjust()
    else:
        sys.meta_path.insert(0, _PostImportHook(name, adjust))


def _root_uid() -> int:
    """Root's uid as seen here. In a sandbox it is not 0, and other users' files show it too."""
    return os.stat("/").st_uid


def is_installed_package(path: str) -> bool:
    return "/site-packages" in path or "/dist-packages" in path


class _SourceOnlyLoader(machinery.SourceFileLoader):
    """Compiles a module at each import, and neither reads nor writes bytecode."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


class _TaskFolderFinder(machinery.FileFinder):
    """Finds modules in a task's folder, and refuses unsafe ones if `root_only` is set."""

    root_only: SupervisorClient | None = None

    def find_spec(
        self, fullname: str, target: ModuleType | None = None
    ) -> machinery.ModuleSpec | None:
        spec = super().find_spec(fullname, target)
        if spec and spec.origin and (supervisor := self.root_only):
            from ngnd.system.trust import only_root_can_change

            if (root := _root_uid()) and not supervisor.forked:
                refusal = supervisor.answer(supervisor.ask({"op": "vet", "path": spec.origin}))
            else:
                refusal = only_root_can_change(spec.origin, root)
            if refusal:
                raise PermissionError(f"the helper {fullname} is refused: {refusal}")
        return spec


class _PostImportHook:
    """An entry of `sys.meta_path` that calls a function once a given module has loaded."""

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
